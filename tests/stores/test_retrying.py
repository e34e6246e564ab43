"""What a store has begun must not get in the way of what comes next."""

import sqlite3

import trio

from trio_agent.stores import SQLiteStore


async def test_an_acquire_that_was_cancelled_can_be_made_again_at_once(tmp_path):
    async with SQLiteStore(tmp_path / "chats.db") as store:
        for _ in range(20):
            async with trio.open_nursery() as nursery:

                async def acquire():
                    await (await store.acquire("chat", "first")).release()

                nursery.start_soon(acquire)
                await trio.lowlevel.checkpoint()
                await trio.lowlevel.checkpoint()
                nursery.cancel_scope.cancel()
            await (await store.acquire("chat", "second")).release()
        assert await store.interrupt("chat", None) is None


async def test_browsing_leaves_alone_a_holder_that_has_yet_to_lock_its_file(tmp_path, monkeypatch):
    opened, connect = [], sqlite3.connect
    async with SQLiteStore(tmp_path / "chats.db") as store:
        (tmp_path / "chats.db-holder-new").touch()
        monkeypatch.setattr(
            sqlite3, "connect", lambda *a, **k: opened.append(a) or connect(*a, **k)
        )
        assert (list(await store.browse()), opened) == ([], [])
