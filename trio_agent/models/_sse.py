"""Server-sent events, from bytes in any split. No I/O.

httpx's line reader, and the libraries built on it, also break lines at U+2028, which is legal
inside JSON. `bytes.splitlines` knows exactly the three line ends that the standard does.
"""

from ..errors import ModelError

MAX_EVENT_BYTES = 64 * 1024 * 1024


class SSEReader:
    """Owns the unfinished line and event of one event stream."""

    def __init__(self) -> None:
        self._line = bytearray()  # The start of a line whose end has yet to come.
        self._after_cr = False
        self._at_start = True
        self._between_events = False
        self._name = b""
        # The event's data lines, each ending in LF. One buffer takes far less memory than a list.
        self._data = bytearray()

    def feed(self, received: bytes) -> list[tuple[bytes, str]]:
        """The events that `received` completes, each as its name and its data."""
        # Nearly every read is one whole event of one line.
        if (
            self._between_events
            and received[:6] == b"data: "
            and received.find(b"\n") == len(received) - 2 < MAX_EVENT_BYTES
            and received[-1] == 0x0A
            and 0x0D not in received
        ):
            return [(b"", received[6:-2].decode("utf-8", "replace"))]
        if not received:
            return []
        lines = received.splitlines()
        if self._after_cr and received[0] == 0x0A:
            del lines[0]
        self._after_cr = received[-1] == 0x0D
        unfinished = b"" if received[-1] in b"\r\n" else lines.pop()
        if lines and (self._line or self._at_start):
            lines[0] = bytes(self._line) + lines[0]
            self._line.clear()
            if self._at_start:
                lines[0], self._at_start = lines[0].removeprefix(b"\xef\xbb\xbf"), False
        self._line += unfinished

        events = []
        for line in lines:
            if line:
                field, _, value = line.partition(b":")
                if field == b"data":
                    self._data += value.removeprefix(b" ") + b"\n"
                elif field == b"error":  # No standard has it, but llama.cpp's server has sent it.
                    events.append((field, value.strip().decode(errors="replace")))
                elif field == b"event":
                    self._name = value.removeprefix(b" ")
                continue
            if len(self._data) > MAX_EVENT_BYTES:
                break
            if self._data:
                events.append((self._name, self._data[:-1].decode(errors="replace")))
            self._name = b""
            self._data.clear()
        if len(self._data) + len(self._line) > MAX_EVENT_BYTES:
            raise ModelError(f"the server sent an event of more than {MAX_EVENT_BYTES >> 20} MiB")
        self._between_events = not (
            self._line or self._data or self._name or self._after_cr or self._at_start
        )
        return events
