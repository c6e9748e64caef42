"""Check kernels, then time them against cuBLAS or torch in interleaved windows."""

import argparse
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from opengemm.build.compiler import BuildError
from opengemm.cli import pictures, requests
from opengemm.cli.answer import Answer
from opengemm.cli.functions import add_function_flags, requested_function
from opengemm.cli.isolated import KERNEL_ERRORS, LoadedFile, as_fault, isolated, tile_of
from opengemm.cli.results import (
    TABLE_HEAD,
    ResultsFile,
    Row,
    default_path,
    environment,
    make_row,
    problem_name,
    summarise,
    table_line,
)
from opengemm.cli.rivals import RIVALS, refuse_unfit
from opengemm.codegen.manifest import recorded_knobs
from opengemm.dispatch.emitted import EmittedKernel
from opengemm.environment import switch
from opengemm.messages import note
from opengemm.ops.declared import Operator
from opengemm.ops.registry import find_op
from opengemm.runtime.plan import LaunchError, build_plan
from opengemm.spec.fields import to_fields
from opengemm.spec.gpu import Gpu, gpu_of, local_device
from opengemm.spec.kernel import Config
from opengemm.spec.op import Op
from opengemm.spec.problem import Call
from opengemm.tuning.selection import untuned_config, usual_config
from opengemm.tuning.store import stored_config
from opengemm.tuning.tuner import TuningError, compilers
from opengemm.verify.bench import Measurement, measure

_TIMEOUT_SECONDS = 120


def add_arguments(parser: argparse.ArgumentParser) -> None:
    requests.add_file_flags(parser, str(_TIMEOUT_SECONDS))
    requests.add_seed_flag(parser)
    requests.add_problem_flags(parser, "all with no shape or suite, else bf16")
    requests.add_config_flag(parser)
    add_function_flags(parser)
    parser.add_argument("--tune-missing", action="store_true", help="with no shape or suite: skip nothing")
    parser.add_argument(
        "--against",
        choices=RIVALS,
        default="torch",
        help="the peer: torch (the default), or a copy or a read of as many bytes; for gemm, cuBLAS in bf16 or our "
        "plain kernel; for others, torch.compile, Liger, torch's cudnn or flash attention, or fla-core",
    )
    parser.add_argument("--quick", action="store_true", help="fewer and shorter windows")
    parser.add_argument("--output", type=Path, help="the JSON file (default: results/perf_<gpu>_<date>.json)")
    parser.add_argument("--resume", action="store_true", help="skip the rows that the file already has")
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="draw the speed-ups and a roofline: .png, .svg or .pdf"
    )


def run(arguments: argparse.Namespace) -> Answer:
    function = requested_function(arguments, local_device())
    kernel = requests.requested_file(arguments)
    op = kernel.manifest.op if kernel else find_op(arguments.op)
    refuse_unfit(arguments.against, None if function else op)
    if arguments.plot:
        pictures.refuse_undrawable(arguments.plot)
    seed = requests.requested_seed(arguments, kernel)
    device, gpu = requests.required_gpu(arguments)
    if kernel:
        rows, output = [_bench_file(kernel, arguments, device, gpu, seed)], arguments.output
    else:
        results = ResultsFile(arguments.output or default_path("perf", gpu), gpu)
        if function:
            op, call = function.program(gpu.arch, functools.partial(usual_config, device=device))
            calls = [(call, op.kernel_for(call.problem).candidates(call.problem, gpu)[0])]
        else:
            calls = _requested_calls(op, arguments, gpu)
        output = results.path
        rows = bench_calls(op, calls, device, results, arguments.quick, arguments.resume, arguments.against, seed)

    plot = arguments.plot if any(row["kernel_us"] for row in rows) else None
    if plot:
        pictures.draw(rows, gpu.name, plot)
    elif arguments.plot:
        note(f"no row was timed, so {arguments.plot} was not drawn")
    summary = summarise(rows)
    fields = {"env": environment(gpu), "seed": seed, "rows": rows, "summary": summary, "output": output, "plot": plot}
    return Answer(1 if summary["failed"] else 0, fields)


