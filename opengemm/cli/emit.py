"""Write kernels as standalone .cu/.cuh pairs. Needs no GPU, and a compiler only for --ptx."""

import argparse
import os

from opengemm.cli.answer import Answer
from opengemm.cli.functions import add_function_flags, requested_function
from opengemm.cli.requests import add_config_flag, add_problem_flags, call_fields, requested_calls, requested_config
from opengemm.codegen.manifest import recorded_knobs
from opengemm.dispatch.emit import emit_pair, emit_ptx, pair_paths, target_gpu
from opengemm.ops.registry import find_op
from opengemm.spec.fields import format_fields


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_problem_flags(parser, "bf16")
    add_config_flag(parser)
    add_function_flags(parser)
    parser.add_argument("--file", help="the pair's path, or a folder (default: a name made of the types and sizes)")
    parser.add_argument("--name", help="the C entry's name")
    parser.add_argument("--ptx", action="store_true", help="also compile the kernels into a .ptx beside the pair")
    parser.add_argument("--overwrite", action="store_true", help="replace others' files too, keeping a copy")


def run(arguments: argparse.Namespace) -> Answer:
    op, gpu, file = find_op(arguments.op), target_gpu(arguments.arch, {}), arguments.file
    if function := requested_function(arguments):
        op, *calls = function.program(gpu.arch)
    else:
        calls = requested_calls(arguments, gpu.arch, None)
    if len(calls) > 1:
        if arguments.name or (file or "").endswith((".cu", ".cuh")):
            raise ValueError(f"that is {len(calls)} kernels, so --file must be a folder and --name cannot be used")
        file = os.path.join(file or ".", "")
    results = []
    for call in calls:
        emit_pair(op, call, gpu, file, requested_config(arguments, op, call), arguments.overwrite, arguments.name)
        source, header = pair_paths(op, call, file)
        ptx = emit_ptx(source, gpu.arch, arguments.overwrite) if arguments.ptx else None
        print(source, header, *([ptx] if ptx else []))
        results.append(
            {
                **call_fields(op, call),
                "config": format_fields(recorded_knobs(source)),
                "entry": arguments.name or op.entry_name(call),
                "file": source,
                "header": header,
                "ptx": ptx,
            }
        )
    return Answer(0, {"results": results})
