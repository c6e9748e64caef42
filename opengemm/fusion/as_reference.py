"""Checks and times a function's kernels against the function itself, which shows a fault of the tracer too."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from opengemm.fusion.arguments import flattened, rebuild
from opengemm.fusion.specialising import Traced
from opengemm.ops.fused.program import Program
from opengemm.ops.fused.reference import Bounded
from opengemm.spec.op import Tensors
from opengemm.spec.problem import Call


class _RunsOurKernels(Exception):
    """Which take no float64."""


class _InFloat64(TorchFunctionMode):
    def __init__(self, replacements: dict[int, Tensor], device: torch.device) -> None:
        super().__init__()
        self._replacements, self._device = replacements, device

    def _widened(self, tensor: Tensor) -> Tensor:
        tensor = self._replacements.get(id(tensor), tensor)
        return tensor.to(self._device, torch.float64 if tensor.is_floating_point() else None)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "namespace", None) == "opengemm" or function is torch._scaled_mm:
            raise _RunsOurKernels
        args, kwargs = tree_map_only(Tensor, self._widened, (args, kwargs or {}))
        return tree_map_only(Tensor, self._widened, function(*args, **kwargs))


class WithFunction(Program):
    """Its parameters keep their values, as do the arguments that have any."""

    def __init__(self, program: Program, traced: Traced, arguments: Any) -> None:
        vars(self).update(vars(program))
        self._trace, self.torch_way = traced.trace, traced.request.function
        self._structure, self._leaves = flattened(arguments)
        known = [*(leaf for leaf in self._leaves if isinstance(leaf, Tensor)), *traced.trace.captured]
        self._own = {
            node.name: known[place] for node, place in zip(self.graph.inputs, traced.trace.places, strict=False)
        }

    def drawn(self, call: Call[Any], generator: torch.Generator, is_positive: bool) -> dict[str, Tensor]:
        own = {name: tensor.detach().to(generator.device) for name, tensor in self._own.items() if not tensor.is_meta}
        return super().drawn(call, generator, is_positive) | own

    def results(self, call: Call[Any], inputs: Tensors) -> dict[str, Bounded]:
        """The traced graph says how far off each element may be. If the function runs our kernels, it says all."""
        traced, device = super().results(call, inputs), next(iter(inputs.values())).device
        try:
            wide = {name: each.double() if each.is_floating_point() else each for name, each in inputs.items()}
            captured = {id(tensor): name for name, tensor in self._own.items()}
            found = self._run(
                self.torch_way, wide, lambda own: _InFloat64({key: own[x] for key, x in captured.items()}, device)
            )
        except _RunsOurKernels:
            return traced
        return {
            name: Bounded(value.to(x.value.dtype), x.error)
            for (name, x), value in zip(traced.items(), found, strict=True)
        }

    def peer(self, call: Call[Any]) -> Callable[[Tensors], object]:
        return self.launcher(self.torch_way, call)

    def launcher(self, function: Callable[..., Any], call: Call[Any]) -> Callable[[Tensors], object]:
        """What the function captures is read where it lies."""
        given = sum(isinstance(leaf, Tensor) for leaf in self._leaves)
        captured = dict(list(self._own.items())[given:])
        return lambda tensors: tuple(self._run(function, {**tensors, **captured}, lambda own: torch.enable_grad()))

    def _run(self, function: Callable[..., Any], tensors: Tensors, mode: Callable[[Tensors], Any]) -> Sequence[Tensor]:
        trace, names = self._trace, list(self._own)
        wanted = [names[place] for place in trace.differentiated]
        own = {name: tensors[name] for name in names}
        own |= {name: own[name].detach().requires_grad_() for name in wanted if not own[name].requires_grad}
        given = iter(own.values())
        args, kwargs = rebuild(self._structure, (next(given) if isinstance(x, Tensor) else x for x in self._leaves))
        with mode(own), torch.set_grad_enabled(bool(wanted)):
            _, leaves = flattened(function(*args, **kwargs))
        results = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if wanted:
            grads = [tensors[node.name] for node in self.graph.inputs[len(names) :]]
            results += torch.autograd.grad([results[x] for x in trace.differentiable], [own[x] for x in wanted], grads)
        return [result.detach() for result in results]
