"""The models: each a protocol's encoder and decoder over the shared transport."""

from ._chat_decoder import ChatDecoder
from ._chat_encoder import ChatEncoder
from ._http import HTTPModel


class OpenAIChat(HTTPModel):
    """A model behind OpenAI's Chat Completions API, or a server that imitates it.

    Use it as an async context manager, which keeps connections for reuse. It reads
    `OPENAI_BASE_URL` and `OPENAI_API_KEY`, or the key variable of a server that it knows.
    """

    _endpoint = "/chat/completions"
    _encoder_type = ChatEncoder
    _decoder_type = ChatDecoder
