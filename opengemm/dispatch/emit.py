"""Writes a kernel as a standalone .cu/.cuh pair. That needs no GPU and no compiler."""

import os
from pathlib import Path
from typing import Any, Literal

import torch

from opengemm.build.cache import refuse_if_frozen
from opengemm.build.compiler import run_nvcc
from opengemm.build.toolchain import find_toolchain
from opengemm.codegen.entry_names import require_free_name, require_unused_name
from opengemm.codegen.manifest import Manifest, is_sealed, manifest_lines, pair_mark, seal, was_emitted
from opengemm.codegen.render import render_pair
from opengemm.codegen.source import Source
from opengemm.files.reading import read_limited, read_text
from opengemm.files.writing import clear_partial_files, keep_copy, write_atomically
from opengemm.messages import note
from opengemm.runtime.simulation import gpu_behind
from opengemm.spec.gpu import Gpu, gpu_of, local_device, parse_arch, typical_gpu
from opengemm.spec.op import Op, Tensors
from opengemm.spec.problem import Call
from opengemm.tuning.selection import untuned_config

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
    if name is not None:
        require_free_name(name)
    if not op.has_work(op.typical_call(call.problem)):
        raise ValueError(f"{op.label(call)} has a compile-time size of 0, so there is no kernel to emit")
    kernel = op.kernel_for(call.problem)
    chosen = untuned_config(op, call.problem, gpu) if config is None else kernel.parse_config(call.problem, config)
    paths = pair_paths(op, call, file)
    manifest = Manifest(op, call, name or op.entry_name(call))
    head, mark = manifest_lines(manifest, chosen), pair_mark(manifest, chosen)
    cu, cuh = render_pair(op, call, chosen, manifest.entry, paths[0].name[:-3], head, mark)
    if name is not None:
        require_unused_name(name, cu)
    texts = seal(cu), seal(cuh)
    if file is not False:
        _write({paths[1]: texts[1], paths[0]: texts[0]}, overwrite)  # so that no .cu is ever without a header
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
    """Whatever is replaced is kept as a copy, unless it is what an emit wrote."""
    existing = {path: read_limited(path) for path in texts if path.is_file()}
    unsealed = [path for path, old in existing.items() if old and not is_sealed(old)]
    for path in texts:
        if path.exists() and path not in existing:
            raise FileExistsError(f"{path} exists and is not a regular file; name another")
        if path in unsealed and not overwrite and not was_emitted(read_text(path)):
            raise FileExistsError(
                f"{path} exists and opengemm did not write it; name another file, or pass overwrite=True (--overwrite)"
            )
    for path in unsealed:
        note(f"{path} was not as opengemm wrote it; that version is kept as {keep_copy(path, 'edited')}")
    for path, text in texts.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        clear_partial_files(path.resolve().parent)
        write_atomically(path, text.encode())
