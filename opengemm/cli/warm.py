"""Build the kernels that a model or a file of shapes needs, for every M. Needs no GPU."""

import argparse

from opengemm.build.cache import cache_folder
from opengemm.cli import requests
from opengemm.cli.answer import Answer
from opengemm.workloads import warming
from opengemm.workloads.models import PROJECTIONS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument(
        "source", nargs="?", help="a Hugging Face config.json or its folder, a file of shapes, or a suite"
    )
    what.add_argument("--shipped", action="store_true", help="build what the shipped configs need instead")
    parser.add_argument("--tensor-parallel", "--tp", type=int, default=1, metavar="RANKS", help="(default: 1)")
    parser.add_argument("--dtype", help="such as bf16, e4m3, int4 or bf16xnvfp4 (default: the model's, else bf16)")
    parser.add_argument("--arch", help="such as sm_90a (default: this machine's GPU)")
    parser.add_argument("--max-m", type=int, help="leave out the kernels for more rows than this")
    parser.add_argument(
        "--projections",
        choices=PROJECTIONS,
        default="both",
        help="whether q, k and v, and gate and up, are one product (default: both)",
    )
    parser.add_argument("--training", action="store_true", help="also what an accelerated model's gradients need")
    parser.add_argument("--dry-run", action="store_true", help="only list the kernels, which needs no compiler")
    requests.add_gemm_flags(parser)


def run(arguments: argparse.Namespace) -> Answer:
    options = requests.gemm_options(arguments)
    choices = arguments.tensor_parallel, arguments.dtype, arguments.arch, arguments.max_m, arguments.projections
    if not arguments.shipped:
        wanted = warming.wanted_for(arguments.source, *choices, arguments.training, **options)
    elif options or arguments.training or choices != (1, None, arguments.arch, None, "both"):
        raise ValueError("the shipped configs fix their own problems, so --shipped takes only --arch and --dry-run")
    else:
        wanted = warming.wanted_by_shipped_configs(arguments.arch)

    if arguments.dry_run:
        libraries = len({each.source().digest for each in wanted})
        rows = [(each.label, each.problem.arch, str(each.config), each.weights, None) for each in wanted]
        kernels = [dict(zip(warming.WarmKernel._fields, row, strict=True)) for row in rows]
        for each in wanted:
            print(each.label + (f" ({', '.join(each.weights)})" if each.weights else ""))
        print(f"{len(wanted)} problems would need {libraries} libraries")
    else:
        kernels = [kernel._asdict() for kernel in warming.build_all(wanted)]
        libraries = len({kernel["library"] for kernel in kernels})
        print(f"{len(wanted)} problems are served by {libraries} libraries in {cache_folder()}")
    return Answer(0, {"folder": cache_folder(), "libraries": libraries, "kernels": kernels})
