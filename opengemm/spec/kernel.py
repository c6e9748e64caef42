"""A kernel's template, and the knobs that tuning sets."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from opengemm.spec.fields import format_fields, from_fields, to_fields
from opengemm.spec.gpu import Gpu
from opengemm.spec.problem import P


@dataclass(frozen=True)
class Config:
    """Independent knobs. Each kernel adds its own int, bool and str fields."""

    def __str__(self) -> str:
        return format_fields(to_fields(self))

    @property
    def is_repeatable(self) -> bool:
        """Whether each run gives the same bits."""
        return True


C = TypeVar("C", bound=Config)


class Kernel(ABC, Generic[P, C]):
    """A template, and the configs that it can be specialised with.

    The template defines `cudaError_t launch(...)` and, if it needs a workspace, `size_t workspace_bytes(...)`.
    """

    name: str  # stores know it by this, so it never changes
    archs: ClassVar[tuple[str, ...]]
    revision: ClassVar[int]  # raise it when stored configs stop being the fast ones
    config_type: type[C]

    @abstractmethod
    def candidates(self, problem: P, gpu: Gpu) -> list[C]:
        """Valid configs, the cost model's favourite first."""

    @abstractmethod
    def config_refusal(self, problem: P, config: C) -> str | None:
        """Why this config cannot run this problem."""

    @abstractmethod
    def template(self, problem: P, config: C) -> str:
        """Its path, from the operator's own template folder or else from the package's."""

    @abstractmethod
    def context(self, problem: P, config: C) -> dict[str, Any]:
        """The values that the template reads, beside `problem` and `config`."""

    def refusal(self, problem: P) -> str | None:
        """Why no config of this kernel can run this problem, on one of its architectures."""
        return None

    def needs_workspace(self, problem: P, config: C) -> bool:
        return False

    def parse_config(self, problem: P, config: Config | Mapping[str, Any]) -> C:
        if isinstance(config, Config):
            config = to_fields(config)
        if not isinstance(config, Mapping):
            raise TypeError(f"config must be a dict of knobs, got {type(config).__name__}")
        parsed = from_fields(self.config_type, config, f"config for {self.name}")
        if reason := self.config_refusal(problem, parsed):
            raise ValueError(f"config ({parsed}) cannot run this problem: {reason}")
        return parsed
