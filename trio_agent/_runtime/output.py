"""Typed output: the schema that a final answer has to fit, and reading the answer by it."""

import re
from collections.abc import Iterator
from typing import Any

from .. import _json
from .._data.model import CUT_SHORT
from .._state.recorder import Recorder
from ..errors import InvalidOutput, ToolError
from ..tools._schema.annotations import shape_of
from ..tools._schema.json_schema import schema_of
from ..tools._schema.shapes import Field, Record
from ..tools._schema.structure import structurer
from .partial_output import PartialOutput

_ALL_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)
_FENCES = ("```", "~~~")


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
        self.partial = PartialOutput("value" if self._wrapped else None)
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
        for block in _fenced_blocks(text):
            try:
                fitting.append(self._parse(block))
            except ToolError as error:
                if any(f'"{name}"' in block for name in self.schema.get("properties", ())):
                    # It is a try at the answer. So a block before it that fits was only an example.
                    fitting, problem = [], error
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


def _fenced_blocks(text: str) -> Iterator[str]:
    """What stands in each pair of fences, and any later line that may be a bare answer."""
    block: list[str] | None = None
    has_fences = False
    for line in map(str.strip, text.split("\n")):
        fence = next((each for each in _FENCES if each in line), None)
        if block is not None:
            # A JSON string cannot span lines, so no fence at either end of a line is inside one.
            if line.startswith(_FENCES) or line.endswith(_FENCES):
                last = "" if line.startswith(_FENCES) else line.rstrip("`~")
                yield "\n".join([*block, last])
                block, has_fences = None, True
            else:
                block.append(line)
        elif fence:
            rest = line.partition(fence)[2].lstrip("`~ ")
            content = rest[re.match(r"[\w-]*", rest).end() :].strip()  # type: ignore[union-attr]
            if fence in content:
                yield content.rpartition(fence)[0].rstrip("`~")
            elif content[:1] in ("", "{"):
                block = [content]
        elif has_fences and line.startswith("{"):
            yield line
