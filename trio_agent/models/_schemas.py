"""What providers accept of JSON Schema. No I/O."""

import json
from collections.abc import Mapping
from typing import Any

Schema = Mapping[str, Any]

_ENFORCEABLE = {"type", "description", "enum", "anyOf", "items", "properties", "required"}
_NOT_AT_THE_ROOT = ("$ref", "allOf", "anyOf", "oneOf", "not", "enum", "const")


def is_enforceable(schema: Schema, *, all_required: bool) -> bool:
    """Whether providers can constrain a model to this schema. They refuse one that they cannot."""
    keywords, fields = set(schema), schema.get("properties", {})
    if not all_required:
        keywords.discard("default")
    if schema.get("type") == "object":
        keywords.discard("additionalProperties")
        optional = set(fields) - set(schema.get("required", ()))
        if schema.get("additionalProperties") is not False or (all_required and optional):
            return False
    inner = [*fields.values(), *schema.get("anyOf", ())]
    if schema.get("type") == "array":
        inner.append(schema.get("items") or {})
    return (
        keywords <= _ENFORCEABLE
        and bool(keywords & {"type", "anyOf"})
        and all(is_enforceable(each, all_required=all_required) for each in inner)
    )


def combines_at_its_root(schema: Schema) -> bool:
    return any(keyword in schema for keyword in ("allOf", "anyOf", "oneOf"))


def as_one_object(schema: Schema) -> Schema:
    """A tool's parameters as a plain object, which is the only root that providers take.

    The object has the properties of every branch, and requires those that are always required.
    That cannot say which properties go together, so its description quotes the rules themselves.
    """
    rules = {keyword: schema[keyword] for keyword in _NOT_AT_THE_ROOT if keyword in schema}
    if not rules:
        return {**schema, "type": "object", "properties": schema.get("properties", {})}
    merged = _Merger(schema).merge(schema)
    quoted = json.dumps(rules, ensure_ascii=False, separators=(",", ":"), default=dict)
    description = f"{schema.get('description') or ''}\n\nThe arguments must also fit: {quoted}"
    kept = {key: value for key, value in schema.items() if key not in rules}
    return kept | {"type": "object", **merged, "description": description.lstrip()}


class _Merger:
    """Owns the references of one schema that it has followed. They may lead in a circle."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._followed: dict[str, Schema] = {}

    def merge(self, schema: object) -> Schema:
        """What `schema` and its branches say of an object's properties."""
        if not isinstance(schema, Mapping):
            return {}
        every = [schema, self._follow(schema.get("$ref"))]
        every += map(self.merge, _list(schema, "allOf"))
        for keyword in ("anyOf", "oneOf"):
            if branches := [each for each in _list(schema, keyword) if _may_be_an_object(each)]:
                every.append(_combined([*map(self.merge, branches)], "anyOf"))
        return _combined(every, "allOf")

    def _follow(self, reference: object) -> Schema:
        if not isinstance(reference, str) or not reference.startswith("#/"):
            return {}
        if reference not in self._followed:
            self._followed[reference] = {}
            target: object = self._root
            for step in reference.split("/")[1:]:
                key = step.replace("~1", "/").replace("~0", "~")
                target = target.get(key) if isinstance(target, Mapping) else None
            self._followed[reference] = self.merge(target)
        return self._followed[reference]


def _combined(branches: list[Schema], keyword: str) -> Schema:
    """One object for "allOf" or "anyOf" these branches."""
    holds = any if keyword == "allOf" else all
    variants: dict[str, list[Any]] = {}
    for branch in branches:
        properties = branch.get("properties")
        for name, variant in properties.items() if isinstance(properties, Mapping) else ():
            if variant not in variants.setdefault(name, []):
                variants[name].append(variant)
    combined: dict[str, Any] = {
        "properties": {
            name: each[0] if len(each) == 1 else {keyword: each} for name, each in variants.items()
        }
    }
    lists = [_list(branch, "required") for branch in branches]
    names = dict.fromkeys(name for each in lists for name in each if isinstance(name, str))
    if required := [name for name in names if holds(name in each for each in lists)]:
        combined["required"] = required
    if holds(branch.get("additionalProperties") is False for branch in branches):
        combined["additionalProperties"] = False
    return combined


def _list(schema: Schema, keyword: str) -> list[Any]:
    value = schema.get(keyword)
    return list(value) if isinstance(value, list | tuple) else []


def _may_be_an_object(schema: object) -> bool:
    kind = schema.get("type") if isinstance(schema, Mapping) else None
    return not isinstance(kind, str) or kind == "object"
