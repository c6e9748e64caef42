"""Says which step of a function cannot become a kernel, and where the user wrote it."""

import linecache
import sys
import sysconfig
from pathlib import Path
from types import FrameType

import torch

_PACKAGES = tuple(f"{Path(file).parent}/" for file in (torch.__file__, Path(__file__).parent))
_STANDARD, _INSTALLED = sysconfig.get_path("stdlib"), ("site-packages", "dist-packages")


class FuseError(NotImplementedError):
    """`og.fuse` cannot generate a step of the function."""


class Unsupported(Exception):
    """Why a step cannot be generated. The tracer adds its name and its line."""


def is_library_file(name: str) -> bool:
    is_standard = name.startswith((_STANDARD, "<frozen")) and not any(folder in name for folder in _INSTALLED)
    return is_standard or name.startswith(_PACKAGES)


def users_frame() -> FrameType | None:
    """The innermost that is neither torch's nor ours."""
    frame: FrameType | None = sys._getframe(1)
    while frame and is_library_file(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def place_of(frame: FrameType | None) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""


def refusal(step: str, reason: object, place: str) -> FuseError:
    file, _, line = place.rpartition(":")
    source = linecache.getline(file, int(line)).strip() if line.isdigit() else ""
    where = f'\n  File "{file}", line {line}' * bool(place) + f"\n    {source}" * bool(source)
    return FuseError(f"og.fuse cannot generate {step}: {reason}{where}")
