"""The microbenchmarks that Hopper's table of rates comes from. Their kernels are in rates.cu.j2."""

import ctypes
import statistics
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import torch

from opengemm.build.loader import load_library
from opengemm.codegen.source import Source
from opengemm.verify.timing import Replay, capture, interleave

UNROLLED, CHAINS = 16, 4
KIB, MIB = 2**10, 2**20
IN_L2, IN_DRAM = 16 * MIB, 1024 * MIB
_WHOLE_SM = 225 * KIB

# %0 to %3 are a chain's registers, %4 is a number that the compiler does not know, and %5 an address in shared memory.
_INSTRUCTIONS = {
    "float": "fma.rn.f32 %0, %0, %4, %4",
    "half": "fma.rn.bf16x2 %0, %0, %4, %4",
    "logic": "prmt.b32 %0, %0, %4, %0",
    "compare": "max.f32 %0, %0, %4; min.f32 %0, %0, %1",
    "multiply": "mad.lo.u32 %0, %0, %0, %4",
    "special": "ex2.approx.ftz.f32 %0, %0",
    "pack": "cvt.rn.bf16x2.f32 %0, %0, %4",
    "convert": "cvt.rzi.s32.f32 %0, %0",
    "double": ".reg .f64 d; mov.b64 d, {%0, %1}; fma.rn.f64 d, d, d, d; mov.b64 {%0, %1}, d",
    "float_division": "div.rn.f32 %0, %0, %4",
    "integer_division": "div.u32 %0, %4, %0; or.b32 %0, %0, %1",
    "shuffle": "shfl.sync.bfly.b32 %0, %0, 1, 31, -1",
    "shared": "ld.volatile.shared.u32 %0, [%0]",
    "warp_mma": "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %4, %4, %4}, {%4, %4}, "
    "{%0, %1, %2, %3}",
    "barrier": "bar.sync 0",
    "cluster_barrier": "barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned",
    "proxy_fence": "st.volatile.shared.u32 [%5], %0; fence.proxy.async.shared::cta",
    "fence": "fence.acq_rel.gpu",
}
# N, the rest of the opcode, and whether A is in registers.
_BF16 = "k16.f32.bf16.bf16"
_PRODUCTS = {f"n{n}": (n, _BF16, False) for n in (8, 32, 64, 128, 256)} | {
    "registers_n8": (8, _BF16, True),
    "registers_n128": (128, _BF16, True),
    "fp8_n128": (128, "k32.f32.e4m3.e4m3", False),
}


class Job(ctypes.Structure):
    """As rates.cu.j2 lays it out."""

    _NUMBERS = (
        "blocks threads shared_bytes cluster is_dependent laps bytes stride box_rows stages boxes products period"
    )
    _fields_ = tuple((name, ctypes.c_int64) for name in f"{_NUMBERS} stores sharers burst memory cycles".split())


class Benchmark(NamedTuple):
    kernel: str
    job: dict[str, int]
    windows: int = 0  # of 4 ms in which it is timed; with none, it only counts cycles
    launches: int = 1  # in a graph, each on further memory


def source() -> Source:
    syntax = jinja2.Environment("<%", "%>", "${", "}", line_statement_prefix="//%")  # PTX is full of "{%"
    template = syntax.from_string(Path(__file__).with_name("rates.cu.j2").read_text())
    text = template.render(instructions=_INSTRUCTIONS, products=_PRODUCTS, unrolled=UNROLLED, chains=CHAINS)
    return Source(text, "sm_90a", name="rates.cu")


def benchmarks(sms: int) -> dict[str, Benchmark]:
    return {**_of_one_sm(), **_of_launches(sms), **_of_memory(sms), **_of_power(sms)}


def _mix(product: str = "n128", windows: int = 0, **job: int) -> Benchmark:
    usual = {"blocks": 1, "threads": 384, "shared_bytes": _WHOLE_SM, "laps": 1024, "bytes": IN_L2, "box_rows": 128}
    return Benchmark(f"mix_{product}", {**usual, "stages": 8, **job}, windows)


