"""Real sockets on loopback: cancel-cleanness, TLS, proxies."""

import contextlib
import gc
import gzip
import itertools
import ssl
import tracemalloc
import zlib

import httpx
import pytest
import trio

from trio_agent import Agent, Conversation, ModelError, Usage
from trio_agent.errors import StreamTruncated, UsageError
from trio_agent.models import OpenAIChat
from trio_agent.testing import check_promises, sweep

from ...support import Seen
from ..support import HEAD, HELLO, Exchange, Loopback, Mock, chunked, delta, pieces, sse


@pytest.fixture
def tls(authority, one_trusted_authority):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    return context


@pytest.fixture
def client_sockets(monkeypatch):
    """Every socket that a client makes, kept from the garbage collector so that a leak shows."""
    made, make = [], trio.socket.socket

    def keep(*args):
        made.append(make(*args))
        return made[-1]

    def watch():
        monkeypatch.setattr(trio.socket, "socket", keep)
        return lambda: sum(sock.fileno() != -1 for sock in made)

    return watch


class CancelAtStep(trio.abc.Instrument):
    def __init__(self, step, scope):
        self.left, self.scope = step, scope

    def before_task_step(self, task):
        self.left -= 1
        if self.left < 0:
            self.scope.cancel()


@pytest.mark.parametrize(("own_client", "grace"), [(False, 5), (False, 0), (True, 5)])
@pytest.mark.parametrize("secure", [False, True])
async def test_stopped_at_any_step_it_leaves_nothing_open(
    secure, own_client, grace, tls, nursery, client_sockets
):
    async def respond(stream):
        await stream.send_all(HEAD + chunked(*[sse(delta(content="word"))] * 3))
        await stream.send_all(chunked(HELLO, b""))

    server = await Loopback(respond, tls if secure else None).start(nursery)
    count_open, unsent = client_sockets(), 0
    for step in itertools.count():
        async with contextlib.AsyncExitStack() as stack:
            client = await stack.enter_async_context(httpx.AsyncClient()) if own_client else None
            model = OpenAIChat("m", base_url=server.url, http_client=client)
            agent, conversation = (
                Agent(await stack.enter_async_context(model), grace=grace),
                Conversation(),
            )
            asked = len(server.heads)
            with trio.CancelScope() as scope:
                trio.lowlevel.add_instrument(instrument := CancelAtStep(step, scope))
                await agent.run("hi", conversation)
            trio.lowlevel.remove_instrument(instrument)
            if conversation.usage == Usage():
                unsent += 1
                assert len(server.heads) == asked
            assert count_open() <= 1  # At most one that is idle and fit for reuse.
            assert (await agent.run("next", conversation)).reason == "completed"
        assert count_open() == 0, f"stopped at step {step}"
        if not scope.cancel_called:
            break
    gc.collect()  # An unfinished async generator would warn now.
    assert 3 < unsent < step - 3


async def test_connections_are_reused_and_not_capped(nursery, client_sockets):
    everyone = trio.Event()

    async def respond(stream):
        if len(server.heads) == 120:
            everyone.set()
        await everyone.wait()
        await Loopback.hello(stream)

    server = await Loopback(respond).start(nursery)
    count_open = client_sockets()
    async with OpenAIChat("m", base_url=server.url) as model:
        async with trio.open_nursery() as replies:
            for _ in range(120):
                replies.start_soon(Agent(model).run, "hi")
        await Agent(model).run("once more")
        assert server.accepted == 120
    await Agent(model).run("outside its block, it keeps no connection")
    assert count_open() == 0


async def test_a_connection_lost_mid_body_is_a_truncated_stream(nursery):
    async def respond(stream):
        await stream.send_all(HEAD + chunked(sse(delta(content="half"))))
        await stream.aclose()

    server = await Loopback(respond).start(nursery)
    exchange = await Exchange.run(OpenAIChat("m", base_url=server.url))
    assert isinstance(exchange.error, StreamTruncated)
    assert (exchange.result.text, exchange.result.usage.estimated) == ("half", True)


async def test_a_compressed_stream(nursery):
    async def respond(stream):
        head = HEAD.replace(b"\r\n\r\n", b"\r\ncontent-encoding: gzip\r\n\r\n")
        await stream.send_all(head + chunked(gzip.compress(HELLO), b""))

    server = await Loopback(respond).start(nursery)
    assert (await Agent(OpenAIChat("m", base_url=server.url)).run("hi")).text == "Hello"


async def test_nobody_listening():
    with trio.socket.socket() as unused:
        await unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        exchange = await Exchange.run(OpenAIChat("m", base_url=f"http://{address}/v1"))
    assert f"could not reach {address}" in str(exchange.error)
    assert "refused" in str(exchange.error)
    assert (exchange.error.retryable, exchange.result.usage) == (True, Usage())


