"""Builds and runs an emitted file as it is now, edits included."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from opengemm.codegen.manifest import Manifest, read_manifest
from opengemm.codegen.source import Source
from opengemm.dispatch.arguments import OverlapCheck, advise_copy, common_device, in_memory, layouts_of, require_gpu
from opengemm.runtime.plan import Plan, load_plan
from opengemm.runtime.simulation import gpu_behind
from opengemm.spec.layout import Layout
from opengemm.spec.op import Op, Tensors
from opengemm.spec.problem import Call

Options = Mapping[str, Any]  # of the operator, in place of the emitted ones

_ALIGNED_COPY = "clone(memory_format=torch.contiguous_format)"


@dataclass(frozen=True)
class EmittedKernel:
    path: Path
    manifest: Manifest

    @classmethod
    def read(cls, file: str | os.PathLike[str], ops: Mapping[str, Op[Any]]) -> "EmittedKernel":
        """`file` is either half of the pair, or the name that they share."""
        if not isinstance(file, str | os.PathLike):
            raise TypeError(f"file must be the path of an emitted .cu, got {type(file).__name__}")
        spelling = os.path.expanduser(file)
        path = Path(spelling.removesuffix(".cuh").removesuffix(".cu") + ".cu")
        if not os.path.isfile(path):
            path = Path(spelling)
        if not os.path.isfile(path) or path.suffix == ".cuh":
            raise FileNotFoundError(f"file {spelling[:200]!r} names no .cu file; write one with emit_kernel(file=...)")
        return cls(path, read_manifest(path, ops))

    def plan(self, call: Call[Any], device: torch.device) -> Plan:
        """Through the fixed-shape entry if `call` is the emitted one, else through the general entry."""
        arch, gpu, manifest = call.problem.arch, gpu_behind(device), self.manifest
        if gpu and gpu.arch != arch:
            raise ValueError(
                f"{self.path} is for {arch}, and the GPU is {gpu.arch}: emit it with arch={gpu.arch!r}, "
                f"or run it on CPU tensors within `with og.simulator({arch!r}):`"
            )
        fixed = call == manifest.call
        name = manifest.entry if fixed else f"{manifest.entry}_general"
        return load_plan(Source.from_file(self.path, arch), name, manifest.op, call, device, takes_scalars=not fixed)

    def with_outputs(self, given: Tensors, options: Options) -> tuple[dict[str, torch.Tensor], Options]:
        """These tensors and a new one for each output that they lack; and the options, as plain values.

        It reads no address, so the tensors may be fake.
        """
        op, emitted = self.manifest.op, self.manifest.call
        common_device(given)
        expected, tensors = op.layouts(emitted), dict(given)
        made = [name for name in op.outputs if name in expected and name not in given and not op.updates(emitted, name)]
        if (names := [name for name in op.tensor_names if name in given or name in made]) != list(expected):
            raise ValueError(f"{self.path} takes {', '.join(expected)}, and was given {', '.join(names)}")
        layouts = {name: Layout(tuple(x.shape), x.stride(), x.dtype) for name, x in given.items()}
        call = self._bind(layouts, options)
        for name in made:
            shape, strides, dtype, _ = expected[name]
            out = next(iter(given.values())).new_empty_strided(shape, strides, dtype=dtype)
            if op.leaves_gaps(call) or not op.has_work(call):
                out.zero_()
            tensors[name] = out if (seen := op.output_shape(name, emitted, layouts)) == shape else out.view(seen)
        return tensors, op.options_of(call) if options else {}

    def run(self, tensors: Tensors, options: Options) -> None:
        """Takes what `with_outputs` gives."""
        op, emitted = self.manifest.op, self.manifest.call
        tensors = in_memory(op, {name: tensors[name] for name in op.layouts(emitted)})
        layouts = layouts_of(op, tensors)
        call = self._call_with(layouts, options)
        OverlapCheck(layouts, op.outputs, op.in_place)([tensor.data_ptr() for tensor in tensors.values()])
        require_gpu(tensors)
        plan = self.plan(call, common_device(tensors))
        torch.autograd.graph.increment_version([tensors[name] for name in op.outputs if name in tensors])
        plan.run(call, tensors)

    def _bind(self, layouts: Mapping[str, Layout], options: Options) -> Call[Any]:
        """Refuses other types and sizes than the emitted ones."""
        op, emitted = self.manifest.op, self.manifest.call
        try:
            call = op.bind(emitted.problem.arch, layouts, **{**op.options_of(emitted), **options})
            if op.shape_of(call) == op.shape_of(emitted):
                return call
            cause = f"these tensors are {op.label(call)}"
        except (TypeError, ValueError) as error:
            cause = str(error)
        for name, (shape, *_) in op.layouts(emitted).items():
            # A tensor of another rank may be right all the same, since kernels fold leading dimensions.
            if name in layouts and len(layouts[name].shape) == len(shape) and layouts[name].shape != shape:
                cause = f"{name} must be {list(shape)}, got {list(layouts[name].shape)}"
                break
        raise ValueError(f"{self.path} was emitted for {op.label(emitted)}: {cause}")

    def _call_with(self, layouts: Mapping[str, Layout], options: Options) -> Call[Any]:
        op, emitted = self.manifest.op, self.manifest.call
        expected = op.layouts(emitted)
        if layouts == expected and not options:
            return emitted
        call = self._bind(layouts, options)
        if call.problem == emitted.problem and call.sizes == emitted.sizes:
            return call
        mismatch = f"{self.path} was emitted for {op.label(emitted)}"
        for name, (shape, strides, dtype, misalignment) in layouts.items():
            if dtype != expected[name].dtype and torch.uint8 not in (dtype, expected[name].dtype):
                raise ValueError(f"{mismatch}: {name} must be {expected[name].dtype}, got {dtype}")
            if shape == expected[name].shape and (strides != expected[name].strides or misalignment):
                raise ValueError(
                    f"{mismatch} with {name} aligned and strided as {list(expected[name].strides)}. This {name} has "
                    f"strides {list(strides)} and starts {misalignment} bytes past a boundary: "
                    f"{advise_copy(name, _ALIGNED_COPY, name in op.outputs)}, or emit a kernel from these tensors"
                )
        raise ValueError(f"{mismatch}, and these tensors and options need {op.label(call)}; emit a kernel from them")
