"""The direct launch, of which torch sees nothing. A warm one is a dictionary lookup, an allocation and one C call."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import lt
from typing import Any

import torch
from torch._C import _get_deterministic_algorithms as _is_deterministic
from torch._C import _increment_version

from opengemm.dispatch.arguments import (
    OverlapCheck,
    common_device,
    in_memory,
    layouts_of,
    named_tensors,
    require_gpu,
    room_after,
)
from opengemm.dispatch.rehearsal import current_rehearsal
from opengemm.runtime.plan import Plan, build_plan, c_scalars
from opengemm.runtime.simulation import gpu_behind
from opengemm.runtime.torch_cuda import allocator, current_device
from opengemm.spec.gpu import Gpu
from opengemm.spec.kernel import Config
from opengemm.spec.layout import ALIGNMENT
from opengemm.spec.op import Op, Tensors
from opengemm.spec.problem import Call, Problem
from opengemm.tuning.ahead import config_built_ahead
from opengemm.tuning.selection import tuned_config, untuned_config

_MOST_RECIPES = 8192  # programs whose sizes keep changing must not grow without bound


@dataclass(frozen=True, slots=True)
class _Output:
    place: int  # among the operator's tensors
    position: int  # among the entry's pointers
    allocate: Callable[[], torch.Tensor]
    is_cleared: bool  # since no kernel runs, and an empty sum is 0


@dataclass(frozen=True, slots=True)
class _Recipe:
    """What is left to do for arguments that were validated before."""

    plan: Plan | None  # None if there is nothing to compute
    device: torch.device
    gpu_index: int | None  # None in the simulator
    scalars: tuple[Any, ...]
    spans: list[int]  # the bytes that each given tensor reaches over
    outputs: tuple[_Output, ...]
    check_overlap: OverlapCheck | None
    allocate_result: Callable[[], torch.Tensor] | None  # if the one output is new, and the entry's last pointer


_recipes: dict[tuple[Any, ...], _Recipe] = {}
_plans: dict[tuple[Problem, torch.device, Config | None, bool], Plan] = {}


def launch(op: Op[Any], tensors: Sequence[Any], options: tuple[Any, ...], config: Any) -> Any:
    """`tensors` and `options` follow the operator's `tensor_names` and `option_names`. Returns its outputs."""
    knobs = tuple(config.items()) if config is not None and isinstance(config, dict) else config
    key: tuple[Any, ...] | None
    try:
        # The key holds every fact that validation reads, so a hit needs none. Options count by value: True is 1.
        key = op, options, knobs, _is_deterministic()
        addresses, rooms = [], []
        place = 0
        for tensor in tensors:
            place += 1  # noqa: SIM113, as enumerate is slower
            if tensor is not None:
                address = tensor.data_ptr()
                addresses.append(address)
                rooms.append(
                    room_after(tensor) if tensor.storage_offset() else address and tensor.untyped_storage().nbytes()
                )
                key += (
                    place,
                    tensor.shape,
                    tensor.is_contiguous() or tensor.stride(),  # the stride of an axis of length 1 is never followed
                    tensor.dtype,
                    tensor.is_cuda,  # with the index, quicker to compare than a device
                    tensor.get_device(),
                    tensor.is_neg(),
                    address % ALIGNMENT,
                )
        recipe = _recipes.get(key)
    except (AttributeError, TypeError, RuntimeError):  # not tensors, or not hashable: validation says which
        key = recipe = None
    # A storage may shrink under its tensors. Most tensors fill theirs, which the first comparison tells quickly.
    if recipe is None or (rooms != recipe.spans and any(map(lt, rooms, recipe.spans))):
        given = named_tensors(op, tensors)
        stored = in_memory(op, given)
        if any(stored[name] is not tensor for name, tensor in given.items()):
            return launch(op, [stored.get(name) for name in op.tensor_names], options, config)
        recipe = _prepare(op, given, options, config, key)
        addresses = [tensor.data_ptr() for tensor in given.values()]

    if recipe.gpu_index is not None and recipe.gpu_index != current_device():
        with torch.cuda.device(recipe.gpu_index):
            return launch(op, tensors, options, config)
    if recipe.allocate_result is None or recipe.plan is None:
        return _write_outputs(recipe, tensors, addresses)
    out = recipe.allocate_result()
    addresses.append(out.data_ptr())
    recipe.plan.launch(recipe.device, addresses, recipe.scalars)
    return out


