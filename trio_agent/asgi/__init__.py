"""A reply as an ASGI response, for any framework on a trio server."""

from ._response import ReplyResponse

__all__ = ["ReplyResponse"]
