"""Every probe of probes.cu, with its input and its known answer. The simulator and a real GPU both run this table."""

import ctypes
import functools
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from opengemm.codegen.source import Source
from tests.probes import registers
from tests.probes.formats import aligned, operand
from tests.probes.layouts import place, swizzled

SOURCE = Source.from_file(Path(__file__).with_name("probes.cu"), "sm_90a")
UNTOUCHED = 0xEE  # what every output starts as
_IMAGE_BYTES = 32768
_VARIANTS = re.findall(r"^  VARIANT\((\w+),", SOURCE.cu, re.MULTILINE)


class Probe(NamedTuple):
    entry: str
    input: np.ndarray
    options: list[int]
    expected: np.ndarray
    row_names: tuple[str, ...] = ()

    def arguments(self):
        """The input and the output as bytes, and the options."""
        words = (ctypes.c_uint32 * len(self.options))(*(option % 2**32 for option in self.options))
        blank = np.full(self.expected.nbytes, UNTOUCHED, np.uint8)
        return aligned(self.input).reshape(-1).view(np.uint8), aligned(blank), words

    def differences(self, **outputs):
        """Nothing if these outputs are the same bits; else where they differ, with what each holds there."""
        shaped = {name: out.view(self.expected.dtype).reshape(self.expected.shape) for name, out in outputs.items()}
        first, second = shaped.values()
        places = np.argwhere(first != second)
        if self.row_names:  # a few of each row
            places = np.concatenate([places[places[:, 0] == row][:4] for row in range(len(self.row_names))])
        lines = [f"{np.count_nonzero(first != second)} of {first.size} elements differ"] if len(places) else []
        for index in map(tuple, places[: 100 if self.row_names else 16].tolist()):
            line = f"{list(index)}: " + ", ".join(f"{name} {int(out[index]):#x}" for name, out in shaped.items())
            if self.row_names:
                line = f"{self.row_names[index[0]]} of {[hex(word) for word in self.input[:, index[1]]]} {line}"
            lines.append(line)
        return "\n".join(lines)


def _registers():
    return Probe("registers", registers.inputs(), [registers.THREADS], registers.expected(), tuple(registers.NAMES))


