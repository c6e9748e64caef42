"""The skeletons that declared operators are built on: their knobs, their candidates and their templates' values."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Literal, NamedTuple

from opengemm.formats.elements import ELEMENTS
from opengemm.ops.declared.parameters import Values
from opengemm.ops.declared.types import TYPES
from opengemm.spec.gpu import SHARED_KIB, Gpu
from opengemm.spec.kernel import Config, Kernel

BEFORE_HOPPER = ("sm_80", "sm_86", "sm_87", "sm_88", "sm_89")
WITH_CLUSTERS = ("sm_90a", "sm_100a", "sm_103a")
_POWERS_OF_TWO = tuple(2**exponent for exponent in range(11))
_SM_REGISTERS = 65536


class Pointer(NamedTuple):
    """A tensor in the struct that every kernel is passed."""

    name: str
    is_output: bool
    strides: list[str]  # the C entry's parameters


@dataclass(eq=False)
class Skeleton(Kernel[Any, Any]):
    """`body` defines the host functions that `steps` names. Each enqueues a kernel, and they are called in order."""

    archs = (*BEFORE_HOPPER, *WITH_CLUSTERS, "sm_110", "sm_120", "sm_121")
    revision = 1

    body: str
    _: KW_ONLY
    name: str = "main"
    steps: tuple[str, ...] = ("enqueue_all",)
    workspace: bool = False  # then `body` defines `workspace_bytes` too
    serves: Callable[[Any], bool] = lambda problem: True
    constants: Mapping[str, Any] = field(default_factory=dict)  # further values for the template

    def refusal(self, problem: Any) -> str | None:
        return None if self.serves(problem) else f"{self.name} is for other options"

    def needs_workspace(self, problem: Any, config: Any) -> bool:
        return self.workspace

    def template(self, problem: Any, config: Any) -> str:
        return "skeletons/declared.cu.j2"

    def context(self, problem: Any, config: Any) -> dict[str, Any]:
        op, call = problem.op, problem.op.typical_call(problem)
        values = op.values_of(call)
        c_types = {
            name: "Value" if kind == problem.dtype else TYPES[kind].c_name for name, kind in values.types.items()
        }
        tensors = [Pointer(x.name, x.name in op.outputs, op.stride_names(x, values)) for x in op.present(values)]
        headers = sorted(
            {
                "cuda_runtime.h",
                "float.h",
                "stdint.h",
                "string.h",
                "type_traits",
                *(TYPES[kind].header for kind in values.types.values()),
            }
        )
        written = sorted({kind for name, kind in values.types.items() if name in op.outputs})
        return {
            "purpose": f"{op.name} of {problem.dtype} values, for {problem.arch}.",
            "includes": headers,
            "body": self.body,
            "steps": self.steps,
            "op": op.name,
            "value_type": TYPES[problem.dtype].c_name,
            "element": ELEMENTS.get(problem.dtype),
            "types": values.types,
            "c_types": c_types,
            "has": {name: name in values.types for name in op.tensor_names},
            "size": {
                name: getattr(values, name)
                for name in (*op.sizes, *op.unlisted_sizes, *op.derived)
                if name not in op.run_time
            },
            "sizes": list(call.sizes),
            "needed_sizes": [name for name in call.sizes if name not in op.may_be_zero],
            "flat": values.count is not None,
            "has_leftovers": values.count is not None and problem.vector > 1,
            "scalar_access": not op.vector_along,
            "pairs": [(each.c_name, each.from_floats) for each in map(TYPES.__getitem__, written) if each.from_floats],
            "has_default_width": True,
            "keeps_infinity": False,  # in fp8 results
            "has_bf16": "bf16" in values.types.values(),
            "tensors": tensors,
            "numbers": [*call.sizes, *op.numbers_of(values)],
            "sequence_bounds": {each.name: each.bounds_of for each in op.present(values) if each.bounds_of},
            "gapped": op.gapped_outputs if op.leaves_gaps(call) else (),
            "output_dims": {
                each.name: op.dims_of(each, values) for each in op.present(values) if each.name in op.outputs
            },
            "dependent_launch": problem.arch not in BEFORE_HOPPER,
            "dynamic_shared": False,
            "shared_kib": SHARED_KIB[problem.arch],
            **self.constants,
        }


@dataclass(frozen=True)
class BlockConfig(Config):
    threads: int
    slots: int = 1  # the pieces of work that a thread has in flight


@dataclass(eq=False, kw_only=True)
class PlainKernel(Skeleton):
    """Its template gives the knobs their meaning."""

    config_type = BlockConfig

    configs: Sequence[tuple[int, int]] = ((128, 2), (256, 1), (256, 4), (128, 8))  # for a full GPU, the best first
    threads: Sequence[int] = _POWERS_OF_TWO[5:]
    slots: Sequence[int] = _POWERS_OF_TWO[:5]

    def candidates(self, problem: Any, gpu: Gpu) -> list[BlockConfig]:
        vectors = problem.op.flops(problem.op.typical_call(problem)) / problem.vector
        # While there are too few blocks to go round, smaller ones are better.
        ranked = sorted(self.configs, key=lambda pair: max(math.prod(pair) * 2 * gpu.sms / max(vectors, 1), 1))
        return [BlockConfig(*pair) for pair in ranked]

    def config_refusal(self, problem: Any, config: BlockConfig) -> str | None:
        if config.threads not in self.threads or config.slots not in self.slots:
            return f"threads must be one of {list(self.threads)}, and slots one of {list(self.slots)}"
        return None


class Operand(NamedTuple):
    """A value that a pointwise formula reads, writes, or both."""

    name: str
    tensor: str
    is_second_half: bool = False  # of a tensor that is twice as wide as the others
    shared_by: str = ""  # the size that says how many rows read each of the tensor's


@dataclass(eq=False, kw_only=True)
class MapKernel(PlainKernel):
    """`body` defines a function of single values, which is applied at every position."""

    steps: tuple[str, ...] = ("enqueue_map",)
    operands: Sequence[Operand] = ()  # by default, every tensor that runs along the columns
    # What else the function is given: the arguments; those and its position; or factors that the host works out.
    takes: Literal["values", "arguments", "position", "factors"] = "values"
    function: str = ""  # by default it has the operator's name

    def context(self, problem: Any, config: BlockConfig) -> dict[str, Any]:
        op, context = problem.op, super().context(problem, config)
        call = op.typical_call(problem)
        values: Values = op.values_of(call)
        tensors = [each.name for each in op.present(values) if op.dims_of(each, values)[-1:] in (["cols"], ["count"])]
        operands = self.operands or [Operand(name, name) for name in tensors]
        return {
            **context,
            "formula": self.function or op.name,
            "takes": self.takes,
            "operands": operands,
            "read": [each for each in operands if each.tensor not in op.outputs or op.updates(call, each.tensor)],
            "written": [each for each in operands if each.tensor in op.outputs],
        }


@dataclass(frozen=True)
class RowConfig(Config):
    row_threads: int  # in each of the CTAs that share a row
    ctas: int = 1
    teams: int = 0  # where rows are summed: at most this many partial sums


@dataclass(eq=False, kw_only=True)
class RowKernel(Skeleton):
    """A team of threads reduces a row, and then maps it."""

    config_type = RowConfig

    steps: tuple[str, ...] = ("enqueue_rows",)
    registers: float = 1  # that a value of the row takes, with all that is kept beside it
    sums_rows: bool = False

    def candidates(self, problem: Any, gpu: Gpu) -> list[RowConfig]:
        # Many rows want several loads in flight per thread; few rows want many threads.
        vectors = max(problem.cols // problem.vector, 1)
        share = 1 if problem.rows <= gpu.sms else max(32 / problem.vector / min(self.registers, 2), 1)

        def cost(config: RowConfig) -> float:
            misfit = abs(math.log2(vectors / (config.row_threads * config.ctas) / share))
            if config.ctas > 1 and problem.rows > gpu.sms:
                # Several small CTAs on an SM overlap loads and stores. Those that sum rows do so by themselves.
                misfit += 0.1 * config.ctas if self.sums_rows else 1.1 * math.log2(config.row_threads / 256)
            is_alone = config.row_threads == 1024  # on its SM, so that nothing overlaps its loads and stores
            misfit += is_alone * (1.2 if problem.rows > gpu.sms and not self.sums_rows else 0.6)
            return misfit + 1.5 * (config.ctas > 1) + 3 * rereads(config)

        def rereads(config: RowConfig) -> bool:
            return not self._keeps_row(problem, config)

        shapes = [RowConfig(threads) for threads in _POWERS_OF_TWO]
        if problem.arch in WITH_CLUSTERS:
            shapes += [RowConfig(threads, ctas) for threads in (256, 512, 1024) for ctas in (2, 4, 8)]
        ranked = sorted((each for each in shapes if each.row_threads * each.ctas < 2 * vectors), key=cost)
        chosen = ranked[:5] + [each for each in ranked[5:] if rereads(each) and each.row_threads == 1024][:1]
        if not self.sums_rows:
            return chosen
        return [
            replace(each, teams=max(gpu.sms * threads // (each.row_threads * each.ctas), 1))
            for each in chosen[:4]
            for threads in self._resident_threads(problem, each)
        ]

    def _resident_threads(self, problem: Any, config: RowConfig) -> list[int]:
        """Two guesses at what an SM holds. Teams beyond that would wait for a second round."""
        block = max(config.row_threads, 128)
        blocks = max(int(_SM_REGISTERS / (24 + min(self._row_registers(problem, config), 80)) / block), 1)
        return [blocks * block, (blocks + 1) * block]

    def config_refusal(self, problem: Any, config: RowConfig) -> str | None:
        if config.row_threads not in _POWERS_OF_TWO or config.ctas not in (1, 2, 4, 8):
            return "row_threads must be a power of two up to 1024, and ctas 1, 2, 4 or 8"
        if config.ctas > 1 and (problem.arch not in WITH_CLUSTERS or config.row_threads <= 32):
            return f"CTAs share a row only on {', '.join(WITH_CLUSTERS)}, and with more than 32 row_threads"
        if self.sums_rows != (config.teams > 0) or config.teams > 2**20:
            return "teams must be from 1 to 1048576" if self.sums_rows else "teams is for the norms' backward passes"
        return None

    def context(self, problem: Any, config: RowConfig) -> dict[str, Any]:
        keeps_row = self._keeps_row(problem, config)
        is_narrow = TYPES[problem.dtype].dtype.itemsize == 2 and problem.vector > 1
        cluster_keeps_narrow_row = keeps_row and is_narrow and config.ctas > 1
        stays_packed = cluster_keeps_narrow_row and not self.sums_rows
        resident_blocks = None
        if stays_packed and config.row_threads == 256:
            resident_blocks = 3
        elif self.sums_rows and keeps_row and self._row_registers(problem, config) > 64:
            # Left to itself, ptxas spills a word of such a row to fit one more CTA than the teams are counted for.
            resident_blocks = math.ceil(512 / (128 if config.row_threads <= 32 else config.row_threads))
        return {
            **super().context(problem, config),
            "resident_blocks": resident_blocks,
            "stays_packed": stays_packed,
            "loads_ahead": cluster_keeps_narrow_row and config.row_threads == 512,
            "keeps_row": keeps_row,
            "in_warp": config.row_threads <= 32,
            "in_cluster": config.ctas > 1,
        }

    def _row_registers(self, problem: Any, config: RowConfig) -> float:
        slots = math.ceil(problem.cols / problem.vector / (config.row_threads * config.ctas))
        return slots * problem.vector * self.registers

    def _keeps_row(self, problem: Any, config: RowConfig) -> bool:
        return self._row_registers(problem, config) <= (32 if config.row_threads == 1024 else 80)
