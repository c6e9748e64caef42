"""The knobs of the decode kernel, and its template's values."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

from opengemm.ops.attention.flash_kernels import tensor_core_values
from opengemm.ops.declared.kernels import Skeleton
from opengemm.spec.gpu import SHARED_KIB, Gpu
from opengemm.spec.kernel import Config

_SM_WARPS = 12  # that registers leave room for
# Keys a step, stages and rounds of CTAs, the best first. The first leaves too few CTAs for MLA's wide rows.
_SETTINGS = ((32, 3, 1), (32, 2, 1), (16, 3, 1), (16, 2, 1), (16, 4, 1), (16, 3, 3))


@dataclass(frozen=True)
class DecodeConfig(Config):
    key_step: int
    stages: int
    ctas: int  # the keys are split until there are about this many


class Cut(NamedTuple):
    """How a CTA's warps share the columns."""

    key_dim: int
    value_dim: int
    warps: int
    key_slice: int
    value_slice: int


@dataclass(eq=False)
class DecodeKernel(Skeleton):
    config_type = DecodeConfig

    _: KW_ONLY
    workspace: bool = True
    latent: bool = False
    paged: bool = True

    def candidates(self, problem: Any, gpu: Gpu) -> list[DecodeConfig]:
        configs = []
        for step, stages, rounds in _SETTINGS[self.latent :]:
            # An SM has 1 KiB more than a CTA can, and takes that much for each CTA.
            resident = (SHARED_KIB[problem.arch] + 1) * 1024 // (self._shared_bytes(problem, step, stages) + 1024)
            if resident:
                ctas = gpu.sms * min(resident, _SM_WARPS // self._cut(problem).warps) * rounds
                configs.append(DecodeConfig(step, stages, ctas))
        return configs

    def config_refusal(self, problem: Any, config: DecodeConfig) -> str | None:
        if config.key_step not in (16, 32) or config.stages not in range(2, 9) or not 1 <= config.ctas <= 2**20:
            return "key_step must be 16 or 32, stages from 2 to 8, and ctas from 1 to 1048576"
        if (size := self._shared_bytes(problem, config.key_step, config.stages)) > SHARED_KIB[problem.arch] * 1024:
            return f"it needs {size} bytes of shared memory, and {problem.arch} has {SHARED_KIB[problem.arch]} KiB"
        return None

    def context(self, problem: Any, config: DecodeConfig) -> dict[str, Any]:
        own = {"latent": self.latent, "cut": self._cut(problem), "strips": 1, "paged": self.paged}
        own |= {"windowed": not self.latent and problem.window_size, "capped": not self.latent and problem.softcap}
        return {**super().context(problem, config), **tensor_core_values(problem), **own}

    def _cut(self, problem: Any) -> Cut:
        value_dim = problem.rank if self.latent else problem.value_dim or problem.head_dim
        key_dim = value_dim + problem.rope_dim if self.latent else problem.head_dim
        widest = value_dim if self.latent else key_dim
        warps = 1 if widest <= 128 else 2 if widest <= 256 else 4
        return Cut(key_dim, value_dim, warps, *(16 * math.ceil(dim / 16 / warps) for dim in (key_dim, value_dim)))

    def _shared_bytes(self, problem: Any, step: int, stages: int) -> int:
        cut = self._cut(problem)
        row = (1 if self.latent else 2) * 2 * (cut.warps * cut.key_slice + 8) + 1
        return stages * step * row + (cut.warps > 1) * cut.warps * 16 * step * 4
