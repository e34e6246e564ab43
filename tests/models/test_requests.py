"""Where a request goes, with which key, and what its settings become."""

import contextlib
import json

import attrs
import httpx
import pytest

from trio_agent import Agent, Attachment, Conversation, Message, TextPart
from trio_agent.errors import AuthenticationFailed, ModelError, UsageError
from trio_agent.models import Anthropic, OpenAIChat, OpenAIResponses, _encoding

from ..support import Rig
from .strict import SERVERS, Strict, answer, calling
from .support import Mock

PROTOCOLS = ["openai", "anthropic", "openai responses"]
KEYS = ["OPENAI", "ANTHROPIC", "DEEPSEEK", "OPENROUTER", "GROQ", "MISTRAL", "GEMINI", "GOOGLE"]
KEYS += ["AZURE_OPENAI", "OLLAMA"]
GEMINI = "https://generativelanguage.googleapis.com"
TOOLS = Rig().agent.tools[:1]


@pytest.fixture
def keys(monkeypatch):
    for name in KEYS:
        monkeypatch.setenv(f"{name}_API_KEY", f"<{name}>")
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "<token>")


async def ask(kind, base_url, limit=None, **options):
    mock = Mock(answer(kind), kind=kind, base_url=base_url, **options)
    assert (await Agent(mock.model, max_output_tokens=limit).run("hi")).text == "Hello"
    return mock.requests[0]


def credentials(request):
    return {name: value for name, value in request.headers.items() if "<" in value}


@pytest.mark.parametrize(
    ("host", "path", "key", "limit"),
    [
        ("https://api.openai.com", "/v1", "OPENAI", "max_completion_tokens"),
        ("https://n.openai.azure.com", "/openai/v1", "AZURE_OPENAI", "max_completion_tokens"),
        ("https://api.deepseek.com", "", "DEEPSEEK", "max_tokens"),
        ("https://openrouter.ai", "/api/v1", "OPENROUTER", "max_tokens"),
        ("https://api.groq.com", "/openai/v1", "GROQ", "max_completion_tokens"),
        ("https://api.mistral.ai", "/v1", "MISTRAL", "max_tokens"),
        (GEMINI, "/v1beta/openai", "GEMINI", "max_tokens"),
        ("http://localhost:11434", "/v1", "OLLAMA", "max_tokens"),
    ],
)
async def test_a_known_server(host, path, key, limit, keys, monkeypatch):
    url = f"{host}{path}/chat/completions"
    for base in (host + path, f"{host}{path}/", host, host + path.rpartition("/")[0], url):
        request = await ask(OpenAIChat, base, 7)
        assert request.url == url
        assert credentials(request) == {"authorization": f"Bearer <{key}>"}
    usage = {} if key == "MISTRAL" else {"stream_options": {"include_usage": True}}
    messages = [{"role": "user", "content": "hi"}]
    expected = {"model": "m", "stream": True, limit: 7, "messages": messages, **usage}
    assert json.loads(request.content) == expected

    monkeypatch.delenv(f"{key}_API_KEY")
    left = {"authorization": "Bearer <GOOGLE>"} if key == "GEMINI" else {}
    assert credentials(await ask(OpenAIChat, host)) == left
    assert credentials(await ask(OpenAIResponses, host)) == left
    assert list(credentials(await ask(Anthropic, host)).values()) == ["<GOOGLE>"] * len(left)


@pytest.mark.parametrize(
    ("kind", "base", "url"),
    [
        (Anthropic, None, "https://api.anthropic.com/v1/messages"),
        (Anthropic, "https://api.anthropic.com/v1/", "https://api.anthropic.com/v1/messages"),
        (Anthropic, "http://a.test/", "http://a.test/v1/messages"),
        (Anthropic, "http://a.test/x/v1/messages", "http://a.test/x/v1/messages"),
        (Anthropic, "https://openrouter.ai", "https://openrouter.ai/api/v1/messages"),
        (Anthropic, "https://openrouter.ai/api", "https://openrouter.ai/api/v1/messages"),
        (Anthropic, "http://a.test/a%2Fb%3F", "http://a.test/a%2Fb%3F/v1/messages"),
        (OpenAIResponses, None, "https://api.openai.com/v1/responses"),
        (OpenAIResponses, "http://a.test/a%2Fb/v1/", "http://a.test/a%2Fb/v1/responses"),
        (OpenAIChat, " http://a.test/v1/?v=1\n", "http://a.test/v1/chat/completions?v=1"),
        (OpenAIChat, "https://api.deepseek.com/v1", "https://api.deepseek.com/v1/chat/completions"),
    ],
)
async def test_base_urls(kind, base, url):
    assert str((await ask(kind, base)).url) == url