def _write_outputs(recipe: _Recipe, tensors: Sequence[Any], addresses: list[int]) -> Any:
    if recipe.check_overlap is not None:
        recipe.check_overlap(addresses)
    results = []
    for output in recipe.outputs:
        out = tensors[output.place]
        if out is None:
            out = output.allocate()
            addresses.insert(output.position, out.data_ptr())
        else:
            _increment_version((out,))  # so that autograd notices if it had saved `out`
        if output.is_cleared:
            out.detach().zero_()
        results.append(out)
    if recipe.plan is not None:
        recipe.plan.launch(recipe.device, addresses, recipe.scalars)
    return results[0] if len(results) == 1 else tuple(results)  # as_result, without the cost of a call


def forget() -> None:
    """Makes the next calls look their configs up again."""
    _recipes.clear()
    _plans.clear()


def _prepare(
    op: Op[Any], tensors: Tensors, options: tuple[Any, ...], config: Any, key: tuple[Any, ...] | None
) -> _Recipe:
    if (rehearsal := current_rehearsal()) and key in rehearsal.recipes:
        return rehearsal.recipes[key]
    device, layouts = common_device(tensors), layouts_of(op, tensors)
    gpu = gpu_behind(device)
    call = op.bind(gpu.arch if gpu else "none", layouts, **dict(zip(op.option_names, options, strict=True)))
    gpu = require_gpu(tensors)  # after bind, whose complaints hold on any device

    plan, settled = None, device.type == "cuda"
    entry_layouts = op.layouts(call)
    if op.has_work(call):
        plan, settled = plan_for(op, call, gpu, device, config)
    gapped = set(op.gapped_outputs if op.leaves_gaps(call) else ())
    if plan is not None and gapped & entry_layouts.keys() - tensors.keys():
        plan = plan.zeroing()
    kept = {name for name in op.outputs if op.updates(call, name) or (name in gapped and name in tensors)}
    outputs = tuple(
        _Output(
            op.tensor_names.index(name),
            list(entry_layouts).index(name),
            allocator(op.output_shape(name, call, layouts), entry_layouts[name].dtype, device),
            plan is None and entry_layouts[name].numel > 0 and name not in kept,
        )
        for name in op.outputs
        if name in entry_layouts
    )
    check_overlap = OverlapCheck(layouts, op.outputs, op.in_place) if layouts.keys() & op.outputs else None
    gpu_index = device.index if device.type == "cuda" else None
    scalars = c_scalars(op, call) if settled else tuple(call.scalars.values())
    spans = [layout.span for layout in layouts.values()]
    is_usual = check_overlap is None and [output.position for output in outputs] == [len(tensors)]
    allocate_result = outputs[0].allocate if is_usual else None
    recipe = _Recipe(plan, device, gpu_index, scalars, spans, outputs, check_overlap, allocate_result)
    if rehearsal and key is not None:
        rehearsal.recipes[key] = recipe
    elif settled and key is not None:
        if len(_recipes) >= _MOST_RECIPES:
            _recipes.clear()
        _recipes[key] = recipe
    return recipe


def is_planned(problem: Problem, device: torch.device) -> bool:
    return (problem, device, None, _is_deterministic()) in _plans


def plan_for(op: Op[Any], call: Call[Any], gpu: Gpu, device: torch.device, given: Any) -> tuple[Plan | None, bool]:
    """The plan, and whether it is the one to keep using. A rehearsal gets none."""
    problem = call.problem
    if rehearsal := current_rehearsal():
        rehearsal.calls.setdefault((problem, op.spelling), (op, call))
        return None, False
    config = None if given is None else op.kernel_for(problem).parse_config(problem, given)
    if device.type == "cpu":
        return build_plan(op, call, config or untuned_config(op, problem, gpu), device), False
    key = (problem, device, config, _is_deterministic())
    if key not in _plans:
        config = config or config_built_ahead(op, call, gpu) or tuned_config(op, problem, device)
        if config is None:
            return plan_for(op, call, gpu, device, untuned_config(op, problem, gpu))[0], False
        _plans[key] = build_plan(op, call, config)
    return _plans[key], True
