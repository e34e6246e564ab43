"""The applications of docs/serving.md, as they stand there, with SQLite and a scripted model."""

import contextlib

import pytest

from trio_agent.stores import SQLiteStore
from trio_agent.testing import ScriptedModel, Turn

from .support import parse, recipe

pytest.importorskip("fastapi")
TestClient = pytest.importorskip("starlette.testclient").TestClient


@pytest.fixture
def page(monkeypatch, tmp_path):
    monkeypatch.setenv("DATABASE_URL", str(tmp_path / "chat.db"))
    names = {}
    exec(recipe("serving.md", "Starlette") + recipe("serving.md", "FastAPI"), names)
    names["PostgresStore"] = SQLiteStore
    names["OpenAIChat"] = lambda _: contextlib.nullcontext(ScriptedModel([Turn(text="Hello.")]))
    return names


def assert_replies(client):
    sent = parse(client.post("/chats/c/reply", json={"prompt": "hi"}).text)
    assert (sent[2]["text"], sent[-1]["reason"]) == ("Hello.", "completed")


def test_starlette(page):
    with TestClient(page["app"], backend="trio") as client:
        assert_replies(client)
        assert client.post("/chats/c/steer", json={"text": "late"}).json() == {"joined": False}
        assert client.post("/chats/c/stop", json={}).status_code == 204
        assert (
            client.post("/chats/c/answer", json={"id": "a.1", "approve": True}).status_code == 409
        )
        assert client.get("/chats/c/events?after=1").json() == {"error": "invalid_cursor"}


def test_fastapi(page):
    with TestClient(page["api"], backend="trio") as client:
        assert_replies(client)
        described = client.get("/openapi.json").json()["paths"]["/chats/{id}/reply"]["post"]
    assert list(described["responses"]["200"]["content"]) == ["text/event-stream"]
