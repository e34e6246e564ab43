"""Calling into trio, and keeping its blocks open."""

import asyncio
import contextlib
import contextvars
import gc
import threading
import weakref

import anyio
import httpx
import pytest
import sniffio
import trio

from trio_agent import Agent, ConversationBusy, ModelError, Runner, events
from trio_agent.aio import Bridge, in_asyncio
from trio_agent.errors import UsageError
from trio_agent.stores import SQLiteStore
from trio_agent.testing import ScriptedModel, Turn

from ..support import Rig, call, statuses
from .support import Case, Hanging, bridged, cancel, forever, run, turns

who = contextvars.ContextVar("who")


def channel_of(items):
    send, receive = trio.open_memory_channel(len(items))
    with send:
        for item in items:
            send.send_nowait(item)
    return receive


@bridged
async def test_run_passes_arguments_results_and_errors(bridge, loop_name):
    agent = Agent(ScriptedModel([Turn(text="Hello"), Turn(error=ModelError("down"))]))
    assert (await bridge.run(agent.run, prompt="hi")).text == "Hello"
    with pytest.raises(ModelError, match="down"):
        await bridge.run(agent.run, "hi")


@bridged
async def test_the_error_of_a_streamed_reply_comes_once_after_its_events(bridge):
    rig = Rig(Turn(text="Half", error=ModelError("down")))
    read = []
    async with bridge.enter(rig.agent.reply("hi")) as reply:
        with pytest.raises(ModelError, match="down"):
            async for event in bridge.iterate(reply):
                read.append(event)
    assert read == rig.seen


@bridged
async def test_the_controls_of_a_reply(bridge):
    calls = [call("a", seconds=1000), call("b")]
    rig = Rig(Turn(calls=calls), Turn(calls=[call("c")]), Turn(text="Never"))
    async with bridge.enter(rig.agent.reply("hi")) as reply:
        async for event in bridge.iterate(reply):
            match event:
                case events.ToolStarted() if event.call.id == "a":
                    await turns(1)  # So that trio is not in the middle of a step.
                    assert reply.steer("Hurry")
                    reply.interrupt_call("a")
                case events.ToolFinished() if event.call.id == "c":
                    reply.stop_after_round()
    assert rig.finished == ["b", "c"]
    assert "Steered" in rig.seen.names
    assert (reply.result.reason, len(rig.model.requests)) == ("interrupted", 2)


@bridged
async def test_a_timeout_inside_the_block_leaves_the_reply_running(bridge, loop_name):
    go_on = asyncio.Event()

    async def work():
        await go_on.wait()

    case = Case(work)
    async with bridge.enter(case.reply()) as reply:
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(None) as timeout:
                async for event in bridge.iterate(reply):
                    if isinstance(event, events.ToolStarted):
                        timeout.reschedule(0)
        go_on.set()
        assert (await bridge.run(reply.wait)).reason == "completed"


@bridged
async def test_a_cancel_scope_of_anyio_stops_a_reply(bridge):
    case = Hanging()
    async with anyio.create_task_group() as group:
        group.start_soon(bridge.run, case.agent.run, "go", case.conversation)
        await case.running.wait()
        group.cancel_scope.cancel()
    assert case.is_clean
    assert case.result.status == "interrupted"


@bridged
async def test_a_store_and_a_runner_stay_open(bridge, loop_name, tmp_path):
    async with bridge.enter(SQLiteStore(tmp_path / "db")) as store:
        case = Hanging(conversation=await bridge.run(store.load, "chat"))
        async with bridge.enter(Runner()) as runner:
            reply = await asyncio.create_task(bridge.run(runner.start, case.reply()))
            await case.running.wait()
            with pytest.raises(ConversationBusy):
                async with bridge.enter(case.reply()):
                    pass
        assert case.is_clean
        assert [event async for event in bridge.iterate(reply)][-1].unfinished
        assert [info.state for info in await bridge.run(store.browse)] == ["unfinished"]


@pytest.mark.parametrize("hops", [0, 4])
@bridged
async def test_a_store_waits_for_the_replies_that_are_being_stopped(bridge, hops, tmp_path):
    async def request():
        try:
            await forever()
        finally:
            await turns(hops)
            await cancel(task)

    async with bridge.enter(SQLiteStore(tmp_path / "db")) as store:
        case = Hanging(conversation=await bridge.run(store.load, "chat"))
        task, outer = case.start(bridge), asyncio.create_task(request())
        await case.running.wait()
        outer.cancel()  # As uvicorn does, which does not wait either.
    await asyncio.wait([outer])
    async with bridge.enter(SQLiteStore(tmp_path / "db")) as store:
        conversation = await bridge.run(store.load, "chat")
    assert statuses(conversation) == ["interrupted"]
    assert conversation.reply_id is None


