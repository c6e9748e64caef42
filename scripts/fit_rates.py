#!/usr/bin/env python3
"""Makes a table of rates from the microbenchmarks that measure_for_estimates.py ran. It reads no kernel's time."""

import argparse
import json
import math
from pathlib import Path
from typing import Any

import numpy as np
from microbenchmarks import CHAINS, UNROLLED

_UNITS = "single half logic multiply special pack convert double float_division integer_division warp_mma shuffle"
_LAP = 50  # cycles of a lap's own instructions, around a TMA copy
_ADDRESS_STEPS = 5  # dependent instructions from one load of a chase to the next
_BOX_BYTES, _MMA_CYCLES = 128 * 128, 64  # of the usual box, and of the usual wgmma


class Measured:
    def __init__(self, benchmarks: dict[str, Any]) -> None:
        if failed := [name for name, result in benchmarks.items() if isinstance(result, str)]:
            raise SystemExit(f"these microbenchmarks failed: {', '.join(failed)}")
        self.all = benchmarks

    def lap(self, name: str) -> float:
        return float(self.all[name]["cycles"][0] / self.all[name]["laps"])

    def mma(self, name: str) -> float:
        """The cycles of the first warpgroup that multiplies."""
        return float(self.all[f"wgmma {name}"]["cycles"][1])

    def latency(self, name: str) -> int:
        return int(self.lap(f"{name} latency") / UNROLLED)  # the rest is the loop's

    def interval(self, name: str) -> float:
        return round(2 * self.lap(f"{name} interval") / (UNROLLED * CHAINS * 4)) / 2  # a scheduler has four warps

    def us(self, name: str) -> float:
        return float(self.all[name]["us"])

    def tma_tbps(self, name: str) -> float:
        job = self.all[f"tma {name}"]
        return float(job["blocks"] * job["laps"] * job["boxes"] * _BOX_BYTES / job["us"] / 1e6)


def _instructions(m: Measured) -> dict[str, Any]:
    step, wake = m.latency("single"), m.lap("ping-pong") / 2
    return {name: [m.latency(name), m.interval(name)] for name in _UNITS.split()} | {
        "branch": m.lap("single latency") - (UNROLLED - 1) * step - 1,
        "phase_test": m.lap("passed wait") - 2,
        "phase_wake": wake - 4 * step,
        "remote": m.lap("ping-pong remote") / 2 - wake,
        "named_barrier": m.latency("barrier"),
        "cluster_barrier": m.latency("cluster_barrier"),
        "proxy_fence": m.latency("proxy_fence") - m.interval("shared"),
        "fence": m.latency("fence"),
        "shared_latency": m.latency("shared") - 1,
        "shared_interval": m.interval("shared"),
    }


def _memory(m: Measured, dram_tbps: float) -> dict[str, float]:
    l1, l2, dram = (m.lap(f"chase {place}") - _ADDRESS_STEPS * m.latency("single") for place in ("l1", "l2", "dram"))
    alone, load = m.lap("tma dram one sm 128x1x1"), m.tma_tbps("dram by 2") / dram_tbps
    slower_from_dram = alone - m.lap("tma l2 one sm 128x1x1")
    loads_alone, beside = m.lap("tma l2 one sm 128x2x4"), m.all["wgmma n64 beside loads"]
    lost, for_cycles = beside["cycles"][0] - loads_alone * beside["laps"], beside["cycles"][1]
    return {
        "l1_latency": l1,
        "l2_latency": l2,
        "dram_latency": dram,
        "dram_spread": (slower_from_dram - (dram - l2) + _BOX_BYTES / 128) / math.log2(128),
        "dram_queueing": (2 * m.lap("tma dram by 2") - alone) * (1 - load) / load,
        "sm_read_bytes": 2 * _BOX_BYTES / m.lap("tma l2 shared by 11"),
        "sm_multicast_bytes": 2 * _BOX_BYTES / m.lap("tma multicast, all"),
        "sm_write_bytes": _BOX_BYTES / m.lap("tma store one sm 128x8"),
        "sm_read_line": m.lap("read one sm, stride 128") / 1024,
        "sm_write_line": m.lap("write one sm, stride 128") / 1024,
        "tma_issue": m.lap("tma l2 one sm 8x16x8") / 16 - _LAP / 2,
        "tma_latency": m.lap("tma l2 one sm 8x1x1") - l2 - _LAP,
        "tma_store": m.lap("tma store one sm 16x8") - _LAP,
        "tma_shared_share": lost / (for_cycles / loads_alone * 2 * _BOX_BYTES / 128),
    }


