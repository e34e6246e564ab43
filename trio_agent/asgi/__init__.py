"""Replies and conversations as ASGI responses, for a server that runs on trio."""

from ._following import FollowResponse
from ._frontends.responses import AGUIResponse, AISDKResponse, ai_sdk_history
from ._response import ReplyResponse

__all__ = ["AGUIResponse", "AISDKResponse", "FollowResponse", "ReplyResponse", "ai_sdk_history"]
