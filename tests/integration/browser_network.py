"""What lies between a browser and a worker: a TCP proxy on loopback, which a test can break."""

import contextlib
import socket
import threading
from collections import defaultdict


class Link:
    """Owns a port, and the connections through it. New ones go to the port `target`."""

    def __init__(self, target):
        self.target = target
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._lock = threading.Lock()
        self._pairs = []  # Of the browser's end and the worker's.
        self._muted = set()  # Ends whose bytes are lost.
        self._last = defaultdict(bytes)  # What each end has last said.
        self._is_down = False
        self._threads = []
        self._start(self._accept)

    def go_down(self):
        """The browser's connections break, and it can make no more. The worker is not told."""
        with self._lock:
            self._is_down = True
            for near, far in self._pairs:
                self._muted |= {near, far}
                hang_up(near)

    def come_back(self):
        with self._lock:
            self._is_down = False

    def lose_answers(self, to):
        """Connections that have asked for `to` stay open, but bring the browser nothing more."""
        with self._lock:
            self._muted |= {far for near, far in self._pairs if to.encode() in self._last[near]}

    def close(self):
        hang_up(self._listener)
        self._threads[0].join()
        ends = [end for pair in self._pairs for end in pair]
        for end in ends:
            hang_up(end)
        for thread in self._threads:
            thread.join()
        for end in (self._listener, *ends):
            end.close()

    def _start(self, function, *arguments):
        self._threads.append(threading.Thread(target=function, args=arguments, daemon=True))
        self._threads[-1].start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, far = self._listener.accept()[0], socket.socket()
                with self._lock:
                    self._pairs.append((near, far))
                    if self._is_down or far.connect_ex(("127.0.0.1", self.target)):
                        hang_up(near)
                    else:
                        self._start(self._carry, near, far)
                        self._start(self._carry, far, near)

    def _carry(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                self._last[source] = data
                if source not in self._muted:
                    sink.sendall(data)
        if source not in self._muted:
            hang_up(sink)


def hang_up(end):
    with contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
