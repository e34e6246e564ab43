"""A store in memory, written from the public protocol, whose every step takes virtual time."""

import trio

from trio_agent import AgentError, Conversation, ConversationBusy, Message, TextPart
from trio_agent.errors import StoreError
from trio_agent.stores import Lease, Store


class MemoryStore(Store):
    def __init__(self, latency=0.01):
        self.records, self.leases, self.latency = {}, {}, latency
        self.writes = []
        self.before_write = self.after_write = lambda: None

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        pass

    async def list(self):
        await trio.sleep(self.latency)
        return list(reversed(self.records))

    async def read(self, conversation_id, start):
        await trio.sleep(self.latency)
        return self.records.get(conversation_id, [])[start:]

    async def _check_free(self, conversation_id):
        await trio.sleep(self.latency)
        if conversation_id in self.leases:
            raise ConversationBusy(conversation_id)

    async def delete(self, conversation_id):
        await self._check_free(conversation_id)
        self.records.pop(conversation_id, None)

    async def acquire(self, conversation_id, reply_id):
        await self._check_free(conversation_id)
        lease = self.leases[conversation_id] = MemoryLease(self, conversation_id, reply_id)
        return lease

    async def interrupt(self, conversation_id, reply_id):
        await trio.sleep(self.latency)
        lease = self.leases.get(conversation_id)
        if lease is None or reply_id not in (None, lease.reply_id):
            return None
        lease.asked.set()
        return lease.reply_id


class MemoryLease(Lease):
    def __init__(self, store, id, reply_id):
        self.store, self.id, self.reply_id, self.asked = store, id, reply_id, trio.Event()

    @property
    def held(self):
        return self.store.leases.get(self.id) is self

    async def append(self, start, records):
        store = self.store
        await trio.sleep(store.latency)
        store.before_write()
        if not self.held or start != len(store.records.get(self.id, [])):
            raise StoreError("fenced out")
        store.records[self.id] = [*store.records.pop(self.id, []), *records]
        store.writes.append(records)
        store.after_write()

    async def watch(self):
        await self.asked.wait()

    async def release(self):
        if self.held:
            del self.store.leases[self.id]
        await trio.lowlevel.checkpoint()


async def write(store, id, records):
    lease = await store.acquire(id, "r1")
    await lease.append(len(await store.read(id, 0)), records)
    await lease.release()


def long_conversation(id, turns, text="Hi"):
    messages = [Message(role, (TextPart(text),)) for role in ("user", "assistant")] * turns
    return Conversation.from_messages(messages, id=id)


async def all_at_once(functions):
    """What each async function returned, or the `AgentError` that it raised."""
    outcomes = {}

    async def run(number, function):
        try:
            outcomes[number] = await function()
        except AgentError as error:
            outcomes[number] = error

    async with trio.open_nursery() as nursery:
        for number, function in enumerate(functions):
            nursery.start_soon(run, number, function)
    return [outcomes[number] for number in sorted(outcomes)]
