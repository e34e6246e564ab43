"""The models: each a protocol's encoder and decoder over the shared transport."""

import os

import httpx

from ._servers import Server
from .http._model import Codec, HTTPModel


class OpenAIChat(HTTPModel):
    """A model behind OpenAI's Chat Completions API, or a server that imitates it.

    Use it as an async context manager, which keeps connections for reuse. It reads
    `OPENAI_BASE_URL` and `OPENAI_API_KEY`, or the key variable of a server that it knows.
    """

    _endpoint = "/chat/completions"

    def _codec(self) -> Codec:
        from .chat._decoder import ChatDecoder
        from .chat._encoder import ChatEncoder

        return ChatEncoder, ChatDecoder


class OpenAIResponses(HTTPModel):
    """A model behind OpenAI's Responses API. It asks the server to store nothing.

    Use it as an async context manager. It reads the same variables as `OpenAIChat`.
    """

    _endpoint = "/responses"

    def _codec(self) -> Codec:
        from .responses._decoder import ResponsesDecoder
        from .responses._encoder import ResponsesEncoder

        return ResponsesEncoder, ResponsesDecoder


class Anthropic(HTTPModel):
    """A model behind Anthropic's Messages API, with prompt caching on.

    Use it as an async context manager. It reads `ANTHROPIC_BASE_URL`, and `ANTHROPIC_API_KEY` or
    `ANTHROPIC_AUTH_TOKEN`.
    """

    _default_url = "https://api.anthropic.com"
    _variables = "ANTHROPIC"
    _endpoint = "/messages"

    def _codec(self) -> Codec:
        from .messages._decoder import MessagesDecoder
        from .messages._encoder import MessagesEncoder

        return MessagesEncoder, MessagesDecoder

    def _path(self, base: httpx.URL, server: Server) -> str:
        # Anthropic's base URL has no /v1, but people who are used to OpenAI add one. We take both.
        path = super()._path(base, server).removesuffix("/messages").removesuffix("/v1")
        return f"{path}/v1/messages"

    def _protocol_headers(self, key: str, *, own_variables: bool) -> dict[str, str]:
        # The later version drops temperature, and nothing that we have tested against speaks it.
        headers = {"anthropic-version": "2023-06-01"}
        if key:
            headers["x-api-key"] = key
        elif own_variables and (token := os.environ.get("ANTHROPIC_AUTH_TOKEN", "").strip()):
            headers["authorization"] = f"Bearer {token}"
        return headers
