import contextlib
import errno
import socket
import ssl

import httpx
import pytest
import trio
import trio.testing
import trustme

from .support import echo, found_in, passes, read_all, serving, twins


async def hello(stream):
    await stream.send_all(b"hello\n")


def test_a_message_may_come_in_pieces():
    async def program(race, fixed):
        async with serving(hello), await trio.open_tcp_stream("greeter.test", 80) as stream:
            assert await (read_all(stream) if fixed else stream.receive_some()) == b"hello\n"

    report = str(twins(program, "(?s)without any stop.*connection 2, to port 80, "))
    assert "sleeps" not in report


def test_answers_on_two_connections_may_come_in_either_order():
    async def program(race, fixed):
        answers = []

        async def ask(question, delay):
            await trio.sleep(delay)
            async with await trio.open_tcp_stream("127.0.0.1", 80) as stream:
                await stream.send_all(question)
                answers.append(await stream.receive_some())

        async with serving(echo), trio.open_nursery() as nursery:
            nursery.start_soon(ask, b"1", 0)
            nursery.start_soon(ask, b"2", 0.02)
        assert (sorted(answers) if fixed else answers) == [b"1", b"2"]

    twins(program, "s for a packet")


def test_a_retry_after_a_reset_may_do_the_work_twice():
    async def program(race, fixed):
        paid = []

        async def bank(stream):
            if (key := await stream.receive_some()) and not (fixed and key in paid):
                paid.append(key)
            await stream.send_all(b"k")

        async with serving(bank):
            with race.reset_connections():
                for _ in range(2):
                    with contextlib.suppress(OSError, trio.BrokenResourceError):
                        async with await trio.open_tcp_stream("127.0.0.1", 80) as stream:
                            await stream.send_all(b"7")
                            await stream.receive_some()
                            break
        assert paid == [b"7"]

    twins(program, r"race.reset_connections\(\) struck")


def test_a_stall_hangs_a_client_without_a_timeout():
    async def program(race, fixed):
        async with serving(hello):
            with race.stall_connections(), trio.move_on_after(5 if fixed else float("inf")):
                async with await trio.open_tcp_stream("127.0.0.1", 80) as stream:
                    await read_all(stream)

    twins(program, "(?s)Deadlock.*stall_connections")


def test_only_connections_to_the_given_port_are_struck():
    async def scenario(race):
        async with serving(echo):
            with race.reset_connections(port=80):
                async with await trio.open_tcp_stream("127.0.0.1", 80):
                    pass

    async def other_port(race):
        async with serving(hello, 81):
            with race.reset_connections(port=80):
                async with await trio.open_tcp_stream("127.0.0.1", 81) as stream:
                    assert await read_all(stream) == b"hello\n"

    assert "all attempts to connect" in str(found_in(scenario))
    assert passes(other_port).injected == 0


def test_a_socket_left_open_is_reported_with_its_origin():
    async def program(race, fixed, allowed=False):
        if allowed:
            race.allow_open_sockets()
        async with serving(hello):
            with race.cancel_scope():
                stream = await trio.open_tcp_stream("127.0.0.1", 80)
                async with stream if fixed else contextlib.nullcontext():
                    await read_all(stream)
                await stream.aclose()

    async def allowed(race):
        await program(race, fixed=False, allowed=True)

    async def broken(race):
        await program(race, fixed=False)

    found = found_in(broken, seeds=[0], max_runs=100)
    assert "leaves a socket open" in str(found)
    assert "in program: stream = await trio.open_tcp_stream" in str(found).split("made at")[-1]
    assert found.error is None
    assert not passes(lambda race: program(race, fixed=True)).warnings
    assert "a socket was left open" in passes(allowed).warnings[0]


def test_a_sender_that_does_not_read_fills_the_buffers():
    async def program(race, fixed):
        data = bytes(range(256)) * 2000

        async def send():
            await stream.send_all(data)
            await stream.send_eof()

        async with (
            serving(echo),
            await trio.open_tcp_stream("127.0.0.1", 80) as stream,
            trio.open_nursery() as nursery,
        ):
            nursery.start_soon(send) if fixed else await send()
            assert await read_all(stream) == data

    twins(program, r"(?s)Deadlock.*await stream.send_all\(data\)")


