"""The schema as the manual's table of keys: `python -m rankguard.trainer.config.reference_page`."""

import json
from collections.abc import Iterator
from typing import Any

from pydantic.fields import FieldInfo

from rankguard.trainer.config import schema
from rankguard.trainer.config.schema import Section

_PAGE = """\
# The trainer's keys

<!-- Written by `make docs` from rankguard/trainer/config/schema.py. -->

These are the keys of a config for [`rankguard train`](trainer.md).
"""
_TITLES: dict[type[Section], str] = {
    schema.Config: "The top level",
    schema.Model: "`model`",
    schema.Part: "A part",
    schema.Factory: "A loss",
    schema.Training: "`training`",
    schema.TrainingData: "`training_data`",
    schema.ValidationData: "`validation_data`",
    schema.Optimizer: "`optimizer`",
    schema.LearningRate: "`learning_rate`",
    schema.Validating: "`validating`",
    schema.HookSettings: "`hooks`",
}
_TYPES = {"string": "text", "integer": "whole number", "boolean": "true or false", "array": "list", "object": "mapping"}
_BOUNDS = {"exclusiveMinimum": "above", "minimum": "from", "exclusiveMaximum": "below"}


def page() -> str:
    lines = [_PAGE]
    for section, title in _TITLES.items():
        lines += [f"## {title}\n", "| Key | Type | Default | Meaning |", "|---|---|---|---|"]
        properties = section.model_json_schema()["properties"]
        for name, field in section.model_fields.items():
            about = f"{field.description}"
            if others := [f"`{spelling}`" for spelling, meant in section.spellings.items() if meant == name]:
                about += f" Also spelt {', '.join(others)}."
            types = ", ".join(dict.fromkeys(_types(properties[name])))
            lines.append(f"| `{name}` | {types} | {_default(field)} | {about} |")
        lines.append("")
    return "\n".join(lines)


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "needed"
    if isinstance(field.default, Section) or field.default in (None, "", [], {}):
        return ""
    return f"`{field.default if isinstance(field.default, str) else json.dumps(field.default)}`"


def _types(described: dict[str, Any]) -> Iterator[str]:
    for choice in described.get("anyOf", described.get("oneOf", ())):
        yield from _types(choice)
    if "$ref" in described:
        yield "section"
    elif "enum" in described:
        yield from (f"`{value}`" for value in described["enum"])
    elif (kind := described.get("type", "null")) != "null":
        bounds = (f" {word} {described[key]:g}" for key, word in _BOUNDS.items() if abs(described.get(key, 2)) <= 1)
        yield _TYPES.get(kind, kind) + "".join(bounds)


if __name__ == "__main__":
    print(page(), end="")
