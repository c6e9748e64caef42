"""List the operators and formats; or, for one operator, its arguments and its knobs with their legal values."""

import argparse
import textwrap
from typing import Any

from opengemm.cli import requests
from opengemm.cli.answer import Answer
from opengemm.dispatch.emit import target_gpu
from opengemm.formats.table import DTYPES, Format, format_named
from opengemm.formats.weights import WEIGHT_FORMATS
from opengemm.ops.declared import Operator
from opengemm.ops.gemm.op import Gemm
from opengemm.ops.registry import OPS, find_op
from opengemm.spec.fields import format_fields
from opengemm.spec.gpu import SHARED_KIB, Gpu
from opengemm.spec.knobs import Knob, describe_knobs
from opengemm.spec.op import Op
from opengemm.spec.problem import Call
from opengemm.tuning.selection import untuned_config
from opengemm.workloads.suites import SUITES

_GEMM_SUMMARIES = {
    "gemm": "activation(alpha * A[M, K] @ B[N, K].T + beta * c + bias).",
    "gemm_dynamic_k": "Multiplies A[M, K] by B[N, K].T for a K that changes, whole or in groups along K.",
    "grouped_gemm": "Multiplies each range of the rows of A[M, K] by its own B[N, K].T.",
}
_EXAMPLE_SIZES = {"m": 4096, "n": 4096, "k": 4096, "groups": 8}
_CANDIDATES_PRINTED = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    requests.add_problem_flags(parser, "bf16")
    requests.add_config_flag(parser)
    parser.set_defaults(op=None)


def run(arguments: argparse.Namespace) -> Answer:
    if arguments.op is None and not requests.given_problem_flags(arguments):
        return _everything()
    arguments.op = arguments.op or "gemm"
    op, gpu = find_op(arguments.op), target_gpu(arguments.arch, {})
    if not (arguments.shape or arguments.suite):
        sizes = op.sizes if isinstance(op, Operator) else _EXAMPLE_SIZES
        arguments.shape = [[str(sizes[name]) for name in op.size_names]]
    about = _operator(op)
    print(f"{op.name}: {about['summary']}")
    print(f"  --shape {' '.join(op.size_names).upper()}\n  --dtype {' '.join(op.dtypes)}")
    print(f"  tensors: {' '.join(op.tensor_names)}")
    for option in about["options"]:
        values = f" ({', '.join(map(str, option['values']))})" if option["values"] else ""
        print(f"  {option['flag']}{values}")
    problems = [_problem(arguments, op, call, gpu) for call in requests.requested_calls(arguments, gpu.arch, None)]
    return Answer(0, {"operators": [about], "problems": problems})


def _everything() -> Answer:
    weight_only = [f"{wide}x{narrow}" for wide in ("bf16", "f16") for narrow in (*WEIGHT_FORMATS, "int4z")]
    formats = [_format(format_named(name)) for name in (*DTYPES, "f32", *weight_only)]
    operators = [_operator(op) for op in OPS.values()]
    print("Operators (`opengemm list --op NAME` gives the arguments and knobs of one):")
    for each in operators:
        print(f"  {each['name']:<24} {textwrap.shorten(each['summary'], 92, placeholder=' ...')}")
    for title, names in (
        ("GEMM formats", [each["name"] for each in formats]),
        ("Architectures", list(SHARED_KIB)),
        ("Suites", list(SUITES)),
    ):
        print(textwrap.fill(f"{title}: {' '.join(names)}", 120, subsequent_indent="  "))
    return Answer(0, {"operators": operators, "formats": formats, "archs": list(SHARED_KIB), "suites": list(SUITES)})


def _operator(op: Op[Any]) -> dict[str, Any]:
    if isinstance(op, Operator):
        options = [
            {
                "name": name,
                "flag": f"--set {format_fields({name: 'VALUE' if default is None else default})}",
                "values": list(op.choices[name].values) if name in op.choices else None,
            }
            for name, default in op.defaults.items()
            if name not in op.size_names
        ]
    else:
        options = [
            {"name": name, "flag": requests.flag(name), "values": settings.get("choices")}
            for name, settings in requests.GEMM_FLAGS.items()
            if isinstance(op, Gemm) and name not in op.lacks
        ]
    return {
        "name": op.name,
        "summary": op.summary if isinstance(op, Operator) else _GEMM_SUMMARIES[op.name],
        "sizes": op.size_names,
        "dtypes": op.dtypes,
        "tensors": op.tensor_names,
        "outputs": op.outputs,
        "options": options,
        "archs": [arch for arch in SHARED_KIB if any(arch in kernel.archs for kernel in op.kernels)],
    }


def _format(entry: Format) -> dict[str, Any]:
    return {
        "name": entry.name,
        "a": entry.a.name,
        "b": entry.b.name,
        "out": entry.out.name,
        "block": entry.block if entry.scale else None,
        "weight_only": entry.is_weight_only,
    }


def _problem(arguments: argparse.Namespace, op: Op[Any], call: Call[Any], gpu: Gpu) -> dict[str, Any]:
    requests.refuse_empty(op, call)
    kernel = op.kernel_for(call.problem)
    config = requests.requested_config(arguments, op, call) or untuned_config(op, call.problem, gpu)
    candidates = kernel.candidates(call.problem, gpu)
    knobs = describe_knobs(kernel, call.problem, config, candidates)
    print(f"\n{op.label(call)} on {gpu.arch} runs {kernel.name}. Its knobs, as chosen and as they may be:")
    for knob in knobs:
        print(f"  {format_fields({knob.name: knob.value}):<22} {_legal_values(knob)}")
    print("Not every combination is legal. The cost model's favourites, for --config:")
    print(*(f"  {each}" for each in candidates[:_CANDIDATES_PRINTED]), sep="\n")
    return {
        **requests.call_fields(op, call),
        "kernel": kernel.name,
        "config": str(config),
        "knobs": [knob._asdict() for knob in knobs],
        "candidates": [str(each) for each in candidates],
    }


def _legal_values(knob: Knob) -> str:
    if knob.range:
        return f"{knob.range[0]} to {knob.range[1]}"
    values = knob.values or []
    if len(values) > 4 and values == list(range(values[0], values[-1] + 1, values[1] - values[0])):
        return f"{values[0]}, {values[1]}, ... {values[-1]}"
    return ", ".join(map(str, values)).lower()
