"""Checks on what users pass in, so that a mistake fails where it was made."""

import contextlib
from decimal import Decimal

from .errors import UsageError


def check_count(name: str, value: object, *, least: int = 0, optional: bool = False) -> None:
    if value is None and optional:
        return
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        wanted = f"an integer of at least {least}" + (", or None" if optional else "")
        raise UsageError(f"{name} must be {wanted}, not {value!r}")


def check_seconds(name: str, value: object, *, optional: bool = False) -> None:
    if value is None and optional:
        return
    # "not >=" rather than "<", to refuse NaN too.
    if not isinstance(value, int | float) or isinstance(value, bool) or not value >= 0:
        wanted = "a number of seconds, zero or more" + (", or None" if optional else "")
        raise UsageError(f"{name} must be {wanted}, not {value!r}")


def as_money(name: str, value: object) -> Decimal | None:
    """A float counts as it is written, so 0.1 is exactly a tenth."""
    if value is None:
        return None
    if isinstance(value, Decimal | int | float | str):
        with contextlib.suppress(ArithmeticError):
            if (amount := Decimal(str(value))).is_finite() and amount >= 0:
                return amount
    raise UsageError(f"{name} must be an amount such as Decimal('0.50'), or None, not {value!r}")


def check_type(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise UsageError(f"{name} must be of type {kind.__name__}, not {type(value).__name__}")


def is_id(value: object) -> bool:
    """Whether it suits any store's key, as the id of a conversation or of a reply has to."""
    return isinstance(value, str) and 0 < len(value) <= 500 and value.isprintable()


def check_id(value: object) -> None:
    if not is_id(value):
        raise UsageError(f"a conversation's id is 1 to 500 printable characters, not {value!r:.99}")
