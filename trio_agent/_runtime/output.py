"""Typed output: the schema that a final answer has to fit, and reading the answer by it."""

import re
from typing import Any

from .. import _json
from .._data.model import CUT_SHORT
from .._state.recorder import Recorder
from ..errors import InvalidOutput, ToolError
from ..tools._schema.annotations import shape_of
from ..tools._schema.json_schema import schema_of
from ..tools._schema.shapes import Field, Record
from ..tools._schema.structure import structurer

_ALL_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)
# Backticks inside a JSON string do not close a block, so strings are passed over whole.
_FENCED = re.compile(r'```++\w*+((?:"(?:[^"\\\n]|\\.)*+"|[^`]|`(?!``))*+)```+')


class TypedOutput:
    """Owns the typed answer of one reply, and the count of corrections that it has taken."""

    def __init__(self, kind: object) -> None:
        self.value: Any = None
        self._corrections = 0
        shape = shape_of(kind, "output")
        self.schema = schema_of(shape)
        # Providers want an object at the root, so a list or a number goes inside one.
        self._wrapped = self.schema.get("type") != "object"
        if self._wrapped:
            shape = Record((Field("value", shape, required=True),))
            self.schema = schema_of(shape)
        self._structure = structurer(shape, "The answer does not fit the schema:")

    def accept(self, recorder: Recorder, max_corrections: int | None) -> bool:
        """Read the model's answer into `value`. False if it has been asked to mend it."""
        if recorder.finish_reason in CUT_SHORT:  # Asking again would not help.
            raise InvalidOutput(
                f"the model's answer was refused or cut short ({recorder.finish_reason})"
            )
        try:
            self.value = self._read(recorder.text)
        except ToolError as error:
            if self._corrections == max_corrections:
                raise InvalidOutput(f"after {self._corrections} corrections: {error}") from None
            self._corrections += 1
            recorder.add_user_text(f"{error}\nAnswer again, with only the JSON.")
            return False
        return True

    def _read(self, text: str) -> Any:
        """The answer's value, or a `ToolError` that tells the model what to mend."""
        try:
            return self._parse(
                fenced[1] if (fenced := _ALL_FENCED.fullmatch(text.strip())) else text
            )
        except ToolError as error:
            problem = error
        # There may be prose around the answer, with other blocks in it, such as a sample of code.
        fitting = []
        for block in _FENCED.finditer(text):
            try:
                fitting.append(self._parse(block[1]))
            except ToolError as error:
                if block[1].lstrip().startswith("{"):
                    problem = error
        if len(fitting) > 1:
            raise ToolError(f"The answer has {len(fitting)} blocks that fit, in place of one.")
        if not fitting:
            raise problem
        return fitting[0]

    def _parse(self, text: str) -> Any:
        try:
            value = _json.loads(text, unique_keys=True)
        except ValueError as error:
            raise ToolError(f"The answer is not valid JSON: {error}") from None
        value = self._structure(value)
        return value["value"] if self._wrapped else value