@pytest.mark.parametrize("kind", [OpenAIChat, OpenAIResponses])
async def test_an_unknown_server_without_v1_gets_a_hint(kind):
    mock = Mock(httpx.Response(404, text="Not Found"), kind=kind, base_url="http://a.test")
    with pytest.raises(ModelError, match="need /v1"):
        await Agent(mock.model).run("hi")


async def test_which_key_goes_where(keys, monkeypatch):
    request = await ask(Anthropic, None)
    assert credentials(request) == {"x-api-key": "<ANTHROPIC>"}
    assert request.headers["anthropic-version"] == "2023-06-01"
    assert credentials(await ask(Anthropic, None, api_key="<own>")) == {"x-api-key": "<own>"}
    assert credentials(await ask(Anthropic, "http://a.test", api_key="")) == {}
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    assert credentials(await ask(Anthropic, None)) == {"authorization": "Bearer <token>"}
    for base in ("http://a.test/v1", "https://api.mistral.ai.a.test/v1"):
        assert credentials(await ask(OpenAIChat, base)) == {"authorization": "Bearer <OPENAI>"}
    # The environment pairs its key with its URL.
    monkeypatch.setenv("OPENAI_BASE_URL", "https://api.deepseek.com")
    monkeypatch.delenv("DEEPSEEK_API_KEY")
    assert credentials(await ask(OpenAIChat, None)) == {"authorization": "Bearer <OPENAI>"}


async def test_a_missing_key_names_its_variable(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "another provider's")
    monkeypatch.setattr(httpx, "AsyncHTTPTransport", lambda **_: httpx.MockTransport(pytest.fail))
    with pytest.raises(AuthenticationFailed, match="set MISTRAL_API_KEY"):
        await Agent(OpenAIChat("m", base_url="https://api.mistral.ai/v1")).run("hi")


FILES = [
    Attachment(b"png", "image/png"),
    Attachment(b"pdf", "application/pdf", name="a.pdf"),
    Attachment("å,b".encode(), "text/csv", name="a.csv"),
]
PNG, PDF, CSV = "data:image/png;base64,cG5n", "data:application/pdf;base64,cGRm", "a.csv:\nå,b"
ENCODED = {
    "openai": [
        {"type": "image_url", "image_url": {"url": PNG}},
        {"type": "file", "file": {"filename": "a.pdf", "file_data": PDF}},
        {"type": "text", "text": CSV},
    ],
    "anthropic": [
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "cG5n"}},
        {
            "type": "document",
            "source": {"type": "base64", "media_type": "application/pdf", "data": "cGRm"},
        },
        {"type": "text", "text": CSV},
    ],
    "openai responses": [
        {"type": "input_image", "image_url": PNG, "detail": "auto"},
        {"type": "input_file", "filename": "a.pdf", "file_data": PDF},
        {"type": "input_text", "text": CSV},
    ],
}


async def show_files(server):
    async def look():
        return ["Here.", *FILES]

    strict = Strict(server, calling(server, [("a", "look", "{}")]))
    await Agent(strict.model, tools=[look]).run(FILES)
    return strict


@pytest.mark.parametrize("server", PROTOCOLS)
async def test_attachments_in_a_prompt_and_in_a_result(server):
    first, *_, last = (await show_files(server)).history
    assert first["content"] == ENCODED[server]
    if server == "anthropic":
        [last] = last["content"]
    assert (last.get("output") or last["content"])[1:] == ENCODED[server]


@pytest.mark.parametrize("server", ["deepseek", "deepseek responses"])
async def test_a_server_without_attachments_is_told_of_them(server):
    sent = (await show_files(server)).requests[-1].content.decode()
    assert (sent.count("not shown"), sent.count("å,b"), sent.count("base64")) == (4, 2, 0)