async def test_an_untrusted_certificate_is_not_retried(tls, nursery, monkeypatch):
    server = await Loopback(tls=tls).start(nursery)
    monkeypatch.delenv("SSL_CERT_FILE")
    with pytest.raises(ModelError, match="CERTIFICATE_VERIFY_FAILED"):
        await Agent(OpenAIChat("m", base_url=server.url)).run("hi")
    assert server.accepted == 1


async def test_proxies_from_the_environment(nursery, monkeypatch):
    proxy, server = await Loopback().start(nursery), await Loopback().start(nursery)
    monkeypatch.setenv("HTTP_PROXY", f"127.0.0.1:{proxy.port}")
    await Agent(OpenAIChat("m", base_url=server.url)).run("hi")
    assert proxy.heads[0].startswith(f"POST {server.url}/chat/completions ")
    monkeypatch.setenv("NO_PROXY", "example.test, 127.0.0.1")
    await Agent(OpenAIChat("m", base_url=server.url)).run("hi")
    assert (len(proxy.heads), len(server.heads)) == (1, 1)
    monkeypatch.delenv("NO_PROXY")
    monkeypatch.setenv("HTTP_PROXY", "gopher://user:hunter2@127.0.0.1")
    with pytest.raises(UsageError, match="proxy") as caught:
        await Agent(OpenAIChat("m", base_url=server.url)).run("hi")
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("no_proxy", "direct"),
    [("127.0.0.0/8", True), ("a.test, ::1/128, 127.0.0.9/24", True), ("127.1.0.0/16,x/y", False)],
)
async def test_a_range_of_addresses_in_no_proxy(no_proxy, direct, nursery, monkeypatch):
    proxy, server = await Loopback().start(nursery), await Loopback().start(nursery)
    monkeypatch.setenv("HTTP_PROXY", f"127.0.0.1:{proxy.port}")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    await Agent(OpenAIChat("m", base_url=server.url)).run("hi")
    assert (len(server.heads), len(proxy.heads)) == (direct, not direct)


def compressed(status, coding, *body):
    return httpx.Response(status, headers={"content-encoding": coding}, content=pieces(body))


@pytest.mark.parametrize(
    ("coding", "compress"),
    [
        ("GZIP", gzip.compress),
        ("gzip", lambda data: gzip.compress(data[:9]) + gzip.compress(data[9:])),
        ("deflate", zlib.compress),
        ("deflate", lambda data: zlib.compress(data, wbits=-15)),
        ("deflate, identity, gzip", lambda data: gzip.compress(zlib.compress(data))),
        ("none", bytes),
    ],
)
@pytest.mark.parametrize("size", [1, 10**6])
async def test_each_compression_in_any_split(coding, compress, size):
    body = compress(sse(delta(content="x" * 200_000)) + HELLO if size > 1 else HELLO)
    split = [body[at : at + size] for at in range(0, len(body), size)]
    result = await Agent(Mock(compressed(200, coding, *split)).model).run("hi")
    assert result.text == "x" * 200_000 * (size > 1) + "Hello"


@pytest.mark.parametrize("status", [200, 500])
async def test_bounds_apply_as_a_body_is_inflated(status, monkeypatch):
    monkeypatch.setattr("trio_agent.models._sse.MAX_EVENT_BYTES", 1 << 20)
    mock = Mock(
        compressed(status, "gzip, gzip", gzip.compress(gzip.compress(b"x" * (64 << 20), 1)))
    )
    await Exchange.run(Mock(HELLO).model)  # So that imports are not counted.
    tracemalloc.start()
    try:
        exchange = await Exchange.run(mock.model)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert ("event of more than" if status == 200 else "answered 500") in str(exchange.error)
    assert peak < 8 << 20


async def test_damaged_compression_is_named():
    exchange = await Exchange.run(Mock(compressed(200, "gzip", HELLO)).model)
    assert "gzip compression is damaged" in str(exchange.error)


@sweep(seeds=[0])
async def test_a_stop_anywhere_in_a_compressed_stream(race):
    body = gzip.compress(gzip.compress(b": padding\n" * 20_000 + HELLO))
    mock, seen = Mock(compressed(200, "gzip, gzip", body[:40], 1, body[40:], 1)), Seen()
    with race.cancel_scope():
        await Agent(mock.model, observers=[seen]).run("hi", conversation := Conversation())
    check_promises(seen, conversation, requests=len(mock.requests))
    gc.collect(0)  # An unfinished async generator would warn now.