def _mmas(m: Measured, branch: float) -> dict[str, float]:
    count = 8 * m.all["wgmma n128 by 2"]["products"]
    crowded = m.all["wgmma n128 beside arithmetic"]
    alone, beside = (
        m.all[name]["cycles"][0] / 64 / m.all[name]["arithmetic"] for name in ("arithmetic", "arithmetic beside n128")
    )
    return {
        "mma_column": round(m.mma("n256 by 2") / count / 256, 2),
        "mma_least": m.mma("registers_n8 by 2") / count,
        "mma_latency": m.mma("n128 latency") / m.all["wgmma n128 latency"]["laps"] - _MMA_CYCLES - branch,
        "mma_queue": round(31 - (m.mma("n256 burst 32") - m.mma("n256 burst 1")) / (2 * _MMA_CYCLES)),
        "beside_mma": beside - alone,
        "mma_delay": beside * (1 - m.mma("n128 by 2") / crowded["cycles"][1]),
    }


def _power(m: Measured, top_ghz: float, dram_tbps: float, l2_tbps: float) -> dict[str, float]:
    """Least squares over the runs with at least 60 % of the tensor cores' rate. In the others, all SMs pulse together,
    which slows the clock for another reason than power. Arithmetic holds the MMAs up, and so has no steady load."""
    loads, periods = [], []
    for name, run in m.all.items():
        if name.startswith("power") and run.get("products") and run["period"] < 2048 and not run.get("arithmetic"):
            lap = max(run["cycles"]) / run["laps"]
            tbps = run["blocks"] * run.get("boxes", 0) * _BOX_BYTES / lap * top_ghz / 1000
            loads.append([1, 16 * _MMA_CYCLES / lap, tbps / l2_tbps, tbps / dram_tbps * name.endswith("dram")])
            periods.append(1000 * run["us"] / max(run["cycles"]))
    factors = np.linalg.lstsq(np.array(loads), np.array(periods), rcond=None)[0]
    return dict(zip(("base", "tensor", "l2", "dram"), factors, strict=True))


def table_from(document: dict[str, Any]) -> dict[str, Any]:
    m = Measured(document["benchmarks"])
    launch_us, dependent_us = m.us("launch plain"), m.us("launch dependent")
    top_ghz = (
        m.all["launch plain, small and long"]["period"] / (m.us("launch plain, small and long") - launch_us) / 1000
    )
    dram_tbps = m.all["read dram"]["bytes"] / m.us("read dram") / 1e6
    l2_tbps = m.tma_tbps("l2 shared by 1")
    instructions = _instructions(m)

    def each_cta(name: str) -> float:
        return (
            (m.us(f"launch {name}") - launch_us)
            * top_ghz
            * 1000
            * document["env"]["sms"]
            / m.all[f"launch {name}"]["blocks"]
        )

    table = {
        "gpu": document["env"]["gpu"].removeprefix("NVIDIA "),
        "usable_sms": list(document["usable_sms"].values()),
        "top_ghz": top_ghz,
        "power": _power(m, top_ghz, dram_tbps, l2_tbps),
        "dram_tbps": dram_tbps,
        "dram_copy_tbps": 2 * m.all["copy dram"]["bytes"] / m.us("copy dram") / 1e6,
        "l2_read_tbps": l2_tbps,
        "l2_write_tbps": m.tma_tbps("store l2"),
        "launch_us": launch_us,
        "dependent_launch_us": dependent_us,
        "cluster_launch_us": m.us("launch cluster") - dependent_us,
        "sm": {
            **instructions,
            **_memory(m, dram_tbps),
            **_mmas(m, instructions["branch"]),
            "cta_interval": each_cta("plain, many"),
            "dependent_cta_interval": each_cta("dependent, many"),
            "cta_start": each_cta("dependent, in turn") - m.all["launch dependent, in turn"]["period"] - _LAP,
        },
    }
    return dict(json.loads(json.dumps(table), parse_float=lambda text: float(f"{float(text):.3g}")))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measured", type=Path, help="the JSON file")
    parser.add_argument("table", type=Path, help="the JSON file to write")
    arguments = parser.parse_args()
    arguments.table.write_text(json.dumps(table_from(json.loads(arguments.measured.read_text())), indent=1) + "\n")