def _of_one_sm() -> dict[str, Benchmark]:
    warp, found = {"blocks": 1, "threads": 32, "laps": 256}, {}
    for name in _INSTRUCTIONS:
        place = {"barrier": {"threads": 256}, "cluster_barrier": {"blocks": 2, "cluster": 2}}.get(name, {})
        found[f"{name} latency"] = Benchmark(f"{name}_latency", {**warp, **place})
        found[f"{name} interval"] = Benchmark(f"{name}_interval", {**warp, **place, "threads": 512})
    found |= {name: Benchmark(name, {**warp, "laps": 4096}) for name in ("loop", "passed_wait")}
    found["ping_pong"] = Benchmark("ping_pong", {**warp, "threads": 64, "cluster": 1})
    found["ping_pong remote"] = Benchmark("ping_pong", {**warp, "blocks": 2, "cluster": 2})
    chase = {**warp, "laps": 2048}
    found["chase l1"] = Benchmark("chase_l1", {**chase, "bytes": KIB, "stride": 128})
    found["chase l2"] = Benchmark("chase", {**chase, "bytes": IN_L2, "stride": 4224})
    found["chase dram"] = Benchmark("chase", {**chase, "bytes": IN_DRAM, "stride": 4224})
    for name in _PRODUCTS:
        found[f"wgmma {name} latency"] = _mix(name, threads=256, stride=1)
        found |= {f"wgmma {name} by {count}": _mix(name, threads=128 + 128 * count, products=1) for count in (1, 2)}
    for name in ("n256", "registers_n128"):
        found |= {f"wgmma {name} burst {n}": _mix(name, threads=256, laps=0, burst=n) for n in (1, 2, 4, 8, 16, 32, 64)}
    for name in ("n64", "n128"):
        found[f"wgmma {name} beside loads"] = _mix(name, products=1, boxes=3)
    return found


def _of_launches(sms: int) -> dict[str, Benchmark]:
    found = {}
    for size, shared_bytes in {"small": 0, "large": _WHOLE_SM}.items():
        job = {"blocks": sms, "threads": 384 if shared_bytes else 128, "shared_bytes": shared_bytes, "is_dependent": 1}
        kinds = {"plain": {"is_dependent": 0}, "dependent": {}, "cluster": {"cluster": 2}, "store": {"stores": 1}}
        kinds |= {"load": {"stores": 1, "bytes": 1}, "plain store": {"is_dependent": 0, "stores": 1}}
        found |= {f"launch {size} {kind}": Benchmark("launch", job | more, 3, 200) for kind, more in kinds.items()}
        found[f"launch {size} many"] = Benchmark("launch", job | {"blocks": 200 * sms}, 3, 4)
    return found


