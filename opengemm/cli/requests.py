"""The flags that say which kernels a command is about."""

import argparse
import secrets
from typing import Any

import torch

from opengemm.cli.answer import NoGpuError
from opengemm.dispatch.emitted import EmittedKernel
from opengemm.messages import note
from opengemm.ops.declared import Operator
from opengemm.ops.gemm.op import Gemm
from opengemm.ops.gemm.problem import ACTIVATIONS, GATE_LAYOUTS
from opengemm.ops.gemm.samples import LAYOUTS, SCALINGS
from opengemm.ops.registry import OF_FILES, OPS, find_op
from opengemm.spec.fields import parse_fields, whole_number
from opengemm.spec.gpu import Gpu, gpu_of, local_device, parse_arch
from opengemm.spec.kernel import Config
from opengemm.spec.op import Op
from opengemm.spec.problem import Call
from opengemm.workloads.shape_files import read_suite
from opengemm.workloads.shapes import parse_shape
from opengemm.workloads.suites import SUITES, Shape

_SWITCH = {"action": "store_true", "default": None}
GEMM_FLAGS: dict[str, dict[str, Any]] = {
    "out_dtype": {"help": "the result: f32, s32, bf16 or f16"},
    "layout": {"choices": LAYOUTS, "help": "as BLAS names a row-major product (default: nt, which is a @ b.T)"},
    "column_major": {**_SWITCH, "help": "write the result by columns"},
    "batch": {"type": int, "help": "this many products"},
    "alpha": {"type": float},
    "beta": {"type": float, "help": "add this multiple of a matrix c"},
    "bias": {**_SWITCH, "help": "add a bias"},
    "groups": {"type": int, "help": "for gemm_dynamic_k: one product for each of so many ranges of K"},
    "gather": {**_SWITCH, "help": "with groups: take a's tokens by a list"},
    "activation": {"choices": ACTIVATIONS},
    "gate_layout": {"choices": GATE_LAYOUTS, "help": "of b's rows, with a gated activation (default: interleaved)"},
    "gate_constants": {"type": float, "nargs": 4, "metavar": "X", "help": "for grouped_gemm's swiglu"},
    "with_pre_activation": {**_SWITCH, "help": "for grouped_gemm: also store the activation's input"},
    "scales": {"choices": SCALINGS, "help": "what one factor of scale_a and scale_b covers"},
    "fast_accum": {**_SWITCH, "help": "leave fp8 sums in Hopper's narrow accumulator"},
    "batch_invariant": {**_SWITCH, "help": "keep one order of summation for every M"},
    "portable": {**_SWITCH, "help": "use the mma.sync kernel on any GPU"},
}


def add_problem_flags(parser: argparse.ArgumentParser, default_dtype: str) -> None:
    parser.add_argument("--op", default="gemm", help=f"{', '.join(OPS)} (default: gemm)")
    parser.add_argument("--dtype", nargs="+", action="extend", help=f"formats, or all (default: {default_dtype})")
    parser.add_argument(
        "--shape",
        nargs="+",
        action="append",
        metavar="SIZE",
        help="the operator's sizes, which for gemm are M N K; may be repeated",
    )
    parser.add_argument("--suite", nargs="+", action="extend", help=f"{', '.join(SUITES)}, or a file of shapes")
    parser.add_argument("--arch", help="such as sm_90a (default: this machine's GPU, else sm_100a)")
    parser.add_argument(
        "--set",
        nargs="+",
        action="extend",
        metavar="NAME=VALUE",
        help="for operators other than gemm: options, and the types of tensors, which adds the optional ones",
    )
    add_gemm_flags(parser)
    parser.set_defaults(default_dtype=None)


def add_gemm_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("gemm, grouped_gemm and gemm_dynamic_k")
    for name, settings in GEMM_FLAGS.items():
        group.add_argument(flag(name), **settings)


def add_config_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", help="knobs as name=value pairs, like the config line of an emitted file")


def add_file_flags(parser: argparse.ArgumentParser, default_timeout: str) -> None:
    parser.add_argument("emitted", nargs="?", metavar="FILE", help="an emitted .cu, as it is now")
    parser.add_argument("--file", help="the same as FILE")
    parser.add_argument("--timeout", type=float, help=f"seconds that FILE may run (default: {default_timeout})")


def add_seed_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seed", type=int, help="of the random inputs (default: a new one for FILE, else 0)")


def gemm_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name in GEMM_FLAGS if (value := getattr(arguments, name)) is not None}


def given_problem_flags(arguments: argparse.Namespace) -> list[str]:
    names = ("dtype", "shape", "suite", "config", "set", *GEMM_FLAGS)
    return [flag(name) for name in names if getattr(arguments, name) is not None]


def requested_seed(arguments: argparse.Namespace, kernel: EmittedKernel | None) -> int:
    """An edited file gets inputs that it cannot have been fitted to."""
    if arguments.seed is None:
        return secrets.randbits(31) if kernel else 0
    return whole_number("--seed", arguments.seed, 2**32 - 1)


