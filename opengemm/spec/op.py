"""The declaration of an operator, from which calling, emitting, tuning, checking and timing follow."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, Protocol

import torch

from opengemm.spec.kernel import Kernel
from opengemm.spec.layout import Layout
from opengemm.spec.problem import Call, P

Tensors = Mapping[str, torch.Tensor]

FOR_OWN_OPERATORS = "If it is your own, import its module first: on the command line, with --import FILE"
_SIMULATED_FLOPS = 2**29
_FEW_ROWS = 77


def as_result(outputs: Sequence[torch.Tensor]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


class InTorch(Protocol):
    """What a call needs when torch has to see it."""

    def cast(self, tensors: Sequence[Any], options: tuple[Any, ...]) -> Sequence[Any]: ...

    def recorded(self, tensors: Sequence[Any], options: tuple[Any, ...], config: Any) -> Any: ...

    def through_dispatcher(self, tensors: Sequence[Any], options: tuple[Any, ...], config: Any) -> Any: ...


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
    spelling: object = None  # tells apart operators whose sources for one problem differ, if only in their names
    compiles_slowly = False  # so fewer of its kernels are built in one run of nvcc
    templates: Path | None = None  # a folder of its own, which is searched before the package's
    in_torch: InTorch | None = None  # once it is registered
    function: Callable[..., Any]  # the one that users call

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

    def reference_with_slack(self, call: Call[P], inputs: Tensors) -> tuple[dict[str, torch.Tensor], Tensors]:
        """With what each element may differ by beyond `tolerance`, for outputs that no one tolerance suits."""
        return self.reference(call, inputs), {}

    def steering_inputs(self, call: Call[P], generator: torch.Generator) -> dict[str, torch.Tensor]:
        """Of `random_inputs`, at least those that decide what a kernel does: offsets, lengths, ids and masks."""
        types = {layout.dtype for name, layout in self.layouts(call).items() if name not in self.outputs}
        return self.random_inputs(call, generator) if types & {torch.int32, torch.int64, torch.bool} else {}

    def definition(self) -> list[str]:
        """The lines of an emitted file's head that say what it computes, if its name does not."""
        return []

    def defined_by(self, definition: Sequence[str]) -> "Op[P]":
        """The operator of a file whose head has these lines."""
        return self

    def for_arguments(self, arguments: Mapping[str, Any]) -> "tuple[Op[P], dict[str, Any]]":
        """The operator that holds the functions among a call's arguments, and the arguments as that takes them."""
        return self, dict(arguments)

    def in_buckets(self, problem: P) -> P:
        """A hand-written problem, with its run-time sizes as a call would round them."""
        return problem

    def in_other_buckets(self, problem: P) -> Sequence[P]:
        """The problems of the same call with more or fewer rows."""
        return ()

    def output_shape(self, name: str, call: Call[P], given: Mapping[str, Layout]) -> tuple[int, ...]:
        """As the caller sees it, which may have more dimensions than the kernel does."""
        return self.layouts(call)[name].shape

    def has_work(self, call: Call[P]) -> bool:
        """If not, no kernel runs, and the outputs are zeros, but for those that it `updates`."""
        return all(layout.numel for layout in self.layouts(call).values())

    def has_empty_outputs(self, call: Call[P]) -> bool:
        return not any(layout.numel for name, layout in self.layouts(call).items() if name in self.outputs)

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

    def has_outgrown(self, problem: P, kernel: str) -> bool:
        """Whether an earlier release served it with the kernel of this name, and stores may still say so."""
        return False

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