@bridged
async def test_a_block_sees_the_error_of_its_body(bridge):
    @contextlib.asynccontextmanager
    async def block():
        try:
            yield
        except KeyError:
            pass
        except IndexError as error:
            raise OSError from error

    async with bridge.enter(block()):
        raise KeyError
    for raised, seen in [(IndexError, OSError), (ValueError, ValueError)]:
        with pytest.raises(seen):
            async with bridge.enter(block()):
                raise raised


@bridged
async def test_a_block_that_fails_while_open_is_logged_and_raised(bridge, caplog):
    async def fail():
        raise OSError

    with pytest.raises(ExceptionGroup):
        async with bridge.enter(trio.open_nursery()) as nursery:
            nursery.start_soon(fail)
            while not caplog.records:
                await turns(1)
    assert caplog.messages == ["A block failed while it was open"]


@bridged
async def test_a_cancellation_outranks_an_error_and_keeps_its_message(bridge, caplog):
    async def fail_in_cleanup():
        try:
            await trio.sleep_forever()
        finally:
            raise OSError("lost")

    task = asyncio.create_task(bridge.run(fail_in_cleanup))
    await turns(1)
    task.cancel("why")
    with pytest.raises(asyncio.CancelledError, match="why"):
        await task
    assert "OSError: lost" in caplog.text


@bridged
async def test_a_group_comes_as_it_is_but_an_exit_in_it_outranks_a_cancellation(bridge):
    async def fail(error, seconds):
        try:
            await trio.sleep(seconds)
        finally:
            raise BaseExceptionGroup("mine", [error])

    with pytest.raises(ExceptionGroup, match="mine"):
        await bridge.run(fail, OSError(), 0)
    with pytest.raises(SystemExit):
        async with asyncio.timeout(0):
            await bridge.run(fail, SystemExit(), 1000)


@bridged
async def test_a_call_that_leaves_a_block_open_fails_alone(bridge):
    async def leave_open():
        nursery = await trio.open_nursery().__aenter__()
        nursery.start_soon(trio.sleep_forever)

    with pytest.raises(UsageError, match="left a block of trio's open"):
        await bridge.run(leave_open)
    await bridge.run(trio.sleep, 0)


@bridged
async def test_a_block_in_an_async_generator_that_is_closed(bridge):
    async def relay():
        async with bridge.enter(case.reply()) as reply:
            async for event in bridge.iterate(reply):
                yield event

    case = Hanging()
    async with contextlib.aclosing(relay()) as stream:
        await anext(stream)
        await case.running.wait()
    assert case.is_clean


@bridged
async def test_any_iterator_of_trio_can_be_read_by_several_tasks(bridge):
    async def read():
        return [number async for number in bridge.iterate(numbers)]

    numbers = channel_of(range(6))
    first, second = await asyncio.gather(read(), read())
    assert sorted(first + second) == [0, 1, 2, 3, 4, 5]


@bridged
async def test_nothing_is_kept_of_a_reply(bridge):
    async with bridge.enter(Rig(Turn(text="Hi")).agent.reply("hi")) as reply:
        assert [event async for event in bridge.iterate(reply)]
    reference = weakref.ref(reply)
    del reply
    await turns(2)
    gc.collect()
    assert reference() is None


@bridged
async def test_context_variables_cross_in_both_directions(bridge):
    async def work():
        seen = who.get()
        who.set("the tool")
        await turns(1)
        return [seen, await bridge.run(in_trio)]

    async def in_trio():
        return who.get()

    who.set("the caller")
    case = Case(work)
    async with bridge.enter(case.reply()) as reply:
        async for _ in bridge.iterate(reply):
            assert who.get() == "the caller"
    assert case.result.output.replace(" ", "") == '["thecaller","thetool"]'


@bridged
async def test_a_reader_whose_context_is_empty_keeps_what_it_sets(bridge):
    async def read():
        async for name in bridge.iterate(channel_of(["first"])):
            who.set(name)
        await turns(1)
        return who.get()

    assert await asyncio.create_task(read(), context=contextvars.Context()) == "first"


@bridged
async def test_a_tool_can_read_in_its_first_step_beside_another_reader(bridge):
    class Counter:
        """Its reads never yield, as with a backlog."""

        count = 0

        def __aiter__(self):
            return self

        async def __anext__(self):
            self.count += 1
            if self.count == 1:
                is_reading.set()
                await go_on.wait()
            return self.count

    async def first_step():
        return await anext(bridge.iterate(counter))

    async def call_it():
        await is_reading.wait()
        go_on.set()
        return await in_asyncio(first_step)()

    counter, is_reading, go_on = Counter(), trio.Event(), trio.Event()
    assert await asyncio.gather(first_step(), bridge.run(call_it)) == [1, 2]


