"""What every contestant is put through, on its own event loop. Figures are seconds and bytes."""

import gc
import resource
import statistics
import time
import urllib.request
from pathlib import Path


def script(*, rounds=0, calls=1, words=1, gap_ms=0, stall=False):
    """The prompt that has the server do this."""
    return f"{rounds=} {calls=} {words=} {gap_ms=} stall={stall:d}"


def resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def still_open(url):
    with urllib.request.urlopen(f"{url}/open") as response:
        return int(response.read())


async def all_closed(url, loop):
    for _ in range(200):
        if not still_open(url):
            return
        await loop.sleep(0.05)
    raise AssertionError("stopped replies left their connections open")


class Bench:
    """A contestant that is connected and warm, and a count of the work that it does."""

    def __init__(self, loop, url):
        self.loop, self.url = loop, url
        self.on_trio = loop.__name__ == "trio"
        self.new_chat = None
        self.words = self.calls = 0

    def on_text(self):
        self.words += 1

    async def cpu_of_reply(self, *, rounds=0, calls=1, words=1, gap_ms=0):
        prompt = script(rounds=rounds, calls=calls, words=words, gap_ms=gap_ms)
        self.words = self.calls = 0
        gc.collect()
        began = time.process_time()
        completed = await self.new_chat().reply(prompt, self.on_text)
        spent = time.process_time() - began
        done = (completed, self.words, self.calls)
        assert done == (True, words, rounds * calls), f"{prompt}: got {done}"
        return spent

    async def typical_cpu(self, **plan):
        """A reply that is too short to time well is repeated."""
        times = []
        while sum(times) < 0.25 and len(times) < 5:
            times.append(await self.cpu_of_reply(**plan))
        return statistics.median(times)


def run(scenario, contestant, url, size):
    bench = Bench(contestant.LOOP, url)

    async def work(label: str, n: int) -> str:
        """Do some work."""
        bench.calls += 1
        return f"{label} {n}"

    async def main():
        async with contestant.connect(url, work) as bench.new_chat:
            await bench.cpu_of_reply(rounds=2, calls=2, words=5)
            return await scenario(bench, size)

    return bench.loop.run(main if bench.on_trio else main())


async def burst(bench, size):
    return {"cpu": await bench.typical_cpu(words=size) / size}


async def paced(bench, size):
    return {"cpu": await bench.cpu_of_reply(words=size, gap_ms=2) / size}


async def rounds(bench, size):
    return {"cpu": await bench.typical_cpu(rounds=size - 1) / size}  # The last is the answer.


async def calls(bench, size):
    return {"cpu": await bench.typical_cpu(rounds=1, calls=size) / size}


async def replies(bench, size):
    """Open them all at once, let each get a delta, and stop them all."""
    all_open = bench.loop.Event()
    bench.words = 0

    def on_text():
        bench.on_text()
        if bench.words == size:
            all_open.set()

    async def reply(chat):
        assert not await chat.reply(script(stall=True), on_text), "it ended by itself"

    before = resident_bytes()
    began = time.process_time()
    chats = [bench.new_chat() for _ in range(size)]
    async with bench.loop.open_nursery() if bench.on_trio else bench.loop.TaskGroup() as tasks:
        for chat in chats:
            if bench.on_trio:
                tasks.start_soon(reply, chat)
            else:
                tasks.create_task(reply(chat))
        await all_open.wait()
        await bench.loop.sleep(0.1)  # So that the last one, too, is stopped waiting on its socket.
        opening = time.process_time() - began
        assert still_open(bench.url) == size
        memory = resident_bytes() - before
        began = time.process_time()
        for chat in chats:
            chat.stop()
    await all_closed(bench.url, bench.loop)  # Cleanup that was put off counts too.
    return {"cpu": (opening + time.process_time() - began) / size, "memory": memory / size}
