"""The routes of docs/examples/chat, in-process."""

import importlib
import json
import re
from pathlib import Path

import httpx
import pytest
import trio

from trio_agent import Agent, events
from trio_agent.stores import SQLiteStore

pytest.importorskip("starlette", reason="the example needs Starlette")

EXAMPLE = Path(__file__).parent.parent / "docs" / "examples" / "chat"
JSON = {"content-type": "application/json"}


class Site:
    """A client of the example's app."""

    def __init__(self, store):
        script, routes = map(importlib.import_module, ("chat_agent", "chat_routes"))
        self.store = store
        self.seen = []
        tools = [script.build, script.deploy]
        agent = Agent(script.Script(), tools=tools, observers=[self.seen.append])
        self.app = routes.make_app(agent, store)
        transport = httpx.ASGITransport(self.app)
        self.client = httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1")

    async def post(self, route, chat="a", **body):
        return await self.client.post(f"/chats/{chat}/{route}", json=body)

    async def stream(self, route, chat="a", **body):
        response = await self.post(route, chat, **body)
        assert response.status_code == 200
        lines = response.text.splitlines()
        return [json.loads(line[6:]) for line in lines if line.startswith("data: ")]

    async def history(self, chat="a"):
        return (await self.client.get(f"/chats/{chat}")).json()["events"]

    async def statuses(self, chat="a"):
        return [
            event["result"]["status"] for event in await self.history(chat) if "result" in event
        ]


class Naps:
    """Takes the example's sleeps away. A jumping clock would outrun SQLite's threads."""

    def __init__(self):
        self.hang_after = None
        self.hanging = trio.Event()

    async def sleep(self, seconds):
        if self.hang_after and self.hang_after():
            self.hanging.set()
            await trio.sleep_forever()
        await trio.lowlevel.checkpoint()


