"""Replies and conversations as ASGI responses, for a server that runs on trio."""

from ._following import FollowResponse
from ._response import ReplyResponse

__all__ = ["FollowResponse", "ReplyResponse"]
