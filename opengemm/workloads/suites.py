"""The named lists of GEMM shapes."""

import random
from collections.abc import Sequence

Shape = tuple[int, ...]

_LLAMA_3_8B = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
_DEEPSEEK_V3 = ((2112, 7168), (24576, 1536), (7168, 16384), (7168, 2048))
_LLM = [(m, n, k) for n, k in _LLAMA_3_8B + _DEEPSEEK_V3 for m in (1, 16, 64, 128, 512, 4096)]
# Qwen2.5-7B, Gemma-2-9B and Mistral-Small-24B. No config is shipped for these, so they show what a newcomer gets.
_OTHER_MODELS = (
    *((4608, 3584), (37888, 3584), (3584, 18944)),
    *((8192, 3584), (3584, 4096), (3584, 14336)),
    *((6144, 5120), (5120, 4096), (5120, 32768)),
)
_LONG = (4096, 8192, 14336, 16384)


def _doubling(first: int, last: int) -> list[int]:
    return [first << shift for shift in range((last // first).bit_length())]


def _ragged(count: int) -> list[Shape]:
    """Half the Ms are even over their range, and half over its logarithm. `random()` is the same in every Python."""
    draw, matrices = random.Random(0).random, _LLAMA_3_8B + _DEEPSEEK_V3[:2] + _OTHER_MODELS[::2][:4]
    sizes = (round(8192 ** draw()) if index % 20 < 10 else 1 + int(8192 * draw()) for index in range(count))
    return [(m, *matrices[index % len(matrices)]) for index, m in enumerate(sizes)]


SUITES: dict[str, Sequence[Shape]] = {
    "square": [(size, size, size) for size in _doubling(512, 8192)],
    "llm": _LLM,
    "decode": [shape for shape in _LLM if shape[0] <= 64],
    "unseen": [(m, n, k) for n, k in _OTHER_MODELS for m in (5, 100, 700, 3000)],
    "ragged": list(dict.fromkeys(_ragged(200))),
    "odd": [(1000, 1000, 1000), (4095, 4097, 4093), (2048, 50257, 768), (300, 520, 768), (77, 33, 128)],
    "smoke": [(2048, 2048, 2048), (128, 128, 128), (1, 8192, 8192), (300, 520, 768), (77, 33, 128), (2048, 2048, 384)],
    "sweep": [
        *((size, size, size) for size in _doubling(128, 16384)),
        *((m, 2048, 2048) for m in (*_doubling(1, 1024), *_LONG)),
        *((2048, n, 2048) for n in (*_doubling(16, 1024), *_LONG)),
        *((2048, 2048, k) for k in (*_doubling(32, 1024), *_LONG, 65536)),
        *((m, 8192, 8192) for m in _doubling(1, 256)),
        *((8192, n, 8192) for n in _doubling(16, 256)),
        *((8192, 8192, k) for k in (*_doubling(32, 256), 2048, 4096, 14336, 16384, 65536)),
    ],
}
