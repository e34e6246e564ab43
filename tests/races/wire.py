"""A small HTTP/1.1 server for ASGI applications, to run on the simulated network."""

import contextlib
import functools
import ssl

import h11
import trio
import trustme

BROKEN = (trio.BrokenResourceError, trio.ClosedResourceError, h11.RemoteProtocolError)


@functools.cache
def authority():
    return trustme.CA()


@functools.cache
def server_tls(host):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority().issue_cert(host).configure_cert(context)
    return context


@contextlib.asynccontextmanager
async def serving(app, port, tls=None):
    """Gives a scope that shuts the server down. The end of the block does so too."""
    async with trio.open_nursery() as nursery:
        scope = trio.CancelScope()

        async def serve(task_status):
            with scope:
                handler = functools.partial(converse, app, tls)
                await trio.serve_tcp(handler, port, host="0.0.0.0", task_status=task_status)

        await nursery.start(serve)
        yield scope
        scope.cancel()


async def converse(app, tls, stream):
    if tls:
        stream = trio.SSLStream(stream, tls, server_side=True, https_compatible=True)
    http = h11.Connection(h11.SERVER)

    async def receive():
        try:
            while not isinstance(event := http.next_event(), h11.Data | h11.EndOfMessage):
                if isinstance(event, h11.ConnectionClosed):
                    return {"type": "http.disconnect"}
                if not isinstance(event, h11.Request):
                    http.receive_data(await stream.receive_some())
        except BROKEN:
            return {"type": "http.disconnect"}
        more = isinstance(event, h11.Data)
        return {"type": "http.request", "body": event.data if more else b"", "more_body": more}

    async def send(message):
        if message["type"] == "http.response.start":
            events = [h11.Response(status_code=message["status"], headers=message["headers"])]
        else:
            events = [h11.Data(message["body"])]
            events += [] if message["more_body"] else [h11.EndOfMessage()]
        await stream.send_all(b"".join(map(http.send, events)))

    with contextlib.suppress(*BROKEN):
        while True:
            body = b""
            while (message := await receive()).get("more_body"):
                body += message["body"]
            if message["type"] == "http.disconnect":
                return
            await app({"type": "http", "body": body}, receive, send)
            if http.states != {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}:
                return
            http.start_next_cycle()
