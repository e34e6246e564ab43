"""Records, rows, arrays and data frames, as plain dicts and lists.

We know them by their methods, and import none of their libraries. Each function returns
`NotImplemented` for a value that is not of its kind.
"""

import dataclasses
import types
from collections import abc
from typing import Any

import attrs


def has(value: object, *names: str) -> bool:
    """We ask its class, because some objects claim to have every attribute."""
    return all(hasattr(type(value), name) for name in names)


def fields_of(value: Any) -> Any:
    """A record's or a row's values by name.

    We go by what each field holds, because its annotation may be wrong or unresolvable.
    """
    kind = type(value)
    if attrs.has(kind):
        names = [field.name for field in attrs.fields(kind) if not _is_excluded(field)]
    elif dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind) if not _is_excluded(field)]
    elif has(value, "__struct_fields__"):
        names = value.__struct_fields__
    elif isinstance(value, types.SimpleNamespace) or kind.__name__ == "CompletedProcess":
        return vars(value)
    elif has(value, "__mapper__") and kind.__repr__ is object.__repr__:  # type: ignore[comparison-overlap]
        # SQLAlchemy's. Reading a column that is not loaded would run a query.
        names = [name for name in value.__mapper__.column_attrs.keys() if name in vars(value)]  # noqa: SIM118
    elif has(value, "_fields", "_asdict"):
        return by_column(value._fields, value)
    elif _is_row(value):
        keys = list(value.keys())
        return by_column(
            keys, value if isinstance(value, abc.Sequence) else map(value.__getitem__, keys)
        )
    else:
        return NotImplemented
    return {name: getattr(value, name) for name in names}


def _is_excluded(field: Any) -> bool:
    """Whether it has pydantic's `Field(exclude=True)`. Its annotation may be a string."""
    parts = (field.default, *getattr(field.type, "__metadata__", ()))
    if any(type(p).__name__ == "FieldInfo" and p.exclude is True for p in parts):
        return True
    return isinstance(field.type, str) and "exclude=True" in field.type


def _is_row(value: Any) -> bool:
    """Whether its keys are all that it has. An email has keys for its headers, and also a body."""
    if not has(value, "keys", "__getitem__", "__len__") or has(value, "shape"):
        return False
    return 0 < len(value) == len(value.keys()) and not prints_itself(value)


def prints_itself(value: object) -> bool:
    return any("__str__" in vars(base) for base in type(value).__mro__[:-1])


def by_column(names: abc.Iterable[Any], values: abc.Iterable[Any]) -> dict[Any, Any]:
    """If two values have one name, as after a join, the second gets a number. Neither is lost."""
    row: dict[Any, Any] = {}
    for name, value in zip(names, values, strict=True):
        key, number = name, 1
        while key in row:
            key = f"{name}_{(number := number + 1)}"
        row[key] = value
    return row


def table_of(value: Any) -> Any:
    """An array as lists, and a data frame as a list of rows."""
    if has(value, "itertuples", "columns"):  # pandas
        labels = _labels(value.index)
        rows = value.itertuples(index=bool(labels), name=None)
        if len(labels) > 1:
            rows = ((*row[0], *row[1:]) for row in rows)
        return [by_column([*labels, *value.columns], row) for row in rows]
    if has(value, "index", "to_dict", "tolist"):  # A column of pandas.
        return by_column(value.index, value) if _labels(value.index) else value.tolist()
    if has(value, "dtype", "astype", "tolist"):  # numpy
        if names := getattr(value.dtype, "names", None):
            return list(value) if value.shape else {name: value[name] for name in names}
        if getattr(value.dtype, "kind", "") in ("M", "m"):  # tolist() would give bare nanoseconds.
            if value.shape:
                return list(value)
            return None if str(value) == "NaT" else str(value)
    for method in ("to_dicts", "to_pylist", "tolist", "to_list"):
        if has(value, method):
            listed = getattr(value, method)()
            # numpy's longdouble has no Python type, and gives another of itself.
            return NotImplemented if type(listed) is type(value) else listed
    return NotImplemented


def _labels(index: Any) -> list[Any]:
    """The names for an index of pandas. None at all if it only numbers the rows."""
    if (
        index.name is None
        and type(index).__name__ == "RangeIndex"
        and list(index[:2]) in ([], [0], [0, 1])
    ):
        return []
    return ["index" if name is None else name for name in index.names]
