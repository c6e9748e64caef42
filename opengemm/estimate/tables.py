"""The GPUs that have a table."""

import dataclasses

from opengemm.estimate.rates import Power, SmRates, Table, Unit

H200 = Table(
    "H200",
    "not fitted",
    (132, 132, 117, 120, 110, 102, 105, 120),
    1.98,
    Power(0.47, 0.17, 0.06, 0.15),
    4.65,
    4.09,
    8000,
    2250,
    20e6,
    0.83,
    0.55,
    0.08,
    SmRates(
        Unit(4, 1),
        Unit(6, 1),
        Unit(4, 2),
        Unit(4, 2),
        Unit(17, 8),
        Unit(4, 2),
        Unit(17, 8),
        Unit(8, 2),
        Unit(58, 17.6),
        Unit(130, 30),
        Unit(25, 6.05),
        Unit(24, 4),
        11,
        42,
        60,
        170,
        28,
        76,
        14,
        273,
        23,
        4,
        34,
        281,
        686,
        40,
        180,
        121,
        32,
        1,
        2,
        400,
        10,
        20,
        1,
        100,
        100,
        0.1,
        0.5,
        13,
        65,
        65,
        16,
        8,
        30,
        2,
        317,
        300,
    ),
)

_B200_GHZ = 1.965
# Each number that is not given here is Hopper's.
B200 = dataclasses.replace(
    H200,
    gpu="B200",
    basis="No B200 has confirmed them: its table comes from published figures, and from Hopper's where there are none.",
    usable_sms=(148, 148, *(148 * sms // 132 for sms in H200.usable_sms[2:])),
    top_ghz=_B200_GHZ,
    # SemiAnalysis's microbench-blackwell has TMA's rate from DRAM, and the times of tcgen05.mma.
    dram_tbps=7.1,
    dram_copy_tbps=7.1 * H200.dram_copy_tbps / H200.dram_tbps,
    # Chips and Cheese has L2's rate: 16.8 TB/s over both dies, and 21 TB/s to SMs from their own.
    l2_read_bytes=16_800 / _B200_GHZ,
    l2_write_bytes=16_800 / _B200_GHZ * H200.l2_write_bytes / H200.l2_read_bytes,
    l2_kept_bytes=2 * H200.l2_kept_bytes,
    sm=dataclasses.replace(
        H200.sm,
        sm_read_bytes=21_000 / _B200_GHZ / 148,
        mma_latency=136,
        mma_pair_latency=165,
        # Guesses. A copy of scales takes twice as long as reading them, and a quarter of the lanes gives 64 bytes.
        tensor_copy=8,
        tensor_latency=H200.sm.shared_latency,
        tensor_register=2,
    ),
)
_TABLES = {"sm_90a": H200, "sm_100a": B200, "sm_103a": B200}


def table_for(arch: str) -> Table:
    if arch not in _TABLES:
        raise NotImplementedError(f"there is no table of rates for {arch}, only for {', '.join(_TABLES)}")
    return _TABLES[arch]


def has_table(arch: str) -> bool:
    return arch in _TABLES
