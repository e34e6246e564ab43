"""From the many ways that servers report a failure to our few errors. No I/O."""

import datetime
import email.utils
import json
import math
import re
from collections.abc import Mapping
from typing import Any

from .. import _json
from .._text import clean, clip
from ..errors import AuthenticationFailed, ContextOverflow, ModelError, RateLimited

MAX_ERROR_BYTES = 64 * 1024  # How much of an error's body is read.

_OVERFLOW = re.compile(
    r"context[_ ]length|context (window|limit)|context[_ ]size|prompt (is )?too long"
    r"|too_many_prompt_tokens|input token count.{0,40}exceeds|maximum prompt length",
    re.IGNORECASE,
)
_BAD_KEY = re.compile(
    r"(invalid|incorrect)[_ ]api[_ ]key|api[_ ]key (is )?not valid", re.IGNORECASE
)

# What an error inside a 200 stream would have been, had it come in time for a status.
_STATUS_OF = {
    "authentication_error": 401,
    "permission_error": 403,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "insufficient_quota": 429,
    "api_error": 500,
    "server_error": 500,
    "timeout_error": 504,
    "server_is_overloaded": 503,
    "overloaded_error": 529,
}


def from_response(status: int, headers: Mapping[str, str], body: bytes, hint: str) -> ModelError:
    """The error of a refused request. `hint` is added where the URL may be at fault."""
    text = body.decode(errors="replace")
    try:
        message, labels = _explain(_json.loads(text))
    except ValueError:
        message, labels = describe_page(text), []
    if 300 <= status < 400:
        message = f"a redirect to {headers.get('location')}, which is not followed. {hint}"
    elif status in (404, 405) and "model" not in message.lower():
        message = f"{message.rstrip('.')}. {hint}"
    error = _classify(f"the server answered {status}: {message}", labels, status)
    error.status, error.retry_after = status, _retry_after(headers)
    error.retryable = {"true": True, "false": False}.get(
        headers.get("x-should-retry", ""), error.retryable
    )
    return error


def from_event(payload: Any) -> ModelError:
    """The error that a server reported after it had answered 200."""
    message, labels = _explain(payload)
    statuses = [int(x) if re.fullmatch("[45][0-9][0-9]", x) else _STATUS_OF.get(x) for x in labels]
    status = next(filter(None, statuses), 400)
    return _classify(f"the server reported an error: {message}", labels, status)


def describe_page(text: str) -> str:
    """A body that is not JSON, in a few words."""
    if not text.lstrip().startswith("<"):
        return clip(" ".join(text.split()), 500) or "an empty body"
    title = re.search(r"<title>([^<]{1,200})<", text, re.IGNORECASE)
    return f"an HTML page titled {' '.join(title[1].split())!r}" if title else "an HTML page"


def _explain(payload: Any) -> tuple[str, list[str]]:
    """The message, however it is nested, and the types and codes passed on the way to it."""
    labels: list[str] = []
    while True:
        if isinstance(payload, list) and len(payload) == 1:
            payload = payload[0]
            continue
        if not isinstance(payload, dict):
            break
        labels += (str(payload[key]) for key in ("code", "type", "status_code") if payload.get(key))
        inner = payload.get("error") or payload.get("message") or payload.get("detail")
        if not isinstance(inner, str | dict | list) or not inner:
            break
        if isinstance(inner, str) and isinstance(payload.get("message"), str):
            inner = payload["message"] or inner  # {"error": "Bad Request", "message": "why"}
        metadata = payload.get("metadata")
        if isinstance(inner, str) and isinstance(metadata, dict) and metadata.get("raw"):
            inner = f"{inner}: {metadata['raw']}"  # OpenRouter's own message is only "an error".
        payload = inner
    message = payload if isinstance(payload, str) else json.dumps(payload)
    return clip(clean(message), 2000), labels


def _classify(message: str, labels: list[str], status: int) -> ModelError:
    everything = " ".join([message, *labels])
    if status in (401, 403) or (status == 400 and _BAD_KEY.search(everything)):
        return AuthenticationFailed(message)
    if _OVERFLOW.search(everything):  # Servers report it as 400, 429 and 500.
        return ContextOverflow(message)
    if status == 429:
        return RateLimited(message, retryable="insufficient_quota" not in labels)
    return ModelError(message, retryable=status in (408, 409) or status >= 500)


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        value = headers.get(name, "")
        try:
            seconds = float(value) * unit
        except ValueError:
            try:
                when = email.utils.parsedate_to_datetime(value)
            except (ValueError, OverflowError):
                continue
            when = when.replace(tzinfo=when.tzinfo or datetime.UTC)
            seconds = (when - datetime.datetime.now(datetime.UTC)).total_seconds()
        if 0 < seconds < math.inf:
            return seconds
    return None
