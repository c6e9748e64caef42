"""Fills the build cache ahead of time. That needs a compiler, and no GPU."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from opengemm.build.cache import FrozenError, build_library, cache_folder, is_frozen
from opengemm.codegen.render import jit_source
from opengemm.codegen.source import Source
from opengemm.dispatch.emit import target_gpu
from opengemm.messages import note
from opengemm.ops.gemm.op import Gemm
from opengemm.ops.registry import OPS
from opengemm.spec.gpu import Gpu, gpu_of, local_device, parse_arch
from opengemm.spec.kernel import Config
from opengemm.spec.op import Op
from opengemm.spec.problem import BUCKETS, Call, Problem, bucket
from opengemm.tuning import store
from opengemm.tuning.ahead import at_every_size, build_together
from opengemm.tuning.selection import untuned_config
from opengemm.workloads.accelerated_models import calls_of
from opengemm.workloads.model_config import ModelConfig
from opengemm.workloads.problems import problems_of, read_workload


class WarmKernel(NamedTuple):
    problem: str  # at the largest M of its bucket
    arch: str
    config: str
    weights: list[str]  # that need it
    library: Path  # which several buckets may share


class Wanted(NamedTuple):
    op: Op[Any]
    problem: Problem
    config: Config
    weights: list[str]

    @property
    def label(self) -> str:
        return f"{self.op.name} {self.op.label(self._call())}"

    def source(self) -> Source:
        return jit_source(self.op, self._call(), self.config)

    def _call(self) -> Call[Any]:
        """A generated kernel knows only the call that it was made for."""
        return dataclasses.replace(self.op.typical_call(self.problem), problem=self.problem)


def warm(
    source: object,
    *,
    tensor_parallel: int = 1,
    dtype: object = None,
    arch: str | None = None,
    max_m: int | None = None,
    projections: str = "both",
    training: bool = False,
    **options: Any,
) -> list[WarmKernel]:
    """Builds the kernels of a model, or of a list of shapes, for every M. It never tunes, and needs no GPU.

    Args:
        source: A Hugging Face config (its path, its folder, a dict or a transformers object); or shapes (a file, a
            suite's name or a list), as (N, K) or (M, N, K), of which M is ignored.
        tensor_parallel: The number of ranks that share each of the model's layers.
        dtype: The format, such as bf16, e4m3, int4 or bf16xnvfp4. The default is the model's, else bf16.
        arch: Needed if this machine has no GPU.
        max_m: Leave out the kernels for more rows than this.
        projections: Whether q, k and v, and gate and up, are "separate" products, "fused" into one, or "both".
        training: Also build what an accelerated model needs with gradients.
        options: As the command line's flags: out_dtype, scales, fast_accum, batch_invariant and portable; and for
            shapes also bias, activation, alpha, beta, layout, column_major and batch.
    """
    return build_all(wanted_for(source, tensor_parallel, dtype, arch, max_m, projections, training, **options))


def prebuild(arch: str | None = None) -> list[WarmKernel]:
    """Builds the kernels of the shipped configs: for `arch`, else for this machine's GPU, else all of them."""
    return build_all(wanted_by_shipped_configs(arch))


def wanted_for(
    source: object,
    ranks: int,
    dtype: object,
    arch: str | None,
    max_m: int | None,
    projections: str,
    training: bool = False,
    **options: Any,
) -> list[Wanted]:
    gpu, workload = _target(arch), read_workload(source)
    problems = problems_of(workload, gpu.arch, ranks, dtype, max_m, projections, **options)
    if isinstance(workload, ModelConfig) and ranks == 1 and not options:
        most = BUCKETS[-1] if max_m is None else bucket(max_m)
        for op, call in at_every_size(calls_of(workload, dtype, gpu, training)):
            if not isinstance(op, Gemm) or call.problem.dynamic_k or call.problem.m <= most:
                problems.setdefault((op, call.problem), [])
    elif training:
        raise ValueError("training is for a model's config, on one rank and with no option of GEMM")
    return [Wanted(op, problem, untuned_config(op, problem, gpu), names) for (op, problem), names in problems.items()]


def wanted_by_shipped_configs(arch: str | None) -> list[Wanted]:
    if arch is None and (device := local_device()):
        arch = gpu_of(device).arch
    parsed = filter(None, (store.parse_entry(entry, OPS) for entry in store.read_entries(store.SHIPPED)))
    wanted = [Wanted(*each, []) for each in parsed if arch is None or each[1].arch == parse_arch(arch)]
    if not wanted:
        note(f"no configs are shipped for {arch}; `opengemm warm` builds the cost model's for a model or for shapes")
    return wanted


def build_all(wanted: Sequence[Wanted]) -> list[WarmKernel]:
    sources = [each.source() for each in wanted]
    builds = build_together(((each.digest, each) for each in sources), _build_in_cache)
    for build in builds.values():
        if not is_frozen() and not build.cancelled():
            build.result()
    libraries = [builds[source.digest] for source in sources]
    if missing := [each.label for each, library in zip(wanted, libraries, strict=True) if library.exception()]:
        raise FrozenError(
            f"OPENGEMM_FROZEN forbids compiling, and the build cache {cache_folder()} lacks {len(missing)} of "
            f"{len(wanted)} kernels: {'; '.join(missing)}"
        )
    return [
        WarmKernel(each.label, each.problem.arch, str(each.config), each.weights, library.result())
        for each, library in zip(wanted, libraries, strict=True)
    ]


def _build_in_cache(source: Source) -> Path:
    library = build_library(source)
    if not library.is_relative_to(cache_folder()):
        raise OSError(f"cannot use the build cache {cache_folder()}; set OPENGEMM_CACHE to a writable folder of yours")
    return library


def _target(arch: str | None) -> Gpu:
    """Unlike emitting, this has no default: kernels for the wrong GPU would be found out only in production."""
    if arch is None and local_device() is None:
        raise ValueError("this machine has no GPU, so name the one that will serve: --arch sm_90a, or arch='sm_90a'")
    return target_gpu(arch, {})