def _matrices():
    given = np.arange(256, dtype=np.uint16).reshape(32, 8)
    expected = np.zeros((4, 32, 8), np.uint16)
    for lane, matrix, half, transposed in np.ndindex(32, 4, 2, 2):
        row, column = (lane // 4, 2 * (lane % 4) + half)[:: -1 if transposed else 1]
        in_memory, in_register = ((8 * matrix + row) * 5 % 32, column), (lane, 2 * matrix + half)
        expected[transposed][in_register] = given[in_memory]
        expected[2 + transposed][in_memory] = given[in_register]
    return Probe("matrices", given, [0], expected)


def _mbarrier():
    return Probe("mbarrier", np.zeros(4, np.uint32), [0], np.array([2, 2, 2, 2, 1, 1, 2, 1], np.uint32))


def _cluster():
    given, lane = np.arange(7000, 7064, dtype=np.uint32), np.arange(32)
    rows = [
        [
            given[32 * (rank in (1, 2)) + lane],
            100 * ((rank - 1) % 4) + 31 - lane,
            1000 * (lane % 4) + lane,
            np.full(32, rank << 24 | 1024),
            lane % 4 << 24 | 1024,
        ]
        for rank in range(4)
    ]
    return Probe("cluster", given, [0], np.array(rows, np.uint32))


def _bulk():
    given = np.linspace(-3, 3, 64).astype(np.float16).view(np.int32)
    doubled = [(2 * given.view(dtype)).view(np.int32) for dtype in (np.float32, np.float16)]
    largest = np.maximum(given, np.full(4, UNTOUCHED, np.uint8).view(np.int32))
    return Probe("bulk", given, [0], np.stack([given, *doubled, largest]).view(np.uint32))


_MAP_TYPES = {"u8": (0, np.uint8), "bf16": (9, np.uint16), "f32": (7, np.uint32), "tf32": (11, np.uint32)}


def _tma(name, sizes, box, corner, width=16, stores=False, offset=0, steps=None, nan_fill=False, low_bits=None):
    """All lists are innermost first. The tensor's rows are padded, so that a store past their end shows."""
    code, dtype = _MAP_TYPES[name]
    item, steps = np.dtype(dtype).itemsize, steps or [1] * len(sizes)
    shape = (*sizes[:0:-1], sizes[0] // 16 * 16 + 32)
    random = np.random.default_rng(0)
    data = random.integers(0, 256**item, 8192 // item if stores else shape, dtype)
    loaded = data
    if name == "tf32":
        data &= 0xFEFFFFFF  # finite
        data = data if low_bits is None else data & 0xFFFFE000 | low_bits
        loaded = (data + 0xFFF + (data >> 13 & 1)) & 0xFFFFE000  # to nearest, and ties to even
    expected = np.full(shape if stores else 8192 // item, UNTOUCHED * (256**item // 255), dtype)
    counts = [-(-length // step) for length, step in zip(box, steps, strict=True)]
    reach = [sizes[0] + stores * (-sizes[0] % (16 // item)), *sizes[1:]]  # stores write whole 16 bytes
    for number, index in enumerate(np.ndindex(*counts[::-1])):
        element = [start + i * step for start, i, step in zip(corner, index[::-1], steps, strict=True)]
        is_inside = all(0 <= i < size for i, size in zip(element, reach, strict=True))
        in_image, in_tensor = swizzled(offset + number * item, width) // item, tuple(element[::-1])
        if not stores:
            expected[in_image] = loaded[in_tensor] if is_inside else 0x7FF7 * nan_fill
        elif is_inside:
            expected[in_tensor] = data[in_image]
    strides = [math.prod(shape[-axis:]) * item for axis in range(1, len(sizes))]
    swizzle = [16, 32, 64, 128].index(width)
    options = [stores, code, len(sizes), swizzle, nan_fill, offset, math.prod(counts) * item]
    for numbers in (sizes, strides, box, steps, corner):
        options += [*numbers, 0, 0, 0, 0, 0][:5]
    return Probe("tma", data, options, expected)


def _cell(thread, index, run):
    """The row and column of a thread's element number `index`, where it holds `run` adjacent columns at a time."""
    group, within = divmod(index, run)
    return 16 * (thread // 32) + thread % 32 // 4 + 8 * (group % 2), (4 * (group // 2) + thread % 4) * run + within


def _wgmma(variant, types, width=128, accumulates=True, start=0, near=0, low_bits=0):
    """`near` is added to integer accumulators. `low_bits` are set in each element of a tf32 A."""
    random = np.random.default_rng(0)
    n, result = 8 if "n8" in variant else 32, "i4" if "8" in types[0] else "f2" if "half" in variant else "f4"
    size = {"tf32": 4, "bf16": 2, "f16": 2}.get(types[0], 1)
    (a, a_bytes), (b, b_bytes) = operand(random, 64, 32 // size, types[0]), operand(random, n, 32 // size, types[1])
    a_bytes[:, 0::4] |= low_bits & 0xFF
    a_bytes[:, 1::4] |= low_bits >> 8
    image = np.zeros(_IMAGE_BYTES, np.uint8)
    layout = (width, size, "transposed" in variant)
    descriptors = place(image, start, a_bytes, *layout), place(image, 16384 + start, b_bytes, *layout)
    before = random.integers(-9, 9, (64, n)) + near
    after = before * accumulates + a @ b.T * (-1 if "negated" in variant else 1)
    if "saturated" in variant:
        after = after.clip(-(2**31), 2**31 - 1)
    given, expected = np.zeros((2, 128, 20), np.uint32)
    for thread in range(128):
        cells = tuple(zip(*(_cell(thread, index, 2) for index in range(n // 2)), strict=True))
        for words, matrix in ((given, before), (expected, after.astype(np.int64) if result == "i4" else after + 0.0)):
            held = matrix[cells].astype(result).view(np.uint32)
            words[thread, : len(held)] = held
        given[thread, 16:] = [a_bytes.view(np.uint32)[_cell(thread, index, 1)] for index in range(4)]
    options = [_VARIANTS.index(variant), accumulates, *(word for one in descriptors for word in (one, one >> 32))]
    return Probe("wgmma", np.append(image.view(np.uint32), given.T), options, expected.T[:16].copy())


def _table() -> dict[str, Callable[[], Probe]]:
    def tma(*arguments, **options):
        return functools.partial(_tma, *arguments, **options)

    def wgmma(variant, a, b=None, **options):
        return functools.partial(_wgmma, variant, (a, b or a), **options)

    table = {"registers": _registers, "matrices": _matrices, "mbarrier": _mbarrier, "cluster": _cluster, "bulk": _bulk}
    for width in (16, 32, 64, 128):
        table[f"tma-load-swizzle{width}"] = tma("bf16", [100, 30], [width // 2, 24], [64, 11], width)
        table[f"tma-store-swizzle{width}"] = tma("f32", [44, 30], [width // 4, 24], [40, 11], width, stores=True)
        table[f"wgmma-k-major-swizzle{width}"] = wgmma("bf16", "bf16", width=width)
        table[f"wgmma-mn-major-swizzle{width}"] = wgmma("bf16_transposed", "bf16", width=width)
    return table | {
        "tma-load-1d": tma("f32", [50], [32], [24]),
        "tma-load-3d-negative": tma("u8", [70, 5, 4], [64, 4, 3], [-16, -1, 2], 64),
        "tma-load-4d": tma("bf16", [16, 3, 4, 5], [16, 2, 4, 2], [0, 2, 1, 3], 32),
        "tma-load-5d": tma("f32", [8, 3, 2, 3, 2], [8, 2, 2, 2, 2], [4, 1, 0, 2, 0]),
        "tma-load-all-outside": tma("u8", [64, 8], [32, 8], [0, 100]),
        "tma-load-element-strides": tma("u8", [64, 20], [32, 15], [16, 9], steps=[1, 2]),
        "tma-load-off-the-swizzle-period": tma("u8", [256, 20], [128, 13], [128, 0], 128, offset=384),
        "tma-load-nan-fill": tma("bf16", [20, 4], [32, 8], [0, 0], nan_fill=True),
        "tma-load-tf32-rounds": tma("tf32", [32, 32], [32, 32], [0, 0], 128),
        "tma-load-tf32-ties": tma("tf32", [32, 8], [32, 8], [0, 0], 128, low_bits=0x1000),
        "tma-store-3d": tma("u8", [48, 5, 4], [64, 4, 3], [16, 3, 2], 64, stores=True),
        "tma-store-row-ends-inside-16-bytes": tma("bf16", [21, 6], [32, 4], [0, 1], stores=True),
        "wgmma-overwrites": wgmma("bf16", "bf16", accumulates=False),
        "wgmma-later-in-the-row": wgmma("bf16", "bf16", start=96),
        "wgmma-off-the-swizzle-period": wgmma("bf16", "bf16", start=512),
        "wgmma-n8": wgmma("bf16_n8", "bf16"),
        "wgmma-bf16-registers": wgmma("bf16_registers", "bf16"),
        "wgmma-f16-negated": wgmma("f16_negated", "f16"),
        "wgmma-f16-sums": wgmma("f16_half_sums", "f16"),
        "wgmma-tf32": wgmma("tf32", "tf32"),
        "wgmma-tf32-truncates": wgmma("tf32", "tf32", low_bits=0x1FFF),
        "wgmma-tf32-registers": wgmma("tf32_registers", "tf32"),
        "wgmma-e4m3-e5m2": wgmma("e4m3_e5m2", "e4m3", "e5m2"),
        "wgmma-e5m2-e4m3-registers": wgmma("e5m2_e4m3_registers", "e5m2", "e4m3"),
        "wgmma-s8-u8": wgmma("s8_u8", "s8", "u8"),
        "wgmma-s32-wraps": wgmma("s8_u8", "s8", "u8", near=2**31 - 100),
        "wgmma-u8-s8-registers": wgmma("u8_s8_registers", "u8", "s8"),
        "wgmma-s32-saturates": wgmma("s8_saturated", "s8", near=2**31 - 100),
    }


PROBES = _table()


def simulate(library, probe):
    given, out, options = probe.arguments()
    assert library[f"probe_{probe.entry}"](given, out, options) == 0
    return out