def _bench_file(kernel: EmittedKernel, arguments: argparse.Namespace, device: torch.device, gpu: Gpu, seed: int) -> Row:
    op, call, seconds = kernel.manifest.op, kernel.manifest.call, arguments.timeout or _TIMEOUT_SECONDS
    results = ResultsFile(arguments.output, gpu) if arguments.output else None
    try:
        with isolated(device, LoadedFile, kernel, call, device, tile_of(call, recorded_knobs(kernel.path))) as worker:
            measurement = worker.ask("measure", seed, arguments.quick, arguments.against, seconds=seconds)
    except KERNEL_ERRORS as error:
        fault = as_fault(error)
        measurement = Measurement("error", note=fault.message, faults=[fault])
    except (TuningError, torch.OutOfMemoryError) as error:
        measurement = Measurement("error", note=str(error))
    row = make_row(op, call, measurement, "", arguments.against)
    print(TABLE_HEAD, table_line(row), sep="\n")
    if results:
        results.rows[str(kernel.path)] = {**row, "problem": str(kernel.path)}
        results.save(aborted=False)
    return row


def _requested_calls(op: Op[Any], arguments: argparse.Namespace, gpu: Gpu) -> list[tuple[Call[Any], Config | None]]:
    named_shapes = bool(arguments.shape or arguments.suite) or isinstance(op, Operator)
    arguments.default_dtype = None if named_shapes else "all"
    calls = [call for call in requests.requested_calls(arguments, gpu.arch, "sweep") if op.flops(call)]
    if not (named_shapes or arguments.tune_missing or arguments.config):
        tuned = [call for call in calls if stored_config(op, call.problem, gpu)]
        note(f"skipping {len(calls) - len(tuned)} problems that have no stored config; --tune-missing tunes them")
        calls = tuned
    return [(call, requests.requested_config(arguments, op, call)) for call in calls]


def bench_calls(
    op: Op[Any],
    calls: Sequence[tuple[Call[Any], Config | None]],
    device: torch.device,
    results: ResultsFile,
    quick: bool,
    resume: bool,
    against: str = "torch",
    seed: int = 0,
) -> list[Row]:
    """Prints a row for each call, with its given config or else the one that it would get, and saves as it goes."""
    gpu = gpu_of(device)
    done = {name for name, row in results.rows.items() if resume and row.get("status") in ("ok", "no_baseline")}
    # Known configs compile first, and together, so that no compiler runs beside the timing.
    with compilers() as pool:
        choose = stored_config if switch("OPENGEMM_AUTOTUNE", default=True) else untuned_config
        known = ((call, config or choose(op, call.problem, gpu)) for call, config in calls)
        for build in [pool.submit(build_plan, op, call, config) for call, config in known if config]:
            build.exception()

    print(TABLE_HEAD)
    for call, config in calls:
        name = problem_name(op, call, against)
        if name not in done:
            results.rows[name] = _bench_call(op, call, config, device, quick, against, seed)
            results.save(aborted=True)
            torch.cuda.empty_cache()  # or a long suite's many sizes would come to hold the whole GPU
        print(table_line(results.rows[name]), flush=True)
    results.save(aborted=False)

    rows = [results.rows[problem_name(op, call, against)] for call, _ in calls]
    summary = summarise(rows)
    if summary["geomean_speedup"]:
        geomean, lowest = summary["geomean_speedup"], summary["lowest_speedup"]
        print(f"\nSpeed-up on {gpu.name}: geomean {geomean:.3f}, lowest {lowest:.3f}")
    note(f"{len(rows)} rows, {summary['failed']} failed, saved in {results.path}")
    return rows


def _bench_call(
    op: Op[Any], call: Call[Any], config: Config | None, device: torch.device, quick: bool, against: str, seed: int
) -> Row:
    try:
        config = config or usual_config(op, call.problem, device)
        plan, rival = build_plan(op, call, config), RIVALS[against](op, call, device)
        measurement = measure(op, call, plan, device, quick, rival, seed, tile_of(call, to_fields(config)))
    except (BuildError, LaunchError, TuningError, torch.OutOfMemoryError) as error:
        measurement = Measurement("error", note=str(error))
    return make_row(op, call, measurement, config or "", against)
