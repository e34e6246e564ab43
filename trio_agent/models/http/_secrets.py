"""Keeping keys out of errors: servers quote a key that they refuse."""

import re
import traceback

import httpx

_MARKS = re.compile("auth|key|token|secret", re.IGNORECASE)
_TELLING = 12  # A piece of a key this long is hidden too, as a message may have been clipped.


def secrets_in(headers: httpx.Headers, url: httpx.URL) -> list[str]:
    named = [*headers.items(), *url.params.items(), ("secret", url.password)]
    return [value.split()[-1] for name, value in named if value.strip() and _MARKS.search(name)]


def redact(error: Exception, secrets: list[str]) -> None:
    # A short word, such as "none" or "ollama", is a stand-in for a key and may be in any message.
    secrets = [
        secret
        for secret in secrets
        if len(secret) >= 8 or (len(secret) > 3 and not secret.isalpha())
    ]
    pieces = {s[at : at + _TELLING] for s in secrets for at in range(max(len(s) - _TELLING, 0) + 1)}
    characters = list(message := str(error))
    for piece in pieces:
        for found in re.finditer(re.escape(piece), message):
            characters[found.start() : found.end()] = "\0" * len(piece)
    error.args = (re.sub("\0+", "[redacted]", "".join(characters)),)
    whole = "".join(traceback.format_exception(error, limit=0))
    if any(piece in whole for piece in pieces):
        error.__cause__ = error.__context__ = None
