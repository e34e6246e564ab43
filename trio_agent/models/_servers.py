"""How the servers and the models that we know differ."""

import re
from typing import Any, Literal

import attrs
import httpx


@attrs.frozen(kw_only=True)
class Server:
    """A server, as it treats one model. The defaults suit one that we do not know, such as vLLM."""

    provider: str | None = None  # Its name in OpenTelemetry's conventions, where it has one there.
    path: str = ""  # Used when the base URL has none, or only its beginning.
    key_variables: tuple[str, ...] = ()  # By default, that of the protocol.
    needs_key: bool = False
    # The entry describes OpenAI's protocols only. The host serves Anthropic's on other terms.
    openai_only: bool = False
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
    images: bool = True
    # The part of Chat Completions that carries a PDF. None if the server takes no PDF at all.
    pdf_part: Literal["file", "image_url", "document_url"] | None = "file"

    # The rest applies to Anthropic's protocol only.
    default_max_tokens: int = 8192  # The protocol insists on a number, and thinking counts too.
    binds_thinking: bool = True  # It refuses signed thinking once anything before it has changed.
    adaptive_thinking: bool = True  # Otherwise thinking needs a budget of tokens.
    efforts: tuple[str, ...] | None = None  # The efforts it takes, rising, if it does not take all.


def _hosted(provider: str, path: str, *key_variables: str, **differences: Any) -> Server:
    return Server(
        provider=provider, path=path, key_variables=key_variables, needs_key=True, **differences
    )


_OPENAI = _hosted(
    "openai",
    "/v1",
    "OPENAI_API_KEY",
    max_tokens_field="max_completion_tokens",
    strict_roles=False,
    schema_with_tools=True,
)
_AZURE = attrs.evolve(
    _OPENAI, provider="azure.ai.openai", path="/openai/v1", key_variables=("AZURE_OPENAI_API_KEY",)
)
_FOUNDRY = attrs.evolve(
    _AZURE, key_variables=("AZURE_OPENAI_API_KEY", "OPENAI_API_KEY"), openai_only=True
)
_OLLAMA = Server(provider="ollama", path="/v1", key_variables=("OLLAMA_API_KEY",), pdf_part=None)
_MISTRAL_ID = r"[A-Za-z0-9]{9}"

# By host, by domain (with a leading dot), or by port.
SERVERS: dict[str | int, Server] = {
    "api.openai.com": _OPENAI,
    ".api.openai.com": _OPENAI,
    ".openai.azure.com": _AZURE,
    ".services.ai.azure.com": _FOUNDRY,
    ".cognitiveservices.azure.com": _FOUNDRY,
    ".api.cognitive.microsoft.com": _FOUNDRY,
    ".openai.azure.us": _FOUNDRY,
    "api.anthropic.com": _hosted("anthropic", "/v1", "ANTHROPIC_API_KEY", schema_with_tools=True),
    "api.deepseek.com": _hosted(
        "deepseek",
        "",
        "DEEPSEEK_API_KEY",
        strict_roles=False,
        needs_reasoning=True,
        json_schema=False,
        images=False,
        pdf_part=None,
        binds_thinking=False,
    ),
    "openrouter.ai": _hosted("openrouter", "/api/v1", "OPENROUTER_API_KEY"),
    "api.groq.com": _hosted(
        "groq",
        "/openai/v1",
        "GROQ_API_KEY",
        max_tokens_field="max_completion_tokens",
        pdf_part=None,
    ),
    "api.mistral.ai": _hosted(
        "mistral_ai",
        "/v1",
        "MISTRAL_API_KEY",
        strict_roles=True,
        stream_options=False,
        call_id=_MISTRAL_ID,
        pdf_part="document_url",
    ),
    "generativelanguage.googleapis.com": _hosted(
        "gcp.gemini",
        "/v1beta/openai",
        "GEMINI_API_KEY",
        "GOOGLE_API_KEY",
        strict_roles=False,
        needs_signature=True,
        pdf_part="image_url",
    ),
    "ollama.com": _OLLAMA,
    11434: _OLLAMA,
}

# Each pattern is searched for in "model@host", in lower case. All that match apply, in this order.
MODELS: dict[str, dict[str, Any]] = {
    # Their chat template wants Mistral's ids, whoever serves them.
    r"(mistral|mixtral|ministral|magistral|devstral|codestral|pixtral).*@": {
        "call_id": _MISTRAL_ID,
        "strict_roles": True,
    },
    r"stral.*@.*\.azure\.com$": {"max_tokens_field": "max_tokens"},
    r"(flash|vision).*@api\.deepseek\.com$": {"images": True},
    # Claude 4 and later, such as claude-haiku-4-5 or claude-sonnet-5-6.
    r"claude-(opus|sonnet|haiku|fable|mythos).*@": {"default_max_tokens": 64_000},
    # These want their thinking back beside its calls, whatever has changed before it. Examples
    # are claude-3-7-sonnet-latest, claude-sonnet-4-6 and kimi-k3.
    r"(claude-(3|\w+-4)|deepseek|kimi|minimax|glm).*@": {"binds_thinking": False},
    # Claude 3, and Claude 4 up to 4.5: claude-3-7-sonnet-latest, claude-opus-4-20250514,
    # claude-opus-4-1 or claude-haiku-4.5, but not claude-sonnet-4-6.
    r"claude-(3|\w+-4([-.][015](?!\d)|-\d{8}|@))": {"adaptive_thinking": False, "efforts": ()},
    # Of those, only claude-opus-4-5 takes an effort.
    r"claude-opus-4[-.]5": {"efforts": ("low", "medium", "high")},
    # Claude 4 and 4.1: claude-sonnet-4, claude-sonnet-4-0, claude-opus-4-20250514, claude-opus-4-1.
    r"claude-\w+-4([-.][01](?!\d)|-\d{8}|@)": {"default_max_tokens": 8192},
}


def server_at(url: httpx.URL, model: str, *, speaks_openai: bool) -> Server:
    keys = (url.host, "." + url.host.partition(".")[2], url.port)
    server = next((SERVERS[key] for key in keys if key in SERVERS), Server())
    if server.openai_only and not speaks_openai:
        server = Server()
    for pattern, differences in MODELS.items():
        if re.search(pattern, f"{model}@{url.host}".lower()):
            server = attrs.evolve(server, **differences)
    return server
