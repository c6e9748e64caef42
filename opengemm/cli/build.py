"""Compile kernels, and say what they use: registers, shared memory and spills. Needs no GPU."""

import argparse
from collections.abc import Callable
from typing import Any

import torch

from opengemm.build.cache import build_library
from opengemm.build.compiler import BuildError
from opengemm.build.resources import resources_of
from opengemm.cli import requests
from opengemm.cli.answer import Answer
from opengemm.cli.isolated import KERNEL_ERRORS, as_fault, isolated
from opengemm.codegen.render import JIT_ENTRY, jit_source
from opengemm.codegen.source import Source
from opengemm.dispatch.emit import target_gpu
from opengemm.dispatch.emitted import EmittedKernel
from opengemm.ops.registry import find_op
from opengemm.runtime.launches import DryRun
from opengemm.sim import ARCHITECTURES, UnsupportedError
from opengemm.sim.host.dry_runtime import Launch
from opengemm.spec.kernel import Config
from opengemm.spec.op import Op
from opengemm.spec.problem import Call
from opengemm.tuning.selection import untuned_config
from opengemm.verify.faults import Fault

_TIMEOUT_SECONDS = 60

Result = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    requests.add_file_flags(parser, str(_TIMEOUT_SECONDS))
    requests.add_problem_flags(parser, "bf16")
    requests.add_config_flag(parser)


def run(arguments: argparse.Namespace) -> Answer:
    if kernel := requests.requested_file(arguments):
        results = [_build_file(kernel, arguments.timeout or _TIMEOUT_SECONDS)]
    else:
        op, gpu, results = find_op(arguments.op), target_gpu(arguments.arch, {}), []
        for call in requests.requested_calls(arguments, gpu.arch, None):
            requests.refuse_empty(op, call)
            config = requests.requested_config(arguments, op, call) or untuned_config(op, call.problem, gpu)
            results.append(_build_call(op, call, config))
    return Answer(int(any(result["faults"] for result in results)), {"results": results})


def _build_file(kernel: EmittedKernel, timeout: float) -> Result:
    op, call = kernel.manifest.op, kernel.manifest.call
    source = Source.from_file(kernel.path, call.problem.arch)

    def launches() -> list[Launch]:
        with isolated(torch.device("cpu"), DryRun, source) as worker:
            return list(worker.ask("launches", kernel.manifest.entry, op, call, False, seconds=timeout))

    return {**_build(op, call, source, launches, str(kernel.path)), "file": kernel.path, "config": None}


def _build_call(op: Op[Any], call: Call[Any], config: Config) -> Result:
    source = jit_source(op, call, config)
    title = f"{op.name} {op.label(call)} with {config}"
    result = _build(op, call, source, lambda: DryRun(source).launches(JIT_ENTRY, op, call, True), title)
    return {**result, "file": None, "config": str(config)}


def _build(op: Op[Any], call: Call[Any], source: Source, launches: Callable[[], list[Launch]], title: str) -> Result:
    launched: dict[str, Launch] = {}
    try:
        resources, warnings = resources_of(source)
        library = build_library(source)
    except BuildError as error:
        resources, warnings, library, faults = [], [], None, [as_fault(error)]
    else:
        launched, faults = _launched(source.arch, launches, warnings)
    kernels = []
    for each in resources:
        launch = launched.get(each.name)
        kernels.append({**(launch._asdict() if launch else dict.fromkeys(Launch._fields)), **each._asdict()})

    print(f"{'FAIL' if faults else 'ok':<4} {title}, for {source.arch}")
    for line in (*map(_in_words, kernels), *warnings, *(fault.message for fault in faults)):
        print(f"     {line}")
    return {
        **requests.call_fields(op, call),
        "status": "error" if faults else "ok",
        "library": library,
        "kernels": kernels,
        "warnings": warnings,
        "faults": [fault._asdict() for fault in faults],
    }


def _launched(
    arch: str, launches: Callable[[], list[Launch]], warnings: list[str]
) -> tuple[dict[str, Launch], list[Fault]]:
    """For each kernel, its launch with the most shared memory."""
    try:
        if arch not in ARCHITECTURES:
            raise UnsupportedError(arch)
        return {each.name: each for each in sorted(launches(), key=lambda each: each.dynamic_shared_bytes)}, []
    except UnsupportedError as error:
        warnings.append(f"the dynamic shared memory and the grid are unknown: {error.problem}")
        return {}, []
    except KERNEL_ERRORS as error:
        return {}, [as_fault(error)]


def _in_words(kernel: dict[str, Any]) -> str:
    dynamic = kernel["dynamic_shared_bytes"]
    shared = f"{kernel['static_shared_bytes']} static + {'unknown' if dynamic is None else dynamic} dynamic"
    text = (
        f"{kernel['name']}: {kernel['registers']} registers, {shared} bytes of shared memory, "
        f"{kernel['spill_store_bytes']} bytes spilled, {kernel['stack_bytes']} of stack"
    )
    sizes = [f"{name} {'x'.join(map(str, kernel[name]))}" for name in ("grid", "block", "cluster") if kernel[name]]
    return f"{text}; {', '.join(sizes)}" if sizes else text