def _of_memory(sms: int) -> dict[str, Benchmark]:
    found = {}
    for kernel in ("read", "write", "copy"):
        job = {"threads": 256, "laps": 4, "stride": 16, "is_dependent": 0}
        found[f"{kernel} dram"] = Benchmark(kernel, {**job, "bytes": IN_DRAM, "blocks": IN_DRAM // 16384}, 5)
        job |= {"threads": 1024, "laps": 512, "bytes": IN_L2 // 2}
        for stride in (16, 32, 128):
            found[f"{kernel} one sm, stride {stride}"] = Benchmark(kernel, {**job, "blocks": 1, "stride": stride})
        found[f"{kernel} l2"] = Benchmark(kernel, {**job, "blocks": sms}, 3)
    for place, size in {"l2": IN_L2, "dram": IN_DRAM}.items():
        for rows, stages in ((8, 1), (128, 1), (8, 32), (32, 32), (128, 8)):
            found[f"tma {place} one sm {rows}x{stages}"] = _mix(bytes=size, boxes=1, box_rows=rows, stages=stages)
        for rows, stages in ((32, 1), (128, 1), (128, 2), (128, 3), (128, 4), (128, 8), (32, 32)):
            job = {"blocks": sms, "bytes": size, "laps": 448 * 128 // rows, "box_rows": rows, "stages": stages}
            found[f"tma {place} {rows}x{stages}"] = _mix(windows=3, boxes=1, **job)
        found[f"tma store {place}"] = _mix(windows=3, blocks=sms, bytes=size, laps=448, boxes=1, stores=1)
    for sharers in (2, 4, 11, -4, -11, sms):
        found[f"tma l2 shared by {sharers}"] = _mix(windows=3, blocks=sms, laps=1024, boxes=1, sharers=sharers)
    for sharers in (4, -11):
        job = {"blocks": sms, "bytes": IN_DRAM, "laps": 1024, "sharers": sharers}
        found |= {f"tma dram shared by {sharers}, {n}": _mix(windows=3, boxes=1, stages=n, **job) for n in (1, 2, 4, 8)}
    for kernel in ("read", "copy"):
        job = {"threads": 256, "laps": 4, "stride": 16, "bytes": 4 * MIB, "blocks": 4 * MIB // 16384}
        found[f"{kernel} dram, short"] = Benchmark(kernel, job, 3, 200)
    for rows, stages in ((16, 1), (16, 8), (128, 8)):
        found[f"tma store one sm {rows}x{stages}"] = _mix(boxes=1, box_rows=rows, stages=stages, stores=1)
    return found


def _of_power(sms: int) -> dict[str, Benchmark]:
    """Laps of 2048 cycles on the tensor cores or fewer, for as long as a kernel is timed. The clock is what varies."""
    found = {}
    loads = {"none": {}, "l2 3": {"boxes": 3, "sharers": -11}, "l2 6": {"boxes": 6, "sharers": -11}}
    loads |= {f"dram {boxes}": {"bytes": IN_DRAM, "boxes": boxes} for boxes in (1, 2)}
    some = ["none", "l2 6"]
    plan = {"n128": ((1, 2, 3, 4), list(loads)), "fp8_n128": ((2, 4), some), "n256": ((2,), some)}
    for product, (counts, names) in plan.items():
        for count in counts:
            for name in names:
                job = {"blocks": sms, "laps": 400, "period": 2048, "products": count, **loads[name]}
                found[f"power {product} {count} {name}"] = _mix(product, 24, **job)
    return found


class Runner:
    """Lives in a worker, so that a kernel that faults or hangs costs only its own result."""

    def __init__(self) -> None:
        self._library, self._device = load_library(source()), torch.device("cuda")
        # Random, since zeros cost less power. The operands of wgmma come from behind what TMA reads and writes.
        self._memory = torch.empty(IN_DRAM + MIB, dtype=torch.bfloat16, device=self._device)
        self._cycles = torch.zeros(3, dtype=torch.int64, device=self._device)

    def measure(self, benchmark: Benchmark) -> dict[str, Any]:
        kernel, job, windows, launches = benchmark
        self._memory.uniform_(-1, 1)  # which also empties the L2
        if "fp8" in kernel:
            operands = self._memory[job["bytes"] :][: MIB // 2].view(torch.float8_e4m3fn)
            operands.copy_(torch.empty(MIB, device=self._device).uniform_(-1, 1))
        microseconds = None
        if windows:
            offsets: list[Any] = [launch * 8 * MIB for launch in range(launches)]
            replay = Replay(capture(self._device, lambda offset: self._launch(kernel, job, offset), offsets), launches)
            microseconds = interleave(self._device, [replay], windows, 4000)[0]
        else:
            self._launch(kernel, job)
            if job.get("bytes") == IN_DRAM:
                self._memory.uniform_(-1, 1)
            self._launch(kernel, job)
        times = {"us": statistics.median(microseconds), "last_us": microseconds[-1]} if microseconds else {}
        return {**job, **times, "cycles": self._cycles.tolist()[:2]}

    def usable_sms(self, cluster: int) -> int:
        count = ctypes.c_int()
        job = {"blocks": cluster, "threads": 384, "shared_bytes": _WHOLE_SM, "cluster": cluster}
        self._launch("launch", job, clusters=ctypes.byref(count))
        return count.value * cluster

    def _launch(self, kernel: str, job: dict[str, int], offset: int = 0, clusters: Any = None) -> None:
        filled = Job(**job, memory=self._memory.data_ptr() + offset, cycles=self._cycles.data_ptr())
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        if status := self._library.run(kernel.encode(), ctypes.byref(filled), stream, clusters):
            raise RuntimeError(f"{kernel} failed with CUDA error {status}")
