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

# Servers word an overflow in dozens of ways. Some name the context window outright. The others say
# that the input, measured in tokens or by its length, is too much.
_NAMES_THE_WINDOW = r"context[_ -](length|window|limit|size)|too_many_prompt_tokens"
_THE_INPUT = (
    r"\b(context|prompts?|inputs?|messages?|conversation|history|request(?!:)|sequence|total)\b"
)
_ITS_LENGTH = (
    r"token|length|\bis (too long|longer)|(prompt|input|context).{0,20}too (long|large|big)"
)
_IS_TOO_MUCH = (
    r"exceed|too (long|large|big|many)|(longer|larger|greater|more|less|fewer) than|over(flow| the)"
    r"|must be (<|at most)|should be \[|\d > \d|reduce|not fit|maximum prompt length"
)
# These use the same words: for a rate, for money, for one file, or for one field of the request.
_OTHER_LIMITS = (
    r"per[ -](second|min|hour|day)|\b[tr]p[md]\b|rate.?limit|quota|throttl|credit|balance|afford"
    r"|image|\bpdf\b|\bfile\b|(string|array) too long|\[\d+\]|\.\d+\.|header"
    r"|tool.{0,9}(name|description)|context (deadline|cancel)|/min\b|concurrent"
)
_ONLY_THE_OUTPUT = r"max_?(output_|completion_|new_)?tokens\W* (is|must|should|exceeds|cannot|\d)"
_COUNTS_THE_INPUT = r"(input|prompt)s?\W* tokens"
# Waiting does not bring money back.
_BUDGET_SPENT = (
    r"insufficient[_ ](quota|balance|credit|fund)|spend(ing)?[_ ](limit|cap)|budget|usage[_ ]limit"
    r"|credit balance|credits are depleted|(out of|all available) credits|billing_[a-z]|monthly"
)
_PASSES_SOON = r"per[ -](second|minute)|(retry|try again) (in|after) [\d.]+ ?m?s"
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
        if isinstance(details := payload.get("details"), dict) and details.get("error_code"):
            labels.append(str(details["error_code"]))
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
    # Servers report an overflow as 400, 413, 422, 429 and 500.
    if _says(_NAMES_THE_WINDOW, everything) or _says_input_is_too_long(message, status):
        return ContextOverflow(message)
    if status == 429:
        return RateLimited(message, retryable=not _says_budget_is_spent(everything))
    return ModelError(message, retryable=status in (408, 409) or status >= 500)


def _says(pattern: str, text: str) -> bool:
    return re.search(pattern, text, re.IGNORECASE) is not None


def _says_budget_is_spent(text: str) -> bool:
    return "insufficient_quota" in text or (
        _says(_BUDGET_SPENT, text) and not _says(_PASSES_SOON, text)
    )


def _says_input_is_too_long(message: str, status: int) -> bool:
    # An error that is worth a retry must name the prompt itself, before we call it an overflow.
    if (status == 429 or status >= 500) and not _says("prompt|input", message):
        return False
    if _says(_ONLY_THE_OUTPUT, message) and not _says(_COUNTS_THE_INPUT, message):
        return False
    wanted = (_THE_INPUT, _ITS_LENGTH, _IS_TOO_MUCH)
    return all(_says(each, message) for each in wanted) and not _says(_OTHER_LIMITS, message)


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
