"""A user's own torch function as the truth, for a file that was edited to compute something else."""

import runpy
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch

from opengemm.spec.op import Tensors

_PACKED = (torch.float4_e2m1fn_x2,)


class UserReference(NamedTuple):
    """It holds only names, and loads the function in the process that calls it."""

    path: Path
    name: str

    @classmethod
    def named(cls, text: str) -> "UserReference":
        file, _, name = text.rpartition(":")
        if not file or not name.isidentifier():
            raise ValueError(f"--reference takes a Python file and a function, as in mine.py:product; got {text!r}")
        path = Path(file).expanduser()
        if not path.is_file():
            raise FileNotFoundError(f"--reference names {file}, which is not a file")
        return cls(path, name)

    def __str__(self) -> str:
        return f"{self.path}:{self.name}"

    def __call__(self, inputs: Tensors, outputs: Tensors) -> Mapping[str, torch.Tensor]:
        """`outputs` give the names and the shapes of what it must return."""
        sys.path.insert(0, str(self.path.parent.resolve()))  # as when Python runs the file
        try:
            function = runpy.run_path(str(self.path)).get(self.name)
            returned = function(*map(_widened, inputs.values())) if callable(function) else None
        except (Exception, SystemExit) as error:
            given = f"{self.name}({', '.join(inputs)})"
            raise ValueError(f"--reference {self}, called as {given}, raised {error!r}") from None
        if not callable(function):
            raise ValueError(f"--reference: {self.path} has no function {self.name}")
        results = returned if isinstance(returned, tuple | list) else (returned,)
        found = [list(each.shape) if isinstance(each, torch.Tensor) else type(each).__name__ for each in results]
        if found != [list(tensor.shape) for tensor in outputs.values()]:
            wanted = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in outputs.items())
            raise ValueError(f"--reference {self} must return {wanted}; got {', '.join(map(str, found))}")
        pairs = zip(outputs.items(), results, strict=True)
        return {name: _widened(result.detach()).to(like.device) for (name, like), result in pairs}


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    """A copy, so that the function cannot change the kernel's inputs."""
    return tensor.to(
        torch.float64 if tensor.is_floating_point() and tensor.dtype not in _PACKED else tensor.dtype, copy=True
    )
