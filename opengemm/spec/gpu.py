"""Architectures, and the facts about a GPU that tuning depends on."""

import functools
import re
from dataclasses import dataclass

import torch

# Architectures whose kernels use instructions of that one chip, which only the "a" target has.
_ARCH_SPECIFIC = (90, 100, 103)
SM120_ARCHS = ("sm_120", "sm_121")
_BY_PRODUCT = {
    "a100": "80",
    "hopper": "90",
    "h100": "90",
    "h200": "90",
    "blackwell": "100",
    "b200": "100",
    "b300": "103",
}
_TYPICAL_SMS = {"sm_86": 82, "sm_89": 128, "sm_90a": 132, "sm_100a": 148, "sm_103a": 148, "sm_120": 170}
# The most shared memory that one CTA can have.
SHARED_KIB = {
    "sm_80": 163,
    "sm_86": 99,
    "sm_87": 163,
    "sm_88": 99,
    "sm_89": 99,
    "sm_90a": 227,
    "sm_100a": 227,
    "sm_103a": 227,
    "sm_110": 227,
    "sm_120": 99,
    "sm_121": 99,
}


@dataclass(frozen=True)
class Gpu:
    name: str
    arch: str
    sms: int


def parse_arch(text: object) -> str:
    """Takes sm_90a, sm_90, sm90, 90, 9.0 or H100."""
    spelling = str(text).strip().lower()
    match = re.fullmatch(r"(?:sm|compute)?_?(\d{1,2})\.?(\d)a?", _BY_PRODUCT.get(spelling, spelling))
    if match is None:
        raise ValueError(f"arch={text!r} is not a GPU architecture; write it like 'sm_90a'")
    number = int(match[1] + match[2])
    return f"sm_{number}a" if number in _ARCH_SPECIFIC else f"sm_{number}"


def arch_number(arch: str) -> int:
    """90 for sm_90a."""
    return int(arch.removeprefix("sm_").removesuffix("a"))


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    properties = torch.cuda.get_device_properties(device)
    return Gpu(properties.name, parse_arch(f"{properties.major}.{properties.minor}"), properties.multi_processor_count)


def local_device() -> torch.device | None:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else None


def typical_gpu(arch: str) -> Gpu:
    """Stands in when generating for a GPU that is not here. Kernels read the true SM count when they launch."""
    return Gpu(f"any {arch}", arch, _TYPICAL_SMS.get(arch, 108))
