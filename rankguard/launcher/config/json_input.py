"""Parses a user's JSON strictly. A ValueError says what is wrong with it."""

import json
from typing import Any

MAX_JSON_BYTES = 32 << 20


def json_object(source: str | bytes) -> dict[str, Any]:
    try:
        document = json.loads(source, object_pairs_hook=_without_repeats)
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"is not valid JSON: {error}") from None
    except RecursionError:
        raise ValueError("is nested too deeply") from None
    if not isinstance(document, dict):
        raise ValueError("is not a JSON object")
    return document


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    items: dict[str, Any] = {}
    for key, value in pairs:
        if key in items:
            raise ValueError(f"has the key {key[:40]!r} twice")
        items[key] = value
    return items
