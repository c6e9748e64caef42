"""An in-place operator that the core has never heard of, whose candidates can be given flaws."""

from dataclasses import dataclass
from pathlib import Path

import torch

from opengemm.spec.kernel import Config, Kernel
from opengemm.spec.layout import Layout
from opengemm.spec.op import Op
from opengemm.spec.problem import Call, Problem, bucket


@dataclass(frozen=True)
class AddProblem(Problem):
    count: int


@dataclass(frozen=True)
class AddConfig(Config):
    flaw: str = "none"
    threads: int = 128


class AddKernel(Kernel):
    name = "add"
    archs = ("sm_90a",)
    revision = 1
    config_type = AddConfig

    def __init__(self, flaws):
        self.flaws = flaws

    def candidates(self, problem, gpu):
        return [AddConfig(flaw) for flaw in self.flaws]

    def config_refusal(self, problem, config):
        return None

    def template(self, problem, config):
        return "toy.cu.j2"

    def context(self, problem, config):
        return {"purpose": "total += x", "includes": ["cuda_runtime.h", "stdint.h"]}


class Add(Op):
    name = "add"
    problem_type = AddProblem
    tensor_names = ("x", "total")
    option_names = ()
    outputs = ("total",)
    size_names = ("count",)

    templates = Path(__file__).parent

    def __init__(self, *flaws):
        self.kernels = (AddKernel(flaws or ("none",)),)

    def bind(self, arch, tensors):
        return self.call_for(arch, "f32", tensors["x"].shape)

    def options_of(self, call):
        return {}

    def call_for(self, arch, dtype, shape):
        return self.typical_call(AddProblem(arch, dtype, bucket(shape[0])), shape[0])

    def shape_of(self, call):
        return (call.sizes["count"],)

    def typical_call(self, problem, rows=None):
        return Call(problem, {"count": rows or problem.count}, {})

    def layouts(self, call):
        return dict.fromkeys(self.tensor_names, Layout.contiguous(self.shape_of(call), torch.float32))

    def random_inputs(self, call, generator):
        shape = self.shape_of(call)
        return {name: torch.rand(shape, generator=generator, device=generator.device) + 1 for name in self.tensor_names}

    def reference(self, call, inputs):
        return {"total": inputs["total"].double() + inputs["x"]}

    def tolerance(self, call, output):
        return 1e-6, 0

    def flops(self, call):
        return call.sizes["count"]

    def peer(self, call):
        return None

    def label(self, call):
        return str(call.sizes["count"])

    def entry_name(self, call):
        return f"add_{self.label(call)}"

    def contract(self, call):
        return []
