"""Keys that come from a function, keys at risk on the way, and providers' other hosts."""

import itertools
import json
import math
import traceback

import pytest
import trio

from trio_agent import Agent, Conversation, Usage
from trio_agent.errors import AuthenticationFailed, StreamStalled, UsageError
from trio_agent.models import Anthropic, OpenAIChat, OpenAIResponses

from .strict import answer, refusal
from .support import Exchange, Loopback, Mock
from .test_requests import ask, credentials


@pytest.mark.parametrize("kind", [OpenAIChat, Anthropic, OpenAIResponses])
@pytest.mark.parametrize("is_async", [False, True])
async def test_a_function_is_asked_for_each_request(kind, is_async, autojump_clock):
    numbers = itertools.count()

    def key():
        return f"<{next(numbers)}>\n"

    async def later():
        await trio.sleep(1)
        return key()

    mock = Mock(refusal("Busy", 503), answer(kind), kind=kind, api_key=later if is_async else key)
    await Agent(mock.model).run("hi")
    name, form = ("x-api-key", "<{}>") if kind is Anthropic else ("authorization", "Bearer <{}>")
    assert [*map(credentials, mock.requests)] == [{name: form.format(n)} for n in (0, 1)]


async def test_concurrent_requests_each_get_their_own_key(nursery):
    server, numbers = await Loopback().start(nursery), itertools.count()
    model = OpenAIChat("m", base_url=server.url, api_key=lambda: f"key-{next(numbers)}")
    async with model, trio.open_nursery() as replies:
        for _ in range(5):
            replies.start_soon(Agent(model).run, "hi")
    keys = [head.partition("Bearer ")[2].split()[0] for head in server.heads]
    assert sorted(keys) == [f"key-{n}" for n in range(5)]


async def test_a_functions_key_is_removed_from_errors():
    key = "token-" + "1234" * 5
    mock = Mock(refusal(f"{key} has expired", 401), api_key=lambda: key)
    error = (await Exchange.run(mock.model)).error
    assert "has expired" in str(error)
    assert key not in "".join(traceback.format_exception(error))


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (lambda: 1 / 0, AuthenticationFailed),
        (lambda: None, UsageError),
        (lambda: "two\nlines", UsageError),
    ],
)
async def test_a_function_that_fails_costs_nothing(function, kind):
    exchange = await Exchange.run((mock := Mock(api_key=function)).model)
    assert (type(exchange.error), exchange.result.usage, mock.requests) == (kind, Usage(), [])
    assert "lines" not in str(exchange.error)


async def test_a_functions_exception_is_not_chained():
    secret = "token-" + "1234" * 5

    def key():
        raise RuntimeError(f"could not refresh {secret}")

    error = (await Exchange.run(Mock(api_key=key).model)).error
    assert ("RuntimeError" in str(error), error.__context__) == (True, None)
    assert secret not in "".join(traceback.format_exception(error))


async def test_a_function_that_hangs_behind_a_wrapper_is_timed_out(autojump_clock):
    mock = Mock(api_key=trio.sleep_forever, stall_timeout=5)

    class Wrapper:
        async def stream(self, request, emit):
            await mock.model.stream(request, emit)

    with trio.fail_after(60):
        exchange = await Exchange.run(Wrapper())
    assert (type(exchange.error), exchange.result.usage) == (StreamStalled, Usage())


@pytest.mark.parametrize("seconds", [2, math.inf])
async def test_no_request_follows_a_stop_during_the_function(seconds, autojump_clock):
    async def key():
        with trio.CancelScope(shield=seconds < math.inf):
            await trio.sleep(seconds)
        return "key"

    mock, conversation = Mock(api_key=key), Conversation()
    with trio.move_on_after(1):
        await Agent(mock.model).run("hi", conversation)
    assert (mock.requests, conversation.usage) == ([], Usage())


@pytest.mark.parametrize(
    ("kind", "variable"),
    [
        (OpenAIChat, "OPENAI_API_KEY"),
        (Anthropic, "ANTHROPIC_API_KEY"),
        (Anthropic, "ANTHROPIC_AUTH_TOKEN"),
    ],
)
def test_a_key_from_the_environment_over_plain_http(kind, variable, monkeypatch, caplog):
    def warns(base_url, **options):
        caplog.clear()
        Mock(kind=kind, base_url=base_url, **options)
        assert "made-up" not in caplog.text
        return "plain HTTP" in caplog.text

    assert not warns("http://model.test")
    monkeypatch.setenv(variable, "made-up")
    for host in ("model.test", "192.0.2.1:8000", "localhost.model.test", "127.0.0.1.model.test"):
        assert warns(f"http://{host}")
    for host in ("localhost:8000", "a.localhost", "127.0.0.2", "[::1]", "[::ffff:127.0.0.1]"):
        assert not warns(f"http://{host}")
    assert not warns("https://model.test")
    assert not warns("http://model.test", api_key="mine")
    assert not warns("http://model.test", headers={"Authorization": "a", "X-API-Key": "b"})


@pytest.mark.parametrize(
    ("host", "path", "key"),
    [
        ("n.services.ai.azure.com", "/openai/v1", "AZURE_OPENAI"),
        ("n.cognitiveservices.azure.com", "/openai/v1", "AZURE_OPENAI"),
        ("eu.api.openai.com", "/v1", "OPENAI"),
    ],
)
async def test_a_providers_other_hosts(host, path, key, monkeypatch):
    for name in ("OPENAI", "AZURE_OPENAI"):
        monkeypatch.setenv(f"{name}_API_KEY", f"<{name}>")
    request = await ask(OpenAIChat, f"https://{host}", 7)
    assert request.url == f"https://{host}{path}/chat/completions"
    assert credentials(request) == {"authorization": f"Bearer <{key}>"}
    assert json.loads(request.content)["max_completion_tokens"] == 7


async def test_foundry_serves_other_makers_too(monkeypatch):
    for name in ("ANTHROPIC", "AZURE_OPENAI"):
        monkeypatch.setenv(f"{name}_API_KEY", f"<{name}>")
    request = await ask(Anthropic, "https://n.services.ai.azure.com/anthropic")
    assert request.url == "https://n.services.ai.azure.com/anthropic/v1/messages"
    assert credentials(request) == {"x-api-key": "<ANTHROPIC>"}
    request = await ask(OpenAIChat, "https://n.services.ai.azure.com", 7, model="Mistral-Large-3")
    assert json.loads(request.content)["max_tokens"] == 7
