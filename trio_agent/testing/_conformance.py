"""`check_store`: what every `Store` has to do."""

import contextlib
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

import trio

from .. import Agent, Answers, Approve, Conversation, ConversationBusy, ToolCall, tool
from .._entry import require_trio
from ..errors import InvalidAnswers, StoreError
from ..stores import Lease, Store
from ._scripted import ScriptedModel, Turn

OpenStore = Callable[[], AbstractAsyncContextManager[Store]]


async def check_store(open_store: OpenStore, *, timeout: float = 30.0) -> None:
    """Run the conformance suite, and raise `AssertionError` naming the first check that fails.

    Args:
        open_store: Opens a store, as in `lambda: SQLiteStore(path)`. All that it opens must share
            their data, as separate processes would. The checks use ids of their own.
        timeout: The seconds that one check may take.
    """
    require_trio("check_store()")
    async with open_store() as one, open_store() as other:
        for check in _CHECKS:
            name = check.__name__.strip("_").replace("_", " ")
            conversation_id = f"check_store/{secrets.token_hex(8)} 'é%"
            try:
                with trio.fail_after(timeout):
                    await check(one, other, conversation_id)
                    await other.delete(conversation_id)
            except Exception as error:
                raise AssertionError(f"the store fails the check that {name}: {error!r}") from error


def _expect(actual: object, expected: object) -> None:
    if actual != expected:
        raise AssertionError(f"expected {expected!r:.200}, got {actual!r:.200}")


async def _expect_error(kind: type[Exception], attempt: Awaitable[object]) -> None:
    try:
        await attempt
    except kind:
        return
    raise AssertionError(f"expected {kind.__name__}")


@asynccontextmanager
async def _leased(store: Store, key: str, reply_id: str = "r1") -> AsyncIterator[Lease]:
    lease = await store.acquire(key, reply_id)
    try:
        yield lease
    finally:
        with trio.CancelScope(shield=True):
            await lease.release()


async def _records_are_read_as_they_were_appended(one: Store, other: Store, key: str) -> None:
    _expect(list(await other.read(key, 0)), [])
    records = [*(f'{{"n": {n},  "z": "\\u0000"}}' for n in range(12)), "x" * 1_000_000]
    async with _leased(one, key) as lease:
        await lease.append(0, records[:1])
        await lease.append(1, records[1:])
        for start in (0, 5, 13, 99):
            _expect(list(await other.read(key, start)), records[start:])
    _expect(list(await other.read(key.upper(), 0)), [])


async def _an_append_out_of_place_is_refused(one: Store, other: Store, key: str) -> None:
    async with _leased(one, key) as lease:
        await lease.append(0, ["a", "b"])
        for start in (0, 1, 3):
            await _expect_error(StoreError, lease.append(start, ["c", "d"]))
    _expect(list(await other.read(key, 0)), ["a", "b"])


async def _a_conversation_has_one_writer(one: Store, other: Store, key: str) -> None:
    won: list[Lease] = []

    async def compete(store: Store) -> None:
        with contextlib.suppress(ConversationBusy):
            won.append(await store.acquire(key, "r1"))

    async with trio.open_nursery() as nursery:
        for store in (one, other) * 4:
            nursery.start_soon(compete, store)
    _expect(len(won), 1)
    await _expect_error(ConversationBusy, other.delete(key))
    async with _leased(other, f"{key} too"):
        await won[0].release()
    await other.delete(f"{key} too")


async def _a_stale_writer_is_fenced_out(one: Store, other: Store, key: str) -> None:
    async with _leased(one, key) as stale:
        await stale.append(0, ["a"])
    async with _leased(other, key) as lease:
        await _expect_error(StoreError, stale.append(1, ["stale"]))
        await stale.release()
        await _expect_error(ConversationBusy, one.acquire(key, "r2"))
        await lease.append(1, ["b"])
    _expect(list(await one.read(key, 0)), ["a", "b"])


async def _a_cancelled_release_releases(one: Store, other: Store, key: str) -> None:
    lease = await one.acquire(key, "r1")
    with trio.CancelScope() as scope:
        scope.cancel()
        await lease.release()
    while await other.interrupt(key, None):  # noqa: ASYNC110 (a store can only be polled)
        await trio.sleep(0.01)