@pytest.fixture
def naps(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    monkeypatch.setattr("chat_agent.trio", naps := Naps())
    return naps


@pytest.fixture
async def site(naps, tmp_path):
    async with SQLiteStore(tmp_path / "chat.db") as store:
        yield Site(store)


async def test_the_page_stands_alone_and_writes_no_html(site):
    response = await site.client.get("/")
    assert "default-src 'none'" in response.headers["content-security-policy"]
    assert "scripted" in response.text
    assert [word for word in ("://", "innerHTML", "insertAdjacent") if word in response.text] == []


async def test_each_file_that_the_page_names_is_served(site):
    urls = re.findall(r'"(/static/.+?)"', (await site.client.get("/")).text)
    for url in urls:  # Each script adds the modules that it imports.
        response = await site.client.get(url)
        assert response.headers["content-type"].startswith(("text/css", "text/javascript"))
        urls += {f"/static/{name}" for name in re.findall(r'"\./(.+?)"', response.text)} - {*urls}
    assert len(urls) == len(list((EXAMPLE / "static").iterdir()))


async def test_chats_are_listed_under_their_first_prompt(site):
    for chat, prompt in [("a", " one\n two "), ("b/c", "x" * 2000), ("a", "three")]:
        await site.stream("reply", chat, prompt=prompt)
    await site.post("stop")
    body = (await site.client.get("/chats")).json()
    listed = [(chat["id"], chat["title"], chat["state"]) for chat in body["chats"]]
    assert listed == [("a", "one two", "idle"), ("b/c", "x" * 80, "parked")]
    first = (await site.client.get("/chats?limit=1")).json()
    assert (first["chats"], first["more"], body["more"]) == (body["chats"][:1], True, False)
    for limit in ("0", "-1", "many", ""):
        assert (await site.client.get(f"/chats?limit={limit}")).status_code == 400


@pytest.mark.parametrize(("approve", "status"), [(True, "ok"), (False, "denied")])
async def test_an_approval_outlives_a_restart_and_counts_once(site, approve, status):
    ended = (await site.stream("reply", prompt="<b>site</b>"))[-1]
    assert ended["reason"] == "parked"

    site = Site(site.store)
    history = await site.history()
    assert history[0] == {"type": "prompt", "text": "<b>site</b>"}
    pending = history[-1]["pending"]
    assert pending.items() <= ended["pending"][0].items()
    ended = (await site.stream("answer", id=pending["id"], approve=approve))[-1]
    assert ended["reason"] == "completed"
    assert (await site.post("answer", id=pending["id"], approve=True)).status_code == 409
    assert await site.statuses() == ["ok", status]


async def test_the_script_never_runs_out(site):
    for chat in "ababab":
        [pending] = (await site.stream("reply", chat, prompt=chat))[-1]["pending"]
        await site.stream("answer", chat, id=pending["id"], approve=True)
        assert (await site.history(chat))[-1]["text"].strip() == f"All done: {chat} is live."
    assert await site.statuses("b") == ["ok"] * 6


@pytest.mark.parametrize(
    ("after", "cut", "statuses"),
    [(events.TextDelta, True, []), (events.ToolProgress, False, ["interrupted"])],
)
async def test_stop_a_running_reply_and_go_on(site, naps, after, cut, statuses):
    naps.hang_after = lambda: isinstance(site.seen[-1], after)

    async def read():
        assert (await site.stream("reply", prompt="one"))[-1]["reason"] == "interrupted"

    async with trio.open_nursery() as nursery:
        nursery.start_soon(read)
        await naps.hanging.wait()
        assert (await site.post("stop", reply_id="another")).status_code == 204
        assert (await site.post("reply", prompt="too soon")).status_code == 409
        assert (await site.post("stop", reply_id=site.seen[0].reply_id)).status_code == 204
    assert (await site.history())[1]["incomplete"] is cut
    assert await site.statuses() == statuses

    naps.hang_after = None
    [pending] = (await site.stream("reply", prompt="two"))[-1]["pending"]
    assert json.loads(pending["call"]["arguments"]) == {"target": "two"}


async def test_a_reply_that_a_shutdown_cut_short_is_continued_once(site, naps):
    naps.hang_after = lambda: isinstance(site.seen[-1], events.TextDelta)
    async with trio.open_nursery() as nursery, site.app.router.lifespan_context(site.app):
        nursery.start_soon(lambda: site.post("reply", prompt="one"))
        await naps.hanging.wait()
    naps.hang_after = None
    site, reply_id = Site(site.store), site.seen[0].reply_id
    assert (await site.post("continue", reply_id="another")).status_code == 409
    ended = (await site.stream("continue", reply_id=reply_id))[-1]
    [pending] = ended["pending"]
    assert (ended["reply_id"], pending["call"]["arguments"]) == (reply_id, '{"target": "one"}')

    refusals = [await site.post("continue", reply_id=reply_id)]  # It is parked.
    await site.stream("answer", id=pending["id"], approve=True)
    refusals += [await site.post("continue", chat, reply_id=reply_id) for chat in "ab"]
    assert [response.json() for response in refusals] == [{"error": "nothing_to_continue"}] * 3


async def test_steering_that_comes_too_late_is_refused(site):
    reply_id = (await site.stream("reply", prompt="one"))[-1]["reply_id"]
    await site.post("stop")
    response = await site.post("steer", text="two", reply_id=reply_id)
    assert (response.status_code, response.json()) == (409, {"error": "reply_ended"})


async def test_stop_closes_a_pending_approval(site):
    await site.stream("reply", prompt="one")
    assert (await site.post("stop")).status_code == 204
    assert await site.statuses() == ["ok", "interrupted"]
    assert (await site.history())[-1]["type"] == "tool_finished"


async def test_bad_requests_get_a_400_and_store_nothing(site):
    bodies = {
        "a/reply": ["{}", '{"prompt": " "}', '{"prompt": ["x"]}'],
        "a/answer": ["{}", '{"id": "x", "approve": "no"}', '{"id": "", "approve": true}'],
        "a/steer": ['{"text": "x"}', '{"text": " ", "reply_id": "r"}'],
        "a/continue": ["{}"],
        "a/stop": ['{"reply_id": 1}'],
        f"{'a' * 501}/reply": ['{"prompt": "x"}'],
    }
    for route, wrong in bodies.items():
        for body in [*wrong, "", "{", "[]", "null", b"\xff", "[" * 100_000]:
            response = await site.client.post(f"/chats/{route}", content=body, headers=JSON)
            assert response.status_code == 400, (route, body[:50])
    for headers in ({"content-type": "text/plain"}, {**JSON, "host": "elsewhere.example"}):
        response = await site.client.post("/chats/a/reply", json={"prompt": "x"}, headers=headers)
        assert response.status_code == 400
    assert (await site.post("reply", prompt="x" * 2**20)).status_code == 413
    assert await site.store.list() == []


async def test_a_failed_store_is_a_503_without_detail(naps, tmp_path):
    site = Site(SQLiteStore(tmp_path / "never-opened.db"))
    response = await site.post("reply", prompt="x")
    assert (response.status_code, response.json()) == (503, {"error": "store_error"})
