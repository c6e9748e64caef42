"""Users' JSON files: stores, results and models' configs."""

import json
from pathlib import Path
from typing import Any

from opengemm.files.reading import FileTooLarge, read_limited, require_readable_size

MOST_VALUES = 6_000_000  # two bytes of text can become ninety in memory, so the file's size is no bound


class NotJson(ValueError):
    """The message gives the cause, and not the path."""


def read_json(path: Path) -> Any:
    data = require_readable_json(path, read_limited(path))
    try:
        return json.loads(data)  # given bytes, json copes with a byte-order mark and UTF-16
    except json.JSONDecodeError as error:
        raise NotJson(f"line {error.lineno} is not JSON ({error.msg})") from None
    except (ValueError, RecursionError):
        raise NotJson("it is not JSON text") from None


def require_readable_json(path: Path, data: bytes) -> bytes:
    """Counts without parsing: each value but the outermost follows a bracket, a brace or a comma."""
    if sum(map(data.count, (b"[", b"{", b","))) > MOST_VALUES:
        raise FileTooLarge(f"{path} is beyond the {MOST_VALUES:,} values that opengemm reads of one JSON file")
    return require_readable_size(path, data)


def plain_number(value: Any) -> Any:
    """Some tools write 4096 as 4096.0."""
    return int(value) if type(value) is float and value.is_integer() else value
