"""The kernel for traced steps that follow no product: teams of threads that take rows, or parts of rows."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from opengemm.expr.graph import in_order
from opengemm.expr.sizes import factor_of, value_of
from opengemm.expr.text import TYPE_NAMES
from opengemm.ops.declared.kernels import BEFORE_HOPPER, WITH_CLUSTERS, Skeleton
from opengemm.ops.fused.accesses import best_vector, loaded_runs
from opengemm.ops.fused.body import Body
from opengemm.ops.fused.code import Code, includes
from opengemm.ops.fused.generated import EXAMPLE_NUMBER, Stage
from opengemm.spec.gpu import Gpu
from opengemm.spec.kernel import Config, Kernel
from opengemm.spec.problem import BUCKETS, Call, Problem, bucket

_POWERS_OF_TWO = tuple(2**exponent for exponent in range(11))
_SM_REGISTERS, _SM_THREADS = 65536, 2048
_OTHER_REGISTERS = 32  # beside those that hold the row
_BYTES_IN_FLIGHT = 64  # that a thread should load at once, where there are rows enough
_MOST_LONE_THREADS = 2048
_MOST_LOADED_AT_ONCE = 8  # slots
_MOST_UNPACKED = 32  # registers of a kept row, beyond which it has to stay packed


@dataclass(frozen=True)
class RowsProblem(Problem):
    steps: str  # the fingerprint of its body
    rows: int  # the bucket


@dataclass(frozen=True)
class RowsConfig(Config):
    row_threads: int  # in each of the CTAs that share a row
    slots: int = 0  # where no row is reduced: the vectors that a thread takes of a row
    ctas: int = 1
    teams: int = 0  # where rows are folded: about so many partial results


class RowsKernel(Kernel[RowsProblem, RowsConfig]):
    name = "fused.rows"
    archs = Skeleton.archs
    revision = 1
    config_type = RowsConfig

    def __init__(self, body: Body) -> None:
        self._body, self._vector, self._reduces = body, best_vector(body), bool(body.of_kind("across"))
        self._vectors = max(body.widths, default=1) // self._vector or 1
        self._has_later_pass = any(
            node.op == "across" for node in in_order(arg for each in body.nodes if each.shape for arg in each.args)
        )
        runs = [run for run in loaded_runs(body, self._vector) if run.is_by_row]
        # Of one slot, in the widest pass.
        shares = [(run, run.cols / body.widths[-1]) for run in runs]
        self._packed = sum(run.registers(self._vector) * share for run, share in shares)
        self._unpacked = sum(run.length(self._vector) * share for run, share in shares)
        self._totals = sum(self._vector * fold.cols / body.widths[-1] for fold in body.folds if fold.cols > 1)

    def candidates(self, problem: RowsProblem, gpu: Gpu) -> list[RowsConfig]:
        legal = (
            each
            for each in self._shapes(problem)
            if each.row_threads * each.ctas * max(each.slots, 1) < 2 * self._vectors
        )
        ranked = sorted(legal, key=lambda config: self._cost(problem, config, gpu))
        if not self._body.folds:
            rereading = [each for each in ranked[6:] if not self._keeps(each) and each.row_threads >= 512 * each.ctas]
            return ranked[:6] + rereading[:2]
        ranked = ranked[:4]
        return [replace(each, teams=teams) for each in ranked for teams in self._team_counts(problem, each, gpu)]

    def _shapes(self, problem: RowsProblem) -> Iterator[RowsConfig]:
        if not self._reduces:
            yield from (RowsConfig(threads, slots) for threads in _POWERS_OF_TWO[:9] for slots in (1, 2, 4, 8))
            return
        yield from map(RowsConfig, _POWERS_OF_TWO)
        if problem.arch in WITH_CLUSTERS:
            yield from (RowsConfig(threads, ctas=ctas) for threads in (256, 512, 1024) for ctas in (2, 4, 8))

    def _cost(self, problem: RowsProblem, config: RowsConfig, gpu: Gpu) -> float:
        """Many rows want several loads in flight for each thread; few rows want many threads."""
        team, slots = config.row_threads * config.ctas, self._slots(config)
        wanted = max(_BYTES_IN_FLIGHT / (1 if self._reduces else 2) / max(4 * self._packed, 2), 1)
        wanted = min(wanted, max(problem.rows * self._vectors / (gpu.sms * _SM_THREADS / 2), 1))
        if self._streams(config) and problem.rows >= 8 * gpu.sms:
            slots, wanted = 1, 2 ** abs(math.log2(config.row_threads / 256))  # a loop has its own loads in flight
        idle = 1 - self._vectors / (team * self._slots(config) * self._parts(config))
        cost = abs(math.log2(slots / wanted)) + 2 * idle + 3 * (self._has_later_pass and not self._keeps(config))
        cost += 4 * (team * self._vector < min(self._vectors * self._vector, 64))  # it would leave sectors half used
        if not self._reduces:
            return cost + 0.1 * abs(math.log2(config.row_threads / 128))
        if problem.rows <= gpu.sms or not (config.ctas > 1 or self._has_later_pass):
            return cost + 1.5 * (config.ctas > 1) + 0.6 * (config.row_threads == 1024)
        # Several small CTAs on an SM overlap loads and stores. Each further CTA of a row adds a wait.
        cost += 1.1 * max(math.log2(config.row_threads / 256), 0) + (slots > _MOST_LOADED_AT_ONCE)
        return cost + math.log2(config.ctas) ** 1.5

    def _team_counts(self, problem: RowsProblem, config: RowsConfig, gpu: Gpu) -> list[int]:
        """About as many as the GPU holds at once, and fewer, which leave less to fold."""
        team = config.row_threads * config.ctas
        threads = min(_SM_REGISTERS / (self._registers(config) + _OTHER_REGISTERS), _SM_THREADS * 3 / 4)
        most = gpu.sms * max(int(threads // max(config.row_threads, 128)), 1) * max(config.row_threads, 128) // team
        if team == 1 and problem.rows < BUCKETS[-1]:
            most = min(most, _MOST_LONE_THREADS)
        return list(dict.fromkeys(max(most // share, gpu.sms // config.ctas) for share in (1, 2)))

    def _fold_cols(self, config: RowsConfig) -> int:
        """Of a block of 256 threads, each of which should have only a few partial results to add."""
        runs = config.teams / factor_of(self._body.period) / self._parts(config)
        width = factor_of(self._body.period) * max((fold.cols for fold in self._body.folds), default=1)
        return max(cols for cols in _POWERS_OF_TWO[:5] if cols == 1 or (runs * cols <= 256 * 24 and cols < 2 * width))

    def _slots(self, config: RowsConfig) -> int:
        return config.slots or math.ceil(self._vectors / (config.row_threads * config.ctas))

    def _parts(self, config: RowsConfig) -> int:
        return math.ceil(self._vectors / (config.row_threads * config.ctas * self._slots(config)))

    def _hides(self, config: RowsConfig) -> bool:
        return self._reduces and self._slots(config) * self._unpacked > _MOST_UNPACKED

    def _registers(self, config: RowsConfig) -> float:
        row = self._unpacked if self._reduces and not self._hides(config) else self._packed
        return self._slots(config) * (row + self._totals + self._packed * bool(self._body.folds))

    def _streams(self, config: RowsConfig) -> bool:
        """A long row that is needed only once."""
        return (
            self._reduces
            and not (self._has_later_pass or self._body.folds)
            and self._slots(config) > _MOST_LOADED_AT_ONCE
        )

    def _keeps(self, config: RowsConfig) -> bool:
        return not self._streams(config) and self._registers(config) <= {1024: 32, 512: 80}.get(config.row_threads, 128)

    def _resident_blocks(self, config: RowsConfig) -> int | None:
        """Left to itself, ptxas saves registers on a long kept row by putting off its loads."""
        if self._body.folds:
            return 1
        registers = self._registers(config)
        if not (self._has_later_pass and self._keeps(config) and registers >= _MOST_UNPACKED and config.ctas > 1):
            return None
        return max(int(_SM_REGISTERS / config.row_threads / (registers + 1.5 * _OTHER_REGISTERS)), 1)

    def config_refusal(self, problem: RowsProblem, config: RowsConfig) -> str | None:
        if config.row_threads not in _POWERS_OF_TWO or config.ctas not in (1, 2, 4, 8):
            return "row_threads must be a power of two up to 1024, and ctas 1, 2, 4 or 8"
        if config.ctas > 1 and (problem.arch not in WITH_CLUSTERS or config.row_threads <= 32 or not self._reduces):
            return f"CTAs share a row only to reduce it, on {', '.join(WITH_CLUSTERS)}, with more than 32 row_threads"
        if config.slots not in ((0,) if self._reduces else range(1, 17)):
            return "slots must be from 1 to 16 where no row is reduced, and else 0"
        if bool(self._body.folds) != (config.teams > 0) or config.teams > 2**20:
            return "teams must be from 1 to 1048576 where rows are folded, and else 0"
        return None

    def needs_workspace(self, problem: RowsProblem, config: RowsConfig) -> bool:
        return bool(self._body.folds)

    def template(self, problem: RowsProblem, config: RowsConfig) -> str:
        return "fused/rows.cu.j2"

    def context(self, problem: RowsProblem, config: RowsConfig) -> dict[str, Any]:
        body, keeps = self._body, self._keeps(config)
        code = Code(body, self._vector, lambda run: keeps and run.is_by_row, keeps and self._hides(config)).context()
        return {
            "purpose": f"Rows of {max(body.widths, default=1)}, for {problem.arch}.",
            "includes": includes(code),
            "code": code,
            "title": body.title,
            "steps": body.summary,
            "is_epilogue": False,
            "keeps_row": keeps,
            "parts": self._parts(config),
            "slots": self._slots(config),
            "fold_cols": self._fold_cols(config),
            "in_warp": config.row_threads <= 32,
            "in_cluster": config.ctas > 1,
            "resident_blocks": self._resident_blocks(config),
            "dependent_launch": problem.arch not in BEFORE_HOPPER,
        }


class RowsOp(Stage[RowsProblem]):
    name = "fused_rows"
    problem_type = RowsProblem

    def __init__(self, body: Body, arch: str, symbols: Mapping[str, int]) -> None:
        rows, dtype = value_of(body.space.rows, symbols), TYPE_NAMES[body.written[0].dtype]
        sizes = {"row_count": rows, **{name: symbols[name] for name in body.symbols}}
        numbers = {number.name: EXAMPLE_NUMBER for number in body.numbers}
        super().__init__(body, symbols, Call(RowsProblem(arch, dtype, body.fingerprint, bucket(rows)), sizes, numbers))
        self.kernels = (RowsKernel(body),)

    def in_other_buckets(self, problem: RowsProblem) -> list[RowsProblem]:
        return [replace(problem, rows=rows) for rows in BUCKETS]

    def has_work(self, call: Call[RowsProblem]) -> bool:
        return not self.has_empty_outputs(call)

    def flops(self, call: Call[RowsProblem]) -> int:
        return math.prod(self.shape_of(call))
