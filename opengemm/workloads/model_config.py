"""A Hugging Face `config.json`, read as plain JSON: no code of the model's is run."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from opengemm.core.fields import whole_number
from opengemm.files import read_limited
from opengemm.ops.gemm.problem import LARGEST_SIZE


class ModelConfig:
    """The language model's fields. A null counts as absent."""

    def __init__(self, fields: Mapping[str, Any], origin: str) -> None:
        nested = fields.get("text_config")
        merged = [*fields.items(), *(nested.items() if isinstance(nested, Mapping) else ())]
        self._fields, self.origin = {name: value for name, value in merged if value is not None}, origin

    @classmethod
    def read(cls, path: Path) -> "ModelConfig":
        data = read_limited(path)
        try:
            fields = json.loads(data)  # given bytes, json copes with a byte-order mark and UTF-16
        except json.JSONDecodeError as error:
            raise ValueError(f"{path}, line {error.lineno}, is not JSON: {error.msg}") from None
        except (ValueError, RecursionError):
            raise ValueError(f"{path} is not JSON text") from None
        if not isinstance(fields, dict):
            raise ValueError(f"{path} should hold one JSON object, as a model's config.json does")
        return cls(fields, str(path))

    def has(self, *names: str) -> bool:
        return any(name in self._fields for name in names)

    def quantization(self) -> "ModelConfig":
        nested = self._fields.get("quantization_config")
        return ModelConfig(nested if isinstance(nested, Mapping) else {}, f"{self.origin}: quantization_config")

    def text(self, *names: str, default: str) -> str:
        """The first of these fields that is there."""
        return str(next((self._fields[name] for name in names if name in self._fields), default)).strip().lower()

    def flag(self, name: str, default: bool = False) -> bool:
        value = self._fields.get(name, default)
        if value not in (False, True):
            raise ValueError(f"{self.origin}: {name} must be true or false, got {value!r}")
        return bool(value)

    def size(self, *names: str, default: int | None = None) -> int:
        """A field with no default here has one that depends on the model's class, which would be a guess."""
        name = next((name for name in names if name in self._fields), None)
        if name is not None:
            return whole_number(f"{self.origin}: {name}", self._fields[name], LARGEST_SIZE, 0 if default == 0 else 1)
        if default is None:
            raise ValueError(
                f"{self.origin} has no {' or '.join(names)}. Add it, or give a file of the weights' shapes (N K)."
            )
        return default
