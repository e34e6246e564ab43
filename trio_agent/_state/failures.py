"""What is stored of an error: its kind, and never its message, which may hold anything."""

import functools
import re
from decimal import Decimal

from .. import errors


def name_of_error(error: BaseException) -> str:
    """Its nearest class in `trio_agent.errors`, or "Exception". A limit follows after a space."""
    if isinstance(error, errors.LimitExceeded):
        return f"LimitExceeded {error.limit}={error.value}"
    ours = (kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
    return next(ours, Exception).__name__


@functools.lru_cache(256)  # Errors compare by identity, and two followers' events should be equal.
def error_named(name: str) -> Exception:
    """An error that stands for the one that `name_of_error` was given."""
    if match := re.fullmatch(r"LimitExceeded (\w+)=(\d{1,99}(\.\d+)?(E[+-]\d\d?)?)", name):
        limit, value = match[1], Decimal(match[2])
        return errors.LimitExceeded(limit, value if limit == "cost" else int(value))
    is_plain = name in errors.__all__ and name != "LimitExceeded"
    error: Exception = (getattr(errors, name) if is_plain else Exception)(
        "only the kind of this error is stored: the reply's own caller got its message"
    )
    return error


def model_error_named(name: str) -> errors.ModelError:
    error = error_named(name)
    return error if isinstance(error, errors.ModelError) else model_error_named("ModelError")
