"""Runs a Blackwell case in the simulator."""

import functools

import torch

import opengemm as og
from opengemm.codegen.render import JIT_ENTRY, jit_source
from opengemm.formats.quantization import encode
from opengemm.runtime.plan import load_plan
from opengemm.verify.trial import Trial
from tests.exact import integers

CPU = torch.device("cpu")
_NAN_SCALE = {"ue8m0": 0xFF, "ue4m3": 0x7F}
_SCALES = {"ue8m0": (0.5, 1, 2, 4), "ue4m3": (0.5, 0.75, 1, 1.5, 2, 3)}


def on_one_cluster(case, **settings):
    """A GPU with only as many SMs as one cluster needs, so that the cluster takes every patch."""
    config = case.config
    return og.simulator(case.problem.arch, sms=config.cluster_m * config.cluster_n * config.split_k, **settings)


def exact_operand(entry, element, rows, k, seed):
    """Small integers, and scales that differ by row and by block, with NaN in all of their padding.

    Returns the data, the blocked scales or None, and the values that they stand for.
    """
    values = integers(rows, k, dtype=torch.float32, seed=seed, low=0 if element.name == "u8" else -3)
    data = encode(values, element)
    if entry.scale is None:
        return data, None, values.double()
    choices = torch.tensor(_SCALES[entry.scale.name])
    picks = torch.randint(len(choices), (rows, k // entry.block), generator=torch.Generator().manual_seed(seed))
    blocked = og.to_blocked(choices[picks].to(entry.scale.dtype))
    is_padding = og.to_blocked(torch.ones_like(picks)) == 0
    blocked.view(torch.uint8)[is_padding] = _NAN_SCALE[entry.scale.name]
    return data, blocked, values.double() * choices[picks].repeat_interleave(entry.block, 1)


def exact_result(case, rows, source=None):
    """What the kernel, or an edited `source` of it, gives on inputs whose sums are exact, and what it should give."""
    call, entry, tensors, values = case.call(rows), case.problem.format, {}, []
    for name, layout in case.op.layouts(call).items():
        poison = torch.full((layout.span,), 0xFF, dtype=torch.uint8)
        tensors[name] = poison.view(layout.dtype).as_strided(layout.shape, layout.strides)
    for seed, (name, element) in enumerate((("a", entry.a), ("b", entry.b))):
        data, scales, meant = exact_operand(entry, element, len(tensors[name]), case.problem.k, seed)
        tensors[name].view(data.dtype).copy_(data)
        if scales is not None:
            tensors[f"sf{name}"].copy_(scales)
        values.append(meant)
    _plan(case, call, source).run(call, tensors)
    return tensors["out"], (values[0] @ values[1].T).to(tensors["out"].dtype)


def fault_on_random_inputs(case, rows):
    """Also looks for writes outside the result."""
    call = case.call(rows)
    return Trial(case.op, call, CPU).fault_of(functools.partial(_plan(case, call).run, call))


def _plan(case, call, source=None):
    return load_plan(source or jit_source(case.op, call, case.config), JIT_ENTRY, case.op, call, CPU)
