"""The PTX that Triton makes of tl.dot and tl.dot_scaled must be right in the simulator."""

import re
from pathlib import Path

import numpy as np
import pytest

from opengemm import sim
from tests.probes.formats import aligned, operand, scales

triton = pytest.importorskip("triton", reason="needs: pip install --no-deps triton")
tl = triton.language

M, N, K = 128, 256, 512
POINTERS = {"bf16": "*bf16", "f16": "*fp16", "tf32": "*fp32", "s8": "*i8", "e4m3": "*fp8e4nv", "e5m2": "*fp8e5"}


@triton.jit
def dot(a, b, sfa, sfb, d, K: tl.constexpr, N: tl.constexpr, TILE: tl.constexpr, A: tl.constexpr, B: tl.constexpr):
    """`A` and `B` are each operand's strides, along its rows and along K. `A[2]` negates A on its way."""
    rows = tl.program_id(0) * TILE[0] + tl.arange(0, TILE[0])
    columns = tl.program_id(1) * TILE[1] + tl.arange(0, TILE[1])
    total = tl.zeros((TILE[0], TILE[1]), d.dtype.element_ty)
    for start in range(0, K, TILE[2]):
        k = start + tl.arange(0, TILE[2])
        x = tl.load(a + rows[:, None] * A[0] + k[None, :] * A[1])
        if A[2]:
            x = -x
        y = tl.load(b + columns[None, :] * B[0] + k[:, None] * B[1])
        total = tl.dot(x, y, total, out_dtype=d.dtype.element_ty)
    tl.store(d + rows[:, None] * N + columns[None, :], total)