async def _conversations_are_listed_and_deleted(one: Store, other: Store, key: str) -> None:
    keys = [key, f"{key} too"]
    for writes, each in enumerate([*keys, key]):
        async with _leased(one, each) as lease:
            _expect(each in await other.list(), writes == 2)
            await lease.append(writes // 2, ["a"])
    _expect([each for each in await other.list() if each in keys], keys)
    for each in keys * 2:
        await other.delete(each)
        _expect((each in await one.list(), list(await one.read(each, 0))), (False, []))


async def _an_interrupt_reaches_just_its_reply(one: Store, other: Store, key: str) -> None:
    _expect(await other.interrupt(key, None), None)
    for named in (None, "r1"):
        async with _leased(one, key) as lease:
            _expect(await other.interrupt(key, "another"), None)
            with trio.move_on_after(0.15):
                await lease.watch()
                raise AssertionError("watch() returned though no stop was asked of this lease")
            _expect(await other.interrupt(key, named), "r1")
            await lease.watch()
            await lease.append(len(await one.read(key, 0)), ["the closing"])
        _expect(await other.interrupt(key, named), None)


async def _an_approval_given_twice_runs_once(one: Store, other: Store, key: str) -> None:
    runs, outcomes = [], []

    @tool(permission="ask")
    async def deploy() -> None:
        runs.append(key)

    agent = Agent(ScriptedModel([Turn(calls=[ToolCall("c1", "deploy")]), Turn()]), tools=[deploy])
    stale = await other.load(key)
    [pending] = (await agent.run("Ship it", await one.load(key))).pending

    async def approve(conversation: Conversation) -> None:
        with contextlib.suppress(ConversationBusy, InvalidAnswers):
            outcomes.append(
                (await agent.run(Answers({pending.id: Approve()}), conversation)).reason
            )

    async with trio.open_nursery() as nursery:
        nursery.start_soon(approve, stale)
        nursery.start_soon(approve, await one.load(key))
    _expect((runs, outcomes), ([key], ["completed"]))
    _expect((await other.load(key)).tool_results["c1"].status, "ok")


async def _a_conversation_from_memory_is_saved(one: Store, other: Store, key: str) -> None:
    if not hasattr(one, "save"):  # It follows the first release's protocol, without subclassing.
        return
    agent = Agent(ScriptedModel([Turn(text="One."), Turn(text="Two.")]))
    await agent.run("Hi", conversation := Conversation(id=key))
    await one.save(conversation)
    await _expect_error(StoreError, other.save(conversation.fork(id=key)))
    await agent.run("Again", conversation)
    _expect((await other.load(key)).to_json(), conversation.to_json())


async def _conversations_are_browsed(one: Store, other: Store, key: str) -> None:
    if not hasattr(one, "browse"):
        return
    closed = '{{"v":2,"reply_id":"r1","reason":"{}",{}"type":"closed"}}'.format
    opened = '{"v":1,"reply_id":"r1","type":"opened"}'
    last_records: list[tuple[Any, str]] = [
        ("idle", closed("completed", "")),
        ("parked", closed("parked", "")),
        ("unfinished", closed("interrupted", '"unfinished":true,')),
        (
            "unfinished",
            f'{{"v":1,"calls":["a"],"record":{closed("completed", "")},"type":"nested"}}',
        ),
        ("unfinished", opened),
        ("running", opened),
    ]
    expected: list[tuple[str, Any]] = []
    async with contextlib.AsyncExitStack() as leases:
        for number, (state, record) in enumerate(last_records):
            lease = await leases.enter_async_context(_leased(one, f"{key}_{number}"))
            await lease.append(0, [opened, record])
            expected.insert(0, (f"{key}_{number}", state))
            if state != "running":
                await lease.release()
        for wanted in (None, *{state for _, state in expected}):
            page = await other.browse(prefix=key, state=wanted)
            _expect(
                [(e.id, e.state) for e in page], [e for e in expected if wanted in (None, e[1])]
            )
    first = await other.browse(prefix=key, limit=4)
    second = await other.browse(prefix=key, limit=4, before=first[-1])
    _expect((len(first), [e.id for e in (*first, *second)]), (4, [id for id, _ in expected]))
    _expect(list(await other.browse(prefix=f"{key[:-2]}_")), [])  # It is no pattern.
    for id, _ in expected:
        await other.delete(id)


async def _a_title_is_kept_until_deletion(one: Store, other: Store, key: str) -> None:
    if getattr(type(one), "set_title", Store.set_title) is Store.set_title:
        return  # Titles are optional.

    async def titles() -> list[str | None]:
        return [entry.title for entry in await other.browse(prefix=key)]

    await other.set_title(key, "Before any record")
    _expect(await titles(), [])
    async with _leased(one, key) as lease:
        await lease.append(0, ["a"])
        _expect(await titles(), ["Before any record"])
        for title in (None, "It's 100% é"):
            await other.set_title(key, title)
            _expect(await titles(), [title])
    await one.delete(key)
    async with _leased(one, key) as lease:
        await lease.append(0, ["a"])
    _expect(await titles(), [None])


_CHECKS = (
    _records_are_read_as_they_were_appended,
    _an_append_out_of_place_is_refused,
    _a_conversation_has_one_writer,
    _a_stale_writer_is_fenced_out,
    _a_cancelled_release_releases,
    _conversations_are_listed_and_deleted,
    _an_interrupt_reaches_just_its_reply,
    _an_approval_given_twice_runs_once,
    _a_conversation_from_memory_is_saved,
    _conversations_are_browsed,
    _a_title_is_kept_until_deletion,
)