def test_names_addresses_and_refusals():
    async def peer_of(host, port):
        async with await trio.open_tcp_stream(host, port) as stream:
            return stream.socket.getpeername()[:2]

    async def scenario(race):
        async with serving(echo, 1, "::1"), serving(echo, 2, "a.test"), serving(echo, 3):
            assert await peer_of("localhost", 1) == ("::1", 1)
            assert await peer_of("localhost", 3) == ("127.0.0.1", 3)
            assert (await peer_of("a.test", 2))[1] == 2
            with pytest.raises(OSError, match="all attempts") as refused:
                await peer_of("b.test", 2)
            assert {e.errno for e in refused.value.__cause__.exceptions} == {errno.ECONNREFUSED}
            with pytest.raises(socket.gaierror):
                await peer_of("no.invalid", 3)
            with pytest.raises(OSError, match="in use"):
                await trio.open_tcp_listeners(3, host="127.0.0.1")

    passes(scenario)


def test_a_socket_keeps_trios_rules():
    async def scenario(race):
        [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
        client = await trio.testing.open_stream_to_socket_listener(listener)
        async with listener, client, await listener.accept() as server:
            await client.send_all(b"ab")
            with trio.CancelScope() as scope:  # A cancelled operation has had no effect.
                scope.cancel()
                await client.send_all(b"lost")
            await trio.sleep(1)
            assert server.socket.is_readable()
            assert await server.socket.recv(1, socket.MSG_PEEK) == b"a"
            assert await server.receive_some() == b"ab"

            async def closed_meanwhile():
                with pytest.raises(trio.ClosedResourceError):
                    await server.receive_some()

            async with trio.open_nursery() as nursery:
                nursery.start_soon(closed_meanwhile)
                await trio.testing.wait_all_tasks_blocked()
                with pytest.raises(trio.BusyResourceError):
                    await server.receive_some()
                await server.aclose()
            assert await client.receive_some() == b""
            await client.send_all(b"x")  # Only the reset that comes back tells the sender.
            await trio.sleep(1)
            with pytest.raises(trio.BrokenResourceError):
                await client.send_all(b"x")

    passes(scenario)


def test_trios_own_checks_of_a_stream_pass():
    async def pair():
        [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
        async with listener:
            client = await trio.testing.open_stream_to_socket_listener(listener)
            return client, await listener.accept()

    async def scenario(race):
        await trio.testing.check_half_closeable_stream(pair, None)

    passes(scenario, max_runs=10, max_steps=10**6)


def test_it_finds_the_pool_slot_that_httpx_loses_at_the_end_of_the_tls_handshake():
    authority = trustme.CA()
    theirs, ours = (
        ssl.SSLContext(side) for side in (ssl.PROTOCOL_TLS_SERVER, ssl.PROTOCOL_TLS_CLIENT)
    )
    authority.issue_cert("api.test").configure_cert(theirs)
    authority.configure_trust(ours)

    async def answer(plain):
        stream = trio.SSLStream(plain, theirs, server_side=True, https_compatible=True)
        request = b""
        async for data in stream:
            if (request := request + data).endswith(b"\r\n\r\n"):
                await stream.send_all(b"HTTP/1.1 204 No Content\r\n\r\n")

    async def scenario(race):
        one = httpx.Limits(max_connections=1)
        async with serving(answer, 443), httpx.AsyncClient(verify=ours, limits=one) as client:
            with race.cancel_scope():
                await client.get("https://api.test")
            await client.get("https://api.test")

    found = found_in(scenario, seeds=[0], max_runs=100)
    assert "httpx.PoolTimeout" in str(found)
    struck = str(found).partition("When race.cancel_scope() struck")[2].partition("Timeline")[0]
    assert "httpcore/_backends/trio.py" in struck
    assert "await ssl_stream.do_handshake()" in struck
    assert 'in scenario: await client.get("https://api.test")' in struck