async def fields(server, *, agent=None, output=None, says="Hello", **options):
    strict = Strict(server, answer(SERVERS[server][0], says), **options)
    await Agent(strict.model, **agent or {}).run("hi", output=output)
    ours = ("model", "stream", "stream_options", "messages", "input")
    return {name: value for name, value in strict.body.items() if name not in ours}


async def test_settings():
    agent = {"max_output_tokens": 7, "instructions": "Be brief."}
    settings = {"temperature": 0, "reasoning_effort": "low", "agent": agent}
    assert await fields("openai", **settings) == {
        "max_completion_tokens": 7,
        "temperature": 0,
        "reasoning_effort": "low",
    }
    assert await fields("anthropic", **settings) == {
        "max_tokens": 7,
        "system": "Be brief.",
        "temperature": 0,
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "low"},
        "cache_control": {"type": "ephemeral"},
    }
    assert await fields("openai responses", **settings) == {
        "max_output_tokens": 7,
        "instructions": "Be brief.",
        "temperature": 0,
        "reasoning": {"effort": "low"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
    }


CHOICES = {
    "auto": ["auto", {"type": "auto"}, "auto"],
    "none": ["none", {"type": "none"}, "none"],
    "required": ["required", {"type": "any"}, "required"],
    "write": [
        {"type": "function", "function": {"name": "write"}},
        {"type": "tool", "name": "write"},
        {"type": "function", "name": "write"},
    ],
}


@pytest.mark.parametrize("choice", CHOICES)
async def test_tool_choice_forces_only_the_first_response(choice):
    for server, expected in zip(PROTOCOLS, CHOICES[choice], strict=True):
        strict = Strict(server, calling(server, [("a", "write", "{}")]), tool_choice=choice)
        await Agent(strict.model, tools=TOOLS).run("hi")
        sent = [json.loads(request.content).get("tool_choice") for request in strict.requests]
        assert sent == [expected, expected if choice in ("auto", "none") else None]
        assert "tool_choice" not in await fields(server, tool_choice=choice)


@pytest.mark.parametrize("tools", [(), TOOLS])
async def test_the_providers_own_tools(tools):
    extra = {"tools": [{"type": "web_search"}]}
    sent = await fields(
        "openai responses", extra_body=extra, tool_choice="required", agent={"tools": tools}
    )
    assert [tool["type"] for tool in sent["tools"]] == ["function"] * len(tools) + ["web_search"]
    assert sent["tool_choice"] == "required"


@attrs.frozen
class Trip:
    city: str


@attrs.frozen
class Stay:
    city: str
    nights: int = 1


OSLO = '{"city": "Oslo"}'


async def test_extra_body():
    extra = {"reasoning": {"summary": "auto"}, "include": ["x"], "store": True, "temperature": None}
    settings = {"extra_body": extra, "reasoning_effort": "low", "temperature": 1}
    assert await fields("openai responses", **settings) == {
        "reasoning": {"effort": "low", "summary": "auto"},
        "include": ["reasoning.encrypted_content", "x"],
        "store": True,
    }
    # An object of another type has other fields, so ours would spoil it.
    extra = {"response_format": {"type": "json_object"}}
    assert await fields("openai", extra_body=extra, output=Trip, says=OSLO) == extra


async def test_anthropics_caching_and_thinking_budget():
    assert await fields("anthropic", extra_body={"cache_control": None}) == {"max_tokens": 8192}
    thinking = {"type": "enabled", "budget_tokens": 10_000}
    extra = {"cache_control": {"ttl": "1h"}, "thinking": thinking}
    assert await fields("anthropic", extra_body=extra) == {
        "max_tokens": 18_192,
        "cache_control": {"type": "ephemeral", "ttl": "1h"},
        "thinking": thinking,
    }


@pytest.mark.parametrize("thinking", [True, "enabled", {"budget_tokens": "9"}])
async def test_a_misshapen_thinking_field_is_left_to_the_server(thinking):
    request = await ask(Anthropic, None, extra_body={"thinking": thinking})
    assert json.loads(request.content)["thinking"] == thinking


def test_a_header_name_that_is_not_text():
    with pytest.raises(UsageError, match="a header's name"):
        OpenAIChat("m", headers={1: "x"})


async def test_output_schemas():
    async def sent(server, output=Trip, says=OSLO, tools=()):
        return await fields(server, output=output, says=says, agent={"tools": tools})

    described = (await sent("openai", tools=TOOLS))["response_format"]["json_schema"]
    schema = described["schema"]
    assert described == {"name": "output", "schema": schema, "strict": True}
    assert (schema["required"], schema["additionalProperties"]) == (["city"], False)
    responses, anthropic = await sent("openai responses"), await sent("anthropic")
    assert responses["text"] == {"format": {"type": "json_schema", **described}}
    assert anthropic["output_config"] == {"format": {"type": "json_schema", "schema": schema}}
    for instructions in (responses["instructions"], anthropic["system"]):
        assert json.loads(instructions[instructions.index("{") :]) == schema
    assert (await sent("deepseek"))["response_format"] == {"type": "json_object"}
    assert "response_format" in await sent("llama.cpp")
    assert "response_format" not in await sent("llama.cpp", tools=TOOLS)

    # What a provider cannot enforce, it is not asked to.
    assert (await sent("openai", Stay))["response_format"]["json_schema"]["strict"] is False
    assert "output_config" in await sent("anthropic", Stay)
    assert "output_config" not in await sent("anthropic", dict[str, int], "{}")


@pytest.mark.parametrize("kind", [OpenAIChat, Anthropic, OpenAIResponses])
@pytest.mark.parametrize("name", ["httpx", "httpx2"])
async def test_a_callers_own_client(name, kind, autojump_clock):
    library = pytest.importorskip(name)
    requests = []

    def handle(request):
        requests.append(request)
        if len(requests) == 1:
            raise library.ConnectError("refused")
        return library.Response(200, content=answer(kind))

    transport = library.MockTransport(handle)
    async with library.AsyncClient(transport=transport, headers={"x-team": "a"}) as client:
        async with kind("m", base_url="http://a.test/v1", http_client=client) as model:
            assert (await Agent(model).run("hi")).text == "Hello"
        assert not client.is_closed
    assert [request.headers["x-team"] for request in requests] == ["a", "a"]
    assert requests[1].extensions["timeout"]["read"] is None


@pytest.mark.parametrize("server", PROTOCOLS)
async def test_a_round_encodes_only_what_it_adds(server, monkeypatch):
    # Cost has no public face, so this counts the bytes that go through the JSON encoder.
    encoded, dumps = [0] * 8, _encoding.dumps

    def counting(value):
        encoded[len(strict.requests)] += len(data := dumps(value))
        return data

    rounds = [calling(server, [(f"call_{n}", "write", "{}")]) for n in range(7)]
    strict = Strict(server, *rounds)
    monkeypatch.setattr(_encoding, "dumps", counting)
    await Agent(strict.model, tools=TOOLS).run("hi" * 1000)
    assert set(encoded[2:]) == {encoded[2]}
    assert 0 < encoded[2] < 1000


def user(text):
    return Message("user", (TextPart(text),))


EDITS = [
    lambda messages: messages,
    lambda messages: messages[-1:],
    lambda messages: messages,
    lambda messages: (user("A summary."), *messages[1:]),
    lambda messages: (*messages, user("A reminder.")),
    lambda messages: messages[:3],
    lambda messages: messages,
]


@pytest.mark.parametrize("server", PROTOCOLS)
async def test_a_wrapping_model_may_send_another_history(server):
    kept, edits = Strict(server), iter(EDITS)

    class Wrapper:
        async def stream(self, request, emit):
            messages = next(edits)(request.messages)
            # A request that fails halfway through its encoding leaves no trace either.
            unencodable = (*messages, Message("assistant", (TextPart("a"),)), None)
            with contextlib.suppress(AttributeError):
                await kept.model.stream(attrs.evolve(request, messages=unencodable), emit)
            tools = TOOLS if len(messages) % 3 else ()
            await kept.model.stream(attrs.evolve(request, messages=messages, tools=tools), emit)
            fresh = Strict(server)
            await fresh.model.stream(type(request)(messages=messages, tools=tools), ignore)
            assert kept.requests[-1].content == fresh.requests[0].content

    async def ignore(*chunks):
        pass

    conversation = Conversation()
    for number in range(len(EDITS)):
        await Agent(Wrapper()).run(f"Prompt {number}", conversation)
    assert len(kept.requests) == len(EDITS)
