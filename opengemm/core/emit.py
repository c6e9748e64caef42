"""Writes a kernel as a standalone .cu/.cuh pair. That needs no GPU and no compiler."""

import itertools
import os
from pathlib import Path
from typing import Any, Literal

import torch

from opengemm.build.cache import refuse_if_frozen
from opengemm.build.compiler import run_nvcc
from opengemm.build.source import Source
from opengemm.build.toolchain import find_toolchain
from opengemm.core.gpu import Gpu, gpu_of, local_device, parse_arch, typical_gpu
from opengemm.core.manifest import C_IDENTIFIER, Manifest, manifest_lines, seal, was_emitted
from opengemm.core.op import Call, Op, Tensors
from opengemm.core.render import render_pair
from opengemm.core.selection import untuned_config
from opengemm.core.simulation import gpu_behind
from opengemm.files import read_text, write_atomically
from opengemm.messages import note

DEFAULT_ARCH = "sm_100a"

Destination = str | os.PathLike[str] | Literal[False] | None


def target_gpu(arch: object, tensors: Tensors) -> Gpu:
    """The GPU to generate for: of `arch`, else the tensors', the simulator's or this machine's, else a Blackwell."""
    devices = [*(tensor.device for tensor in tensors.values()), torch.device("cpu")]
    here = next(filter(None, map(gpu_behind, devices)), None)
    if arch is not None:
        return here if here and here.arch == parse_arch(arch) else typical_gpu(parse_arch(arch))
    if here is None and (device := local_device()):  # asked last, since it starts CUDA
        here = gpu_of(device)
    return here or typical_gpu(DEFAULT_ARCH)


def pair_paths(op: Op[Any], call: Call[Any], file: Destination) -> tuple[Path, Path]:
    """Only .cu and .cuh count as suffixes, so `llama3.1_qkv` keeps its name. A folder gets the default name."""
    if file is not None and file is not False and not isinstance(file, str | os.PathLike):
        raise TypeError(f"file must be a path, None or False, got {file!r}")
    spelling = os.path.expanduser(file or ".")
    if spelling.endswith(os.sep) or os.path.isdir(spelling):
        stem = os.path.join(spelling, op.file_stem(call))
    else:
        stem = spelling.removesuffix(".cuh") if spelling.endswith(".cuh") else spelling.removesuffix(".cu")
    return Path(f"{stem}.cu"), Path(f"{stem}.cuh")


def emit_pair(
    op: Op[Any],
    call: Call[Any],
    gpu: Gpu,
    file: Destination,
    config: Any = None,
    overwrite: bool = False,
    name: str | None = None,
) -> tuple[str, str]:
    if name is not None and not (isinstance(name, str) and C_IDENTIFIER.fullmatch(name)):
        raise ValueError(f"name becomes a C function's name, so it takes letters, digits and _ only; got {name!r}")
    if not op.has_work(op.typical_call(call.problem)):
        raise ValueError(f"{op.label(call)} has a compile-time size of 0, so there is no kernel to emit")
    kernel = op.kernel_for(call.problem)
    chosen = untuned_config(op, call.problem, gpu) if config is None else kernel.parse_config(call.problem, config)
    paths = pair_paths(op, call, file)
    manifest = Manifest(op, call, name or op.entry_name(call))
    cu, cuh = render_pair(op, call, chosen, manifest.entry, paths[0].name[:-3], manifest_lines(manifest, chosen))
    texts = seal(cu), seal(cuh)
    if file is not False:
        _write(dict(zip(paths, texts, strict=True)), overwrite)
    return texts


def emit_ptx(path: Path, arch: str, overwrite: bool = False) -> Path:
    """Compiles an emitted .cu into a .ptx beside it, which needs nvcc."""
    refuse_if_frozen("compiling PTX")
    ptx = run_nvcc(Source.from_file(path, arch), find_toolchain(arch), ["-ptx"])[0].decode()
    head = read_text(path).split("\n\n")[0].splitlines()
    lines = [head[0], "// The .cu of the same name has the kernels' arguments, grids and order.", *head[2:], "", ptx]
    target = path.with_name(f"{path.name[:-3]}.ptx")
    _write({target: seal("\n".join(lines))}, overwrite)
    return target


def _write(texts: dict[Path, str], overwrite: bool) -> None:
    existing = {} if overwrite else {path: read_text(path) for path in texts if path.exists()}
    for path, old in existing.items():
        if old and not was_emitted(old):
            raise FileExistsError(
                f"{path} exists and opengemm did not write it; name another file, or pass overwrite=True (--overwrite)"
            )
    for path, old in existing.items():
        if seal(old) != old:
            names = (path.with_name(f"{path.name}.edited-{number}") for number in itertools.count(1))
            backup = next(name for name in names if not name.exists())
            write_atomically(backup, path.read_bytes())
            note(f"{path} had been edited; that version is kept as {backup}")
    for path, text in texts.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, text.encode())
