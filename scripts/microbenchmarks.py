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
    "single": "fma.rn.f32 %0, %0, %4, %4",
    "half": "fma.rn.bf16x2 %0, %0, %4, %4",
    "logic": "prmt.b32 %0, %0, %4, %0",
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
    _fields_ = tuple(
        (name, ctypes.c_int64) for name in f"{_NUMBERS} stores sharers burst rounds arithmetic memory cycles".split()
    )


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
    found["passed wait"] = Benchmark("passed_wait", {**warp, "laps": 4096})
    found["ping-pong"] = Benchmark("ping_pong", {**warp, "threads": 64, "cluster": 1})
    found["ping-pong remote"] = Benchmark("remote", {**warp, "blocks": 2, "cluster": 2})
    chase = {**warp, "laps": 2048}
    found["chase l1"] = Benchmark("chase_l1", {**chase, "bytes": KIB, "stride": 128})
    found["chase l2"] = Benchmark("chase", {**chase, "bytes": IN_L2, "stride": 4224})
    found["chase dram"] = Benchmark("chase", {**chase, "bytes": IN_DRAM, "stride": 4224})
    for name in _PRODUCTS:
        found[f"wgmma {name} latency"] = _mix(name, threads=256, stride=1)
        for count in (1, 2):
            found[f"wgmma {name} by {count}"] = _mix(name, threads=128 + 128 * count, products=1024, rounds=1)
    for name in ("n256", "registers_n128"):
        found |= {f"wgmma {name} burst {n}": _mix(name, threads=256, burst=n) for n in (1, 2, 4, 8, 16, 32, 64)}
    for name in ("n32", "n64", "n128"):
        found[f"wgmma {name} beside loads"] = _mix(name, products=1024, rounds=1, boxes=2, stages=4, laps=4096)
    found["arithmetic"] = _mix(arithmetic=2048, laps=1)
    for name in ("n128", "registers_n128"):  # in each, one outlasts the other
        found[f"arithmetic beside {name}"] = _mix(name, arithmetic=2048, laps=1, products=2048, rounds=1)
        found[f"wgmma {name} beside arithmetic"] = _mix(name, arithmetic=16384, laps=1, products=1024, rounds=1)
    return found


def _of_launches(sms: int) -> dict[str, Benchmark]:
    job, found = {"blocks": sms, "threads": 128, "is_dependent": 1, "stores": 1}, {}
    whole_sm = {"threads": 384, "shared_bytes": _WHOLE_SM}
    for kind, more in {"plain": {"is_dependent": 0}, "dependent": {}, "cluster": {"cluster": 2}}.items():
        found[f"launch {kind}"] = Benchmark("launch", job | more, 3, 200)
        many = job | more | {"blocks": 200 * sms, "stores": 0}
        found[f"launch {kind}, many"] = Benchmark("launch", many, 3, 4)
        found[f"launch {kind}, in turn"] = Benchmark("launch", many | whole_sm | {"period": 2000}, 3)
        for size, room in {"small": {}, "large": whole_sm}.items():
            found[f"launch {kind}, {size} and long"] = Benchmark("launch", job | more | room | {"period": 4000}, 3, 200)
    return found


def _of_memory(sms: int) -> dict[str, Benchmark]:
    found = {}
    for kernel in ("read", "write", "copy"):
        job = {"threads": 256, "laps": 4, "stride": 16}
        found[f"{kernel} dram"] = Benchmark(kernel, {**job, "bytes": IN_DRAM, "blocks": IN_DRAM // 16384}, 5)
        found[f"{kernel} dram, short"] = Benchmark(kernel, {**job, "bytes": 4 * MIB, "blocks": 256}, 3, 200)
        job |= {"threads": 1024, "laps": 512, "bytes": IN_L2 // 2, "blocks": 1}
        found |= {f"{kernel} one sm, stride {n}": Benchmark(kernel, {**job, "stride": n}) for n in (16, 32, 128)}
    for place, size in {"l2": IN_L2, "dram": IN_DRAM}.items():
        for rows, boxes, stages in ((8, 1, 1), (32, 1, 1), (128, 1, 1), (8, 16, 8), (128, 2, 4)):
            found[f"tma {place} one sm {rows}x{boxes}x{stages}"] = _mix(
                bytes=size, box_rows=rows, boxes=boxes, stages=stages
            )
        job = {"windows": 3, "blocks": sms, "bytes": size, "laps": 448, "boxes": 1}
        found |= {f"tma {place} by {stages}": _mix(stages=stages, **job) for stages in (1, 2, 3, 4, 8)}
        found[f"tma store {place}"] = _mix(stores=1, **job)
        found[f"tma add {place}"] = _mix(stores=2, **job)
        for sharers in (1, 2, 4, 11, -4, -11):
            found[f"tma {place} shared by {sharers}"] = _mix(
                **job | {"laps": 224, "boxes": 2}, stages=4, sharers=sharers
            )
        found |= {f"tma {place} shared, by {n}": _mix(**job, stages=n, sharers=-11) for n in (1, 2, 4)}
    for name, blocks in {"one pair": 2, "all": sms}.items():
        found[f"tma multicast, {name}"] = _mix(windows=3, blocks=blocks, cluster=2, laps=512, boxes=2)
    for rows, stages in ((16, 1), (16, 8), (128, 8)):
        found[f"tma store one sm {rows}x{stages}"] = _mix(boxes=1, box_rows=rows, stages=stages, stores=1)
    return found


def _of_power(sms: int) -> dict[str, Benchmark]:
    """Laps with 1024 cycles on the tensor cores, for as long as a kernel is timed. The clock is what varies."""
    found = {}
    loads = {"no loads": {}, "l2": {"boxes": 3, "stages": 2, "sharers": -11}, "dram": {"boxes": 1, "bytes": IN_DRAM}}
    loads["arithmetic"] = {"arithmetic": 8}
    plan = [("n128", period) for period in (1365, 1024, 2048, 1638, 3072)] + [("fp8_n128", 1024)]
    for product, period in plan:
        for name, load in loads.items():
            job = {"blocks": sms, "laps": 512, "rounds": 512, "period": period, "products": 2, **load}
            found[f"power {product} {period} {name}"] = _mix(product, 24, **job)
    for name, load in list(loads.items())[1:]:
        found[f"power only {name}"] = _mix(windows=24, blocks=sms, laps=512, period=1024, **load)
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