@triton.jit
def dot_scaled(
    a, b, sfa, sfb, d, K: tl.constexpr, N: tl.constexpr, TILE: tl.constexpr, TYPE: tl.constexpr, BLOCK: tl.constexpr
):
    PER_BYTE: tl.constexpr = 2 if TYPE == "e2m1" else 1
    rows = tl.program_id(0) * TILE[0] + tl.arange(0, TILE[0])
    columns = tl.program_id(1) * TILE[1] + tl.arange(0, TILE[1])
    total = tl.zeros((TILE[0], TILE[1]), tl.float32)
    for start in range(0, K, TILE[2]):
        byte = start // PER_BYTE + tl.arange(0, TILE[2] // PER_BYTE)
        block = start // BLOCK + tl.arange(0, TILE[2] // BLOCK)
        x = tl.load(a + rows[:, None] * (K // PER_BYTE) + byte[None, :])
        y = tl.load(b + columns[None, :] * (K // PER_BYTE) + byte[:, None])
        x_scales = tl.load(sfa + rows[:, None] * (K // BLOCK) + block[None, :])
        y_scales = tl.load(sfb + columns[:, None] * (K // BLOCK) + block[None, :])
        total = tl.dot_scaled(x, x_scales, TYPE, y, y_scales, TYPE, total)
    tl.store(d + rows[:, None] * N + columns[None, :], total)


def simulate(kernel, arch, stages, pointer_types, arrays, instruction, **constants):
    constants = {"K": K, "N": N, **constants}
    signature = dict(zip(kernel.arg_names, pointer_types, strict=False)) | dict.fromkeys(constants, "constexpr")
    hints = {(index,): [["tt.divisibility", 16]] for index in range(5)}
    target = triton.backends.compiler.GPUTarget("cuda", int(arch[3:-1]), 32)
    source = triton.compiler.ASTSource(kernel, signature, constants, hints)
    compiled = triton.compile(source, target=target, options={"num_stages": stages})
    ptx, facts, tile = compiled.asm["ptx"], compiled.metadata, constants["TILE"]
    assert re.search(instruction, ptx)
    for completion in ("early", "late"):
        library = sim.load(Path(__file__).with_name("triton_launcher.cu"), arch, completion=completion, strict=False)
        d = aligned(np.full((M, N), -1, np.int32 if pointer_types[4] == "*i32" else np.float32))
        shape = (M // tile[0], N // tile[1], 32 * facts.num_warps, facts.shared)
        assert library.launch(ptx.encode(), facts.name.encode(), *shape, *arrays, d) == 0
        yield d


@pytest.mark.parametrize(("arch", "instruction"), [("sm_90a", "wgmma.mma_async"), ("sm_100a", "tcgen05.mma")])
@pytest.mark.parametrize(
    ("name", "tile", "stages", "transposed"),
    [
        ("bf16", (128, 128, 64), 3, False),
        ("bf16", (128, 256, 32), 1, False),
        ("f16", (64, 128, 16), 2, False),
        ("f16", (128, 128, 64), 3, True),
        ("bf16", (64, 32, 64), 1, True),
        ("tf32", (128, 64, 32), 2, False),
        ("s8", (128, 128, 128), 2, False),
        ("e4m3", (128, 128, 128), 3, False),
        ("e5m2", (128, 128, 64), 2, True),
    ],
)
def test_dot_is_exact(arch, instruction, name, tile, stages, transposed):
    random = np.random.default_rng(0)
    (a, a_bytes), (b, b_bytes) = operand(random, M, K, name), operand(random, N, K, name)
    if transposed:
        a_bytes, b_bytes = (aligned(one.reshape(len(one), K, -1).swapaxes(0, 1)) for one in (a_bytes, b_bytes))
    types = [POINTERS[name]] * 4 + ["*i32" if name == "s8" else "*fp32"]
    strides = {"A": (1, M, 0), "B": (1, N)} if transposed else {"A": (K, 1, 0), "B": (K, 1)}
    for d in simulate(dot, arch, stages, types, [a_bytes, b_bytes, None, None], instruction, TILE=tile, **strides):
        np.testing.assert_array_equal(d, a @ b.T)


@pytest.mark.parametrize(
    ("arch", "instruction"), [("sm_90a", r"wgmma.mma_async.*\}, \{"), ("sm_100a", r"tcgen05.mma.*\], \[")]
)
@pytest.mark.parametrize(("columns", "transposed"), [(128, False), (128, True), (32, True)])
def test_dot_with_a_in_registers_or_tensor_memory(arch, instruction, columns, transposed):
    """With B transposed, it is attention's product of weights and values, in each of its two swizzles."""
    random = np.random.default_rng(0)
    (a, a_bytes), (b, b_bytes) = operand(random, M, K, "f16"), operand(random, N, K, "f16")
    if transposed:
        b_bytes = aligned(b_bytes.reshape(N, K, -1).swapaxes(0, 1))
    types = ["*fp16"] * 4 + ["*fp32"]
    constants = {"TILE": (128, columns, 64), "A": (K, 1, 1), "B": (1, N) if transposed else (K, 1)}
    for d in simulate(dot, arch, 2, types, [a_bytes, b_bytes, None, None], instruction, **constants):
        np.testing.assert_array_equal(d, -a @ b.T)


@pytest.mark.parametrize(
    ("element", "scale", "block", "tile", "kind"),
    [
        ("e4m3", "ue8m0", 32, (128, 128, 128), "mxf8f6f4"),
        ("e5m2", "ue8m0", 32, (128, 256, 128), "mxf8f6f4"),
        ("e2m1", "ue8m0", 32, (128, 128, 256), "mxf4"),
        ("e2m1", "e4m3", 16, (128, 256, 256), "mxf4nvf4"),
    ],
)
def test_dot_scaled_is_exact(element, scale, block, tile, kind):
    random = np.random.default_rng(0)
    (a, a_bytes), (b, b_bytes) = operand(random, M, K, element), operand(random, N, K, element)
    (a_scales, sfa), (b_scales, sfb) = scales(random, M, K // block, scale), scales(random, N, K // block, scale)
    types = [POINTERS.get(element, "*u8")] * 2 + [POINTERS.get(scale, "*u8")] * 2 + ["*fp32"]
    arrays, constants = [a_bytes, b_bytes, sfa, sfb], {"TILE": tile, "TYPE": element, "BLOCK": block}
    for d in simulate(dot_scaled, "sm_100a", 2, types, arrays, f"kind::{kind}", **constants):
        np.testing.assert_array_equal(d, (a * a_scales.repeat(block, 1)) @ (b * b_scales.repeat(block, 1)).T)
