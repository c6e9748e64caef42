"""Builds all of a model's kernels before its first call."""

import contextlib
import sys

import torch
from torch.nn import Module

from opengemm.build.cache import can_compile
from opengemm.dispatch import eager
from opengemm.nn.rehearsing import rehearse
from opengemm.ops.fused.generated import Stage
from opengemm.spec.gpu import Gpu
from opengemm.tuning import ahead, receipts
from opengemm.tuning.selection import tuned_config


def build_kernels(model: Module, device: torch.device, gpu: Gpu, training: bool, tune: bool) -> None:
    if not can_compile(gpu.arch):
        return
    purpose = _described(model, gpu, training)
    if tune:
        eager.forget()  # or the rehearsal would not see calls that have run before
    elif receipts.is_built(purpose):
        return
    with contextlib.closing(rehearse(model, device, training, packs=training)) as scenes:
        calls = list(scenes) if tune else scenes  # compilers start while it goes on
        for op, call in ahead.at_every_size(calls) if tune else ():
            if not isinstance(op, Stage):  # which can be timed only at the size that it was made for
                tuned_config(op, call.problem, device)
        receipts.write(purpose, ahead.build_ahead(calls, gpu))


def _described(model: Module, gpu: Gpu, training: bool) -> str:
    """What decides which kernels it needs. If this misses something, the first call that needs one builds it."""
    tensors = [(x.shape, x.dtype, x.requires_grad) for x in (*model.parameters(), *model.buffers())]
    versions = [getattr(sys.modules.get(name), "__version__", None) for name in ("torch", "transformers")]
    return repr((model, getattr(model, "config", None), tensors, gpu, training, versions))
