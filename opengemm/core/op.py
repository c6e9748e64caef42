"""The declaration of an operator, from which the core derives calling, emitting, tuning, checking and timing."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import torch

from opengemm.core.fields import format_fields, from_fields, to_fields
from opengemm.core.gpu import Gpu
from opengemm.core.layout import Layout

Tensors = Mapping[str, torch.Tensor]

# M=1..3000 falls into 13 buckets; the steps are finer where the number of tile waves decides.
BUCKETS = (8, 16, 32, 64, 128, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 6144, 8192, 16384)
_SIMULATED_FLOPS = 2**29
_FEW_ROWS = 77


def bucket(rows: int) -> int:
    """The size at which a config for `rows` is tuned. Every config is right for every size."""
    return next((top for top in BUCKETS if rows <= top), BUCKETS[-1])


def as_result(outputs: Sequence[torch.Tensor]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


@dataclass(frozen=True)
class Problem:
    """All that a kernel is specialised and tuned for. Each operator adds its own int, bool and str fields."""

    arch: str
    dtype: str


@dataclass(frozen=True)
class Config:
    """Independent knobs. Each kernel adds its own int, bool and str fields."""

    def __str__(self) -> str:
        return format_fields(to_fields(self))


P = TypeVar("P", bound=Problem)
C = TypeVar("C", bound=Config)


@dataclass(frozen=True)
class Call(Generic[P]):
    """A problem with its run-time values."""

    problem: P
    sizes: Mapping[str, int]  # they alone decide the size of a workspace
    others: Mapping[str, Any]  # strides and factors

    @property
    def scalars(self) -> dict[str, Any]:
        """In the order that the C entry takes them."""
        return {**self.sizes, **self.others}


class Kernel(ABC, Generic[P, C]):
    """A template, and the configs that it can be specialised with.

    The template defines `cudaError_t launch(...)` and, if it needs a workspace, `size_t workspace_bytes(...)`.
    """

    name: str
    template: str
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


class Op(ABC, Generic[P]):
    name: str
    problem_type: type[P]
    kernels: Sequence[Kernel[P, Any]]  # the first that takes a problem serves it
    tensor_names: tuple[str, ...]  # in the C entry's order
    option_names: tuple[str, ...]
    outputs: tuple[str, ...] = ("out",)  # a call has those of them that `layouts` gives
    gapped_outputs: tuple[str, ...] = ("out",)  # those of which `leaves_gaps` speaks
    in_place: tuple[tuple[str, str], ...] = ()  # an output, and an input that it may be the very view of
    doubles: tuple[str, ...] = ()  # the scalars for which a float would be too coarse
    dtypes: tuple[str, ...]  # what `--dtype all` stands for
    size_names: tuple[str, ...]  # what `--shape` lists

    @abstractmethod
    def bind(self, arch: str, tensors: Mapping[str, Layout], *options: Any, **named_options: Any) -> Call[P]:
        """Validates a call. `tensors` holds only those that were given."""

    @abstractmethod
    def options_of(self, call: Call[P]) -> dict[str, Any]:
        """The options with which `bind` gives this call again."""

    @abstractmethod
    def call_for(self, arch: str, dtype: object, shape: Sequence[Any], **options: Any) -> Call[P]:
        """The call on contiguous tensors of this format and shape."""

    @abstractmethod
    def shape_of(self, call: Call[P]) -> tuple[int, ...]:
        """The sizes that `size_names` names."""

    @abstractmethod
    def typical_call(self, problem: P, rows: int | None = None) -> Call[P]:
        """A call that belongs to `problem`, at its bucket's size unless `rows` is given."""

    @abstractmethod
    def layouts(self, call: Call[P]) -> dict[str, Layout]:
        """Each tensor that the C entry takes, in its order."""

    @abstractmethod
    def random_inputs(self, call: Call[P], generator: torch.Generator) -> dict[str, torch.Tensor]:
        """Values for each input, and for each output that the kernel also reads, on the generator's device."""

    @abstractmethod
    def reference(self, call: Call[P], inputs: Tensors) -> dict[str, torch.Tensor]:
        """Each output, computed by torch in float64."""

    @abstractmethod
    def tolerance(self, call: Call[P], output: str) -> tuple[float, float]:
        """(rtol, atol) against the reference, on `random_inputs`."""

    @abstractmethod
    def flops(self, call: Call[P]) -> int: ...

    @abstractmethod
    def peer(self, call: Call[P]) -> Callable[[Tensors], object] | None:
        """Torch's own way to do the same work, for benchmarks. It writes the outputs, or returns them."""

    @abstractmethod
    def label(self, call: Call[P]) -> str:
        """A short name for messages, such as `bf16 16x4096x4096`."""

    @abstractmethod
    def entry_name(self, call: Call[P]) -> str:
        """The C name of the fixed-shape entry."""

    @abstractmethod
    def contract(self, call: Call[P]) -> list[str]:
        """What the header says of the arguments, line by line."""

    def in_buckets(self, problem: P) -> P:
        """A hand-written problem, with its run-time sizes as a call would round them."""
        return problem

    def output_shape(self, name: str, call: Call[P], given: Mapping[str, Layout]) -> tuple[int, ...]:
        """As the caller sees it, which may have more dimensions than the kernel does."""
        return self.layouts(call)[name].shape

    def has_work(self, call: Call[P]) -> bool:
        """If not, no kernel runs, and the outputs are zeros, but for those that it `updates`."""
        return all(layout.numel for layout in self.layouts(call).values())

    def updates(self, call: Call[P], output: str) -> bool:
        """Whether the kernel builds on what this output holds."""
        return False

    def leaves_gaps(self, call: Call[P]) -> bool:
        """Whether the kernel may leave elements of its output as they were, which a new output must not show.

        Its `launch` then takes one more argument, false by default, that has it write zeros there.
        """
        return False

    def bytes_moved(self, call: Call[P]) -> int:
        """The least that any kernel must read and write."""
        return sum(
            layout.numel * layout.dtype.itemsize * (1 + (name in self.outputs and self.updates(call, name)))
            for name, layout in self.layouts(call).items()
        )

    def quick_rows(self, call: Call[P]) -> int:
        """The most rows, as `typical_call` takes them, that the simulator runs within seconds."""
        return self.shape_of(call)[0] if self.flops(call) <= _SIMULATED_FLOPS else _FEW_ROWS

    def scalar_types(self, call: Call[P]) -> dict[str, str]:
        """As C names them."""
        return {
            name: "double" if name in self.doubles else "float" if isinstance(value, float) else "int64_t"
            for name, value in call.scalars.items()
        }

    def file_stem(self, call: Call[P]) -> str:
        return self.entry_name(call)

    def kernel_for(self, problem: P) -> Kernel[P, Any]:
        reasons = []
        for kernel in self.kernels:
            if problem.arch in kernel.archs:
                reason = kernel.refusal(problem)
                if reason is None:
                    return kernel
                reasons.append(reason)
        archs = ", ".join(dict.fromkeys(arch for kernel in self.kernels for arch in kernel.archs))
        raise NotImplementedError(
            "; ".join(reasons) or f"{self.name} has no kernel for {problem.arch}, only for {archs}"
        )
