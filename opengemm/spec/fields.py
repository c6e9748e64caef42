"""Plain values to frozen dataclasses and back. Whatever a store, a file or a user supplies passes through here."""

import dataclasses
import functools
import numbers
import re
from collections.abc import Mapping
from typing import Any, TypeVar

Record = TypeVar("Record")

_WORD = re.compile(r"\w+", re.ASCII)  # so that no value can be code in a template or on a command line


def whole_number(name: str, value: Any, largest: int = 2**63 - 1, smallest: int = 0) -> int:
    """Takes 1024, 1024.0 and numpy.int64(1024); refuses 1.5, True and -4."""
    if isinstance(value, bool) or not isinstance(value, int | numbers.Real):  # int first, for speed
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if not smallest <= value <= largest or value % 1:  # type: ignore[operator]
        raise ValueError(f"{name} must be an integer from {smallest} to {largest}, got {value!r}")
    return int(value)  # type: ignore[arg-type]


def to_fields(record: Any) -> dict[str, Any]:
    """Leaves defaults out, so that adding a field with a default changes no stored key."""
    kind: type = type(record)
    fields = _fields_of(kind)
    return {name: value for name, field in fields.items() if (value := getattr(record, name)) != field.default}


def from_fields(kind: type[Record], values: Mapping[str, Any], what: str) -> Record:
    fields = _fields_of(kind)  # type: ignore[arg-type]
    if unknown := [name for name in values if name not in fields]:
        raise ValueError(f"{what} has no field {unknown[0]!r}; its fields are {', '.join(fields)}")
    required = [name for name, field in fields.items() if field.default is dataclasses.MISSING]
    if missing := [name for name in required if name not in values]:
        raise ValueError(f"{what} lacks {', '.join(missing)}")
    return kind(**{name: _checked(f"{what}: {name}", fields[name].type, value) for name, value in values.items()})


@functools.cache
def _fields_of(kind: Any) -> Mapping[str, dataclasses.Field[Any]]:
    return {field.name: field for field in dataclasses.fields(kind) if field.compare}


def _checked(name: str, kind: Any, value: Any) -> Any:
    if kind is int:
        return whole_number(name, value)
    if kind is bool:
        if value not in (False, True):
            raise ValueError(f"{name} must be true or false, got {value!r}")
        return bool(value)
    if not isinstance(value, str) or not _WORD.fullmatch(value):
        raise ValueError(f"{name} must be a plain name, got {value!r}")
    return value


def format_fields(values: Mapping[str, Any]) -> str:
    """As `name=value` pairs, which people read and `parse_fields` takes back."""
    return " ".join(
        f"{name}={str(value).lower() if isinstance(value, bool) else value}" for name, value in values.items()
    )


def parse_fields(text: str) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for pair in re.sub(r"\s*=\s*", "=", text).replace(",", " ").split():
        name, equals, value = pair.partition("=")
        if not equals:
            raise ValueError(f"expected name=value, got {pair!r}")
        values[name] = _parse_value(value)
    return values


def _parse_value(text: str) -> Any:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if re.fullmatch(r"-?\d+", text):
        return int(text)
    if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", text, re.IGNORECASE):
        return float(text)
    return text
