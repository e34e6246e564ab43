"""Typed output: the schema that a final answer has to fit, and reading the answer by it."""

import re
from typing import Any

from . import _json
from .errors import ToolError
from .tools._annotations import shape_of
from .tools._schema import schema_of
from .tools._shapes import Field, Record
from .tools._structure import structurer

_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)


class OutputType:
    def __init__(self, kind: object) -> None:
        shape = shape_of(kind, "output")
        self.schema = schema_of(shape)
        # Providers want an object at the root, so a list or a number goes inside one.
        self._wrapped = self.schema.get("type") != "object"
        if self._wrapped:
            shape = Record((Field("value", shape, required=True),))
            self.schema = schema_of(shape)
        self._structure = structurer(shape, "The answer does not fit the schema:")

    def read(self, text: str) -> Any:
        """The answer's value, or a `ToolError` that tells the model what to mend."""
        if fenced := _FENCED.fullmatch(text.strip()):
            text = fenced[1]
        try:
            value = _json.loads(text)
        except ValueError as error:
            raise ToolError(f"The answer is not valid JSON: {error}") from None
        value = self._structure(value)
        return value["value"] if self._wrapped else value
