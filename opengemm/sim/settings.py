"""What a user may choose about a simulation."""

from dataclasses import dataclass
from typing import Literal

ARCHITECTURES = (
    "sm_80",
    "sm_86",
    "sm_87",
    "sm_88",
    "sm_89",
    "sm_90a",
    "sm_100a",
    "sm_103a",
    "sm_110",
    "sm_120",
    "sm_121",
)
COMPLETIONS = ("random", "early", "late")


@dataclass(frozen=True)
class Settings:
    """The same settings, source and inputs always give the same run, unless `time_limit` cuts it short."""

    seed: int = 0  # decides the order of warps, of asynchronous completions and of cancelled clusters
    completion: Literal["random", "early", "late"] = "random"  # when asynchronous work signals its end
    sms: int | None = 4  # few, so that small problems wrap every persistent loop; None is the real count
    work_limit: int = 4_000_000_000  # steps in one launch; a step is one simple instruction of one warp
    loop_limit: int = 2**28  # steps that a cluster may run without writing any new part of global memory
    time_limit: float | None = None  # seconds, for all launches of one call
    strict: bool = True  # also enforce the rules of PTX that well-known kernels break without harm

    def __post_init__(self) -> None:
        if not isinstance(self.seed, int):
            raise ValueError(f"seed must be an integer, not {self.seed!r}")
        if self.completion not in COMPLETIONS:
            raise ValueError(f"completion must be one of {', '.join(COMPLETIONS)}, not {self.completion!r}")
        if self.sms is not None and (not isinstance(self.sms, int) or self.sms < 1):
            raise ValueError(f"sms must be a positive integer, or None for the real count, not {self.sms!r}")
        for name, steps in (("work_limit", self.work_limit), ("loop_limit", self.loop_limit)):
            if not isinstance(steps, int) or steps < 1:
                raise ValueError(f"{name} must be a positive integer, not {steps!r}")
        if self.time_limit is not None and not (isinstance(self.time_limit, int | float) and self.time_limit > 0):
            raise ValueError(f"time_limit must be a positive number of seconds, or None, not {self.time_limit!r}")
