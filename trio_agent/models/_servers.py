"""How the servers that we know differ."""

import attrs
import httpx


@attrs.frozen(kw_only=True)
class Server:
    """The defaults suit a server that we do not know, such as vLLM or llama.cpp."""

    path: str = ""  # Used when the base URL has none, or only its beginning.
    key_variables: tuple[str, ...] = ()  # By default, that of the protocol.
    needs_key: bool = False
    max_tokens_field: str = "max_tokens"
    stream_options: bool = True  # Usage has to be asked for.
    call_id: str | None = None  # The ids it accepts, if not those of the protocol.
    # A user message may not follow a tool's. Mistral's models insist, wherever they are hosted.
    strict_roles: bool | None = None  # By default, what is usual for the protocol.
    needs_reasoning: bool = False  # Every assistant message needs its reasoning_content.
    needs_signature: bool = False  # A response's first call needs a thought signature.
    json_schema: bool = True  # Otherwise it knows only response_format json_object.
    # Whether it takes an answer's schema beside tools. Others refuse that, or stop calling tools.
    schema_with_tools: bool = False
    attachments: bool = True


def _hosted(path: str, *key_variables: str, **differences: object) -> Server:
    return Server(path=path, key_variables=key_variables, needs_key=True, **differences)  # type: ignore[arg-type]


_OLLAMA = Server(path="/v1", key_variables=("OLLAMA_API_KEY",))

# By host, by domain (with a leading dot), or by port.
SERVERS: dict[str | int, Server] = {
    "api.openai.com": _hosted(
        "/v1",
        "OPENAI_API_KEY",
        max_tokens_field="max_completion_tokens",
        strict_roles=False,
        schema_with_tools=True,
    ),
    ".openai.azure.com": _hosted(
        "/openai/v1",
        "AZURE_OPENAI_API_KEY",
        max_tokens_field="max_completion_tokens",
        strict_roles=False,
        schema_with_tools=True,
    ),
    "api.anthropic.com": _hosted("/v1", "ANTHROPIC_API_KEY", schema_with_tools=True),
    "api.deepseek.com": _hosted(
        "",
        "DEEPSEEK_API_KEY",
        strict_roles=False,
        needs_reasoning=True,
        json_schema=False,
        attachments=False,
    ),
    "openrouter.ai": _hosted("/api/v1", "OPENROUTER_API_KEY"),
    "api.groq.com": _hosted("/openai/v1", "GROQ_API_KEY", max_tokens_field="max_completion_tokens"),
    "api.mistral.ai": _hosted(
        "/v1", "MISTRAL_API_KEY", strict_roles=True, stream_options=False, call_id=r"[A-Za-z0-9]{9}"
    ),
    "generativelanguage.googleapis.com": _hosted(
        "/v1beta/openai",
        "GEMINI_API_KEY",
        "GOOGLE_API_KEY",
        strict_roles=False,
        needs_signature=True,
    ),
    "ollama.com": _OLLAMA,
    11434: _OLLAMA,
}

# Their chat template wants Mistral's ids, whoever serves them.
_MISTRAL_MODELS = (
    "mistral",
    "mixtral",
    "ministral",
    "magistral",
    "devstral",
    "codestral",
    "pixtral",
)


def server_at(url: httpx.URL, model: str) -> Server:
    keys = (url.host, "." + url.host.partition(".")[2], url.port)
    server = next((SERVERS[key] for key in keys if key in SERVERS), Server())
    if any(name in model.lower() for name in _MISTRAL_MODELS):
        return attrs.evolve(server, call_id=SERVERS["api.mistral.ai"].call_id, strict_roles=True)
    return server
