"""The JSON schema of a `Shape`."""

import copy
import enum
from typing import Any

from .annotations import is_json_scalar
from .shapes import (
    ANY,
    STRING,
    Array,
    Described,
    Field,
    Map,
    OneOf,
    Record,
    Recursive,
    Row,
    Scalar,
    Shape,
)


def schema_of(shape: Shape) -> dict[str, Any]:
    """Nested types are inlined, which more providers understand. Only recursion uses `$defs`."""
    writer = _Writer()
    # Providers refuse a root that is only a reference.
    schema = writer.write(shape.shape if isinstance(shape, Recursive) else shape)
    return schema | {"$defs": writer.definitions} if writer.definitions else schema


class _Writer:
    """Owns one schema's `$defs` and their names."""

    def __init__(self) -> None:
        self.definitions: dict[str, Any] = {}
        self._names: dict[Recursive, str] = {}

    def write(self, shape: Shape) -> dict[str, Any]:
        schema: dict[str, Any]
        match shape:
            case Scalar():
                return copy.deepcopy(shape.schema)
            case Described():
                return self.write(shape.shape) | {"description": shape.description}
            case Recursive():
                return {"$ref": f"#/$defs/{self._define(shape)}"}
            case OneOf():
                return {"anyOf": [self.write(option) for option in shape.options]}
            case Array():
                schema = {"type": "array", "items": self.write(shape.item)}
                if shape.container in (set, frozenset):
                    schema["uniqueItems"] = True
                return schema
            case Row():
                items = [self.write(item) for item in shape.items]
                schema = {"type": "array", "minItems": len(items), "maxItems": len(items)}
                # Some providers refuse an array without "items", so it is always there.
                if all(item == items[0] for item in items):
                    return schema | {"items": items[0] if items else {}}
                return schema | {"prefixItems": items, "items": {}}
            case Map():
                values = True if shape.value is ANY else self.write(shape.value)
                schema = {"type": "object", "additionalProperties": values}
                if shape.key is not STRING:
                    schema["propertyNames"] = self.write(shape.key)
                return schema
            case Record():
                return {
                    "type": "object",
                    "properties": {field.name: self._field(field) for field in shape.fields},
                    "required": [field.name for field in shape.fields if field.required],
                    "additionalProperties": False,
                }

    def _field(self, field: Field) -> dict[str, Any]:
        schema = self.write(field.shape)
        if field.description:
            schema["description"] = field.description
        default = field.default.value if isinstance(field.default, enum.Enum) else field.default
        if is_json_scalar(default):
            schema["default"] = default
        return schema

    def _define(self, shape: Recursive) -> str:
        if shape not in self._names:
            name = shape.name
            while name in self._names.values():
                name += "_"
            self._names[shape] = name
            self.definitions[name] = self.write(shape.shape)
        return self._names[shape]