@bridged
async def test_each_side_is_taken_for_what_it_is(bridge, loop_name):
    async def serve(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhi")
        writer.close()

    async def probe():
        first = sniffio.current_async_library(), trio.lowlevel.in_trio_task()
        with anyio.fail_after(30):
            async with httpx.AsyncClient(verify=False) as client:
                assert (await client.get(url)).text == "hi"
        assert first == (sniffio.current_async_library(), trio.lowlevel.in_trio_task())
        return first

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        assert await bridge.run(probe) == ("trio", True)
        assert await bridge.run(in_asyncio(probe)) == ("asyncio", False)
        async for _ in bridge.iterate(channel_of([1])):
            assert await probe() == ("asyncio", False)


def test_leaving_the_bridge_stops_what_still_runs(loop_name):
    async def main():
        first, second = Hanging(), Hanging()
        async with Bridge() as bridge:
            running = first.start(bridge)
            await bridge.enter(second.reply()).__aenter__()
            reading = asyncio.ensure_future(anext(bridge.iterate(trio.open_memory_channel(0)[1])))
            await first.running.wait()
            await second.running.wait()
        assert first.is_clean
        assert second.is_clean
        for task in (running, reading):
            with pytest.raises(UsageError, match="Bridge was closed"):
                await task
        with pytest.raises(UsageError, match="not open"):
            await bridge.run(trio.sleep, 0)

    run(main, loop_name)


def test_while_the_bridge_closes_only_cleanup_can_use_it():
    async def work():
        try:
            running.set()
            await forever()
        finally:
            cleaning.set()
            tasks.append(asyncio.create_task(bridge.run(trio.sleep_forever)))
            await bridge.run(trio.sleep, 0)

    async def newcomer():
        await cleaning.wait()
        with pytest.raises(UsageError, match="not open"):
            await bridge.run(trio.sleep, 0)

    async def main():
        async with bridge:
            tasks.append(case.start(bridge))
            late = asyncio.create_task(newcomer())
            await running.wait()
        await late
        for task in tasks:
            with pytest.raises(UsageError, match="Bridge was closed"):
                await task

    bridge, case, tasks = Bridge(), Case(work), []
    running, cleaning = asyncio.Event(), asyncio.Event()
    run(main)
    assert case.result.output.endswith("It may have had effects.")


def test_a_store_that_was_left_open_closes_after_its_replies(tmp_path):
    async def main():
        async with Bridge() as bridge:
            store = await bridge.enter(SQLiteStore(tmp_path / "db")).__aenter__()
            case = Hanging(conversation=await bridge.run(store.load, "chat"))
            await bridge.enter(case.reply()).__aenter__()
            await case.running.wait()
        async with Bridge() as bridge, bridge.enter(SQLiteStore(tmp_path / "db")) as store:
            assert statuses(await bridge.run(store.load, "chat")) == ["interrupted"]

    run(main)


def test_bridges_overlap_in_any_order(loop_name):
    async def use(delay):
        await turns(delay)
        async with Bridge() as bridge:
            await bridge.run(trio.sleep, 0)
            return await bridge.run(trio.to_thread.run_sync, int, delay)

    async def main():
        for delay in range(0, 20, 3):
            assert await asyncio.gather(use(0), use(delay)) == [0, delay]
        for delay in range(6):  # Some of these find trio in the middle of ending.
            async with Bridge():
                task = asyncio.create_task(use(delay))
            assert await task == delay

    run(main, loop_name)


async def generator():
    yield


MISTAKES = {
    "cannot read an async generator": lambda b, agent: b.iterate(generator()),
    "takes a function and its arguments": lambda b, agent: b.run(agent.run("hi")),
    "give a block to enter": lambda b, agent: b.run(agent.reply, "hi"),
    "takes an async context manager": lambda b, agent: b.enter(agent.run("hi")),
    "takes an async iterator": lambda b, agent: b.iterate(agent.reply("hi")),
    "takes a response": lambda b, agent: b.respond(agent.reply("hi")),
    "needs trio": lambda b, agent: agent.run("hi"),
    "open already": lambda b, agent: b.__aenter__(),
    "is for asyncio tasks": lambda b, agent: b.run(b.run, agent.run, "hi"),
    "another asyncio loop": lambda b, agent: asyncio.to_thread(asyncio.run, b.run(agent.run, "hi")),
}


@pytest.mark.parametrize("message", MISTAKES)
@bridged
async def test_mistakes_are_named(bridge, message):
    with pytest.raises(UsageError, match=message):
        await MISTAKES[message](bridge, Agent(ScriptedModel([])))


async def test_a_bridge_is_refused_under_trio():
    with pytest.raises(UsageError, match="is for asyncio tasks"):
        await Bridge().__aenter__()
    with pytest.raises(UsageError, match="trio already runs"):
        asyncio.run(Bridge().__aenter__())


@pytest.mark.parametrize("state", [None, threading.local()], ids=["gone", "unused"])
def test_a_change_in_the_private_names_of_trio_is_named(state, monkeypatch):
    async def main():
        with pytest.raises(UsageError, match="use an older trio"):
            await Bridge().__aenter__()

    monkeypatch.setattr("trio_agent.aio._stepping._trio_state", state)
    run(main)
