"""A Hugging Face `config.json`, read as plain JSON."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from opengemm.files.json_files import NotJson, read_json
from opengemm.ops.gemm.problem import LARGEST_SIZE
from opengemm.spec.fields import whole_number


class ModelConfig:
    """The language model's fields. A null counts as absent."""

    def __init__(self, fields: Mapping[str, Any], origin: str) -> None:
        nested = fields.get("text_config")
        merged = [*fields.items(), *(nested.items() if isinstance(nested, Mapping) else ())]
        self._fields, self.origin = {name: value for name, value in merged if value is not None}, origin
        self.document = fields  # as it was given

    @classmethod
    def read(cls, path: Path) -> "ModelConfig":
        try:
            fields = read_json(path)
        except NotJson as error:
            raise ValueError(f"{path} cannot be read as a model's config: {error}") from None
        if not isinstance(fields, dict):
            raise ValueError(f"{path} should hold one JSON object, as a model's config.json does")
        return cls(fields, str(path))

    def has(self, *names: str) -> bool:
        return any(name in self._fields for name in names)

    def value(self, *names: str, default: Any = None) -> Any:
        """The first of these fields that is there."""
        return next((self._fields[name] for name in names if name in self._fields), default)

    def section(self, *names: str) -> "ModelConfig":
        """The first of these objects that is there, else an empty one."""
        name = next((name for name in names if name in self._fields), names[0])
        if not isinstance(nested := self._fields.get(name, {}), Mapping):
            raise ValueError(f"{self.origin}: {name} must be an object, got {nested!r:.200}")
        return ModelConfig(nested, f"{self.origin}: {name}")

    def text(self, *names: str, default: str) -> str:
        return str(self.value(*names, default=default)).strip().lower()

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
