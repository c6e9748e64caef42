"""The GPUs that have a table."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from opengemm.estimate.rates import Power, SmRates, Table, Unit


def _read(name: str, basis: str) -> Table:
    """As scripts/fit_rates.py writes it."""
    table = json.loads(Path(__file__).with_name(name).read_text())
    rates: dict[str, Any] = {
        name: Unit(*rate) if isinstance(rate, list) else rate for name, rate in table["sm"].items()
    }
    parts = {"usable_sms": tuple(table["usable_sms"]), "power": Power(**table["power"]), "sm": SmRates(**rates)}
    return Table(**table | parts, basis=basis)


H200 = _read("h200.json", "The rates are those of microbenchmarks on an H200.")

_L2_GAIN = 16.8 / H200.l2_read_tbps  # Chips and Cheese measured so many TB/s, over both dies
# Each number that is not given here is Hopper's, also those of power.
B200 = dataclasses.replace(
    H200,
    gpu="B200",
    basis="No B200 has confirmed them: the rates are published figures, and Hopper's or guesses where there are none.",
    usable_sms=(148, 148, *(148 * sms // 132 for sms in H200.usable_sms[2:])),
    l2_read_tbps=_L2_GAIN * H200.l2_read_tbps,
    l2_write_tbps=_L2_GAIN * H200.l2_write_tbps,
    # SemiAnalysis's microbench-blackwell has TMA's rate from DRAM, and the times of tcgen05.mma.
    dram_tbps=7.1,
    dram_copy_tbps=7.1 * H200.dram_copy_tbps / H200.dram_tbps,
    sm=dataclasses.replace(
        H200.sm,
        mma_latency=136,
        mma_pair_latency=165,
        beside_mma=0,  # the sums are not in registers
        mma_delay=0,
        # Guesses. A copy of scales takes twice as long as reading them, and a quarter of the lanes gives 64 bytes.
        tensor_copy=8,
        tensor_latency=H200.sm.shared_latency,
        tensor_register=2,
    ),
)
TABLES = {"sm_90a": H200, "sm_100a": B200, "sm_103a": B200}


def table_for(arch: str) -> Table:
    if arch not in TABLES:
        raise NotImplementedError(f"there is no table of rates for {arch}, only for {', '.join(TABLES)}")
    return TABLES[arch]