def requested_file(arguments: argparse.Namespace, times_calls: bool = False) -> EmittedKernel | None:
    if arguments.timeout is not None and not 0 < arguments.timeout < 1e6:
        raise ValueError(f"--timeout must be a positive number of seconds, under a million; got {arguments.timeout}")
    if arguments.emitted is None and arguments.file is None:
        if arguments.timeout is not None and not times_calls:
            raise ValueError("--timeout is for an emitted FILE")
        return None
    if arguments.emitted and arguments.file:
        raise ValueError("give FILE or --file, not both")
    if given := given_problem_flags(arguments):
        raise ValueError(f"an emitted file fixes its own problem and config, so drop {given[0]}")
    kernel = EmittedKernel.read(arguments.emitted or arguments.file, OF_FILES)
    arch = kernel.manifest.call.problem.arch
    if arguments.arch and parse_arch(arguments.arch) != arch:
        raise ValueError(f"{kernel.path} is for {arch}, not --arch {arguments.arch}")
    return kernel


def requested_calls(arguments: argparse.Namespace, arch: str, default_suite: str | None) -> list[Call[Any]]:
    op = find_op(arguments.op)
    shapes = [parse_shape(" ".join(words), op.size_names) for words in arguments.shape or []]
    if isinstance(op, Operator):
        # A small example does for a check or a build. It would say nothing of speed, and nobody wants it emitted.
        takes_example = arguments.command in ("check", "build")
        shapes += [tuple(op.sizes.values())] if takes_example and not (shapes or arguments.suite) else []
        default_suite = None
    suites = arguments.suite or ([default_suite] if default_suite and not shapes else [])
    shapes += [shape for suite in suites for shape in read_suite(suite, op.size_names)]
    if not shapes:
        raise ValueError(f"give --shape {' '.join(op.size_names).upper()}, or --suite")
    options = gemm_options(arguments)
    if options and not isinstance(op, Gemm):
        raise ValueError(f"{flag(next(iter(options)))} is for gemm, not {op.name}; use --set")
    if arguments.set:
        if isinstance(op, Gemm):
            raise ValueError(f"--set is not for {op.name}, which has a flag for each option")
        options = parse_fields(" ".join(arguments.set))

    default = arguments.default_dtype or ("bf16" if "bf16" in op.dtypes else op.dtypes[0])
    dtypes = [name for word in arguments.dtype or [default] for name in word.split(",") if name]
    if not dtypes:
        raise ValueError("--dtype names no format; `opengemm list` shows them")
    if "all" not in dtypes:
        calls = [op.call_for(arch, dtype, shape, **options) for dtype in dtypes for shape in dict.fromkeys(shapes)]
        for call in calls:
            op.kernel_for(call.problem)  # refuses now, before any work
        return calls
    calls = [call for dtype in op.dtypes for call in _possible_calls(op, arch, dtype, shapes, options)]
    if not calls:
        raise ValueError(f"no format of {op.name} can do that on {arch}")
    return calls


def requested_config(arguments: argparse.Namespace, op: Op[Any], call: Call[Any]) -> Config | None:
    if arguments.config is None:
        return None
    config: Config = op.kernel_for(call.problem).parse_config(call.problem, parse_fields(arguments.config))
    return config


def refuse_empty(op: Op[Any], call: Call[Any]) -> None:
    if not op.has_work(call):
        raise ValueError(f"{op.label(call)} is empty, so it has no kernel")


def call_fields(op: Op[Any], call: Call[Any]) -> dict[str, Any]:
    """How every command's JSON names a call."""
    about = {"op": op.name, "arch": call.problem.arch, "dtype": call.problem.dtype, "shape": op.shape_of(call)}
    return {"problem": f"{op.name} {op.label(call)}", **about}


def required_gpu(arguments: argparse.Namespace, local_rank: int | None = None) -> tuple[torch.device, Gpu]:
    device = local_device()
    if device is None:
        cause = "this torch is a CPU-only build" if torch.version.cuda is None else "torch sees none"
        raise NoGpuError(f"timing needs a GPU, and {cause}. `opengemm emit` and `opengemm check` work without one.")
    if local_rank is not None:
        device = torch.device("cuda", local_rank % torch.cuda.device_count())
    gpu = gpu_of(device)
    if arguments.arch and parse_arch(arguments.arch) != gpu.arch:
        raise ValueError(f"--arch {arguments.arch} cannot be timed here: the GPU ({gpu.name}) is {gpu.arch}")
    return device, gpu


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _possible_calls(
    op: Op[Any], arch: str, dtype: str, shapes: list[Shape], options: dict[str, Any]
) -> list[Call[Any]]:
    calls, reasons = [], []
    for shape in dict.fromkeys(shapes):
        try:
            call = op.call_for(arch, dtype, shape, **options)
            op.kernel_for(call.problem)
        except (NotImplementedError, TypeError, ValueError) as error:
            reasons.append(str(error))
        else:
            calls.append(call)
    if reasons:
        note(f"leaving out {len(reasons)} of {dtype}'s shapes: {reasons[0]}")
    return calls
