"""The knobs of each kernel, and the settings of them that fit in shared memory. Their order is a guess."""

import itertools
from dataclasses import dataclass
from typing import Any

from opengemm.spec.kernel import Config

_BLOCK_BYTES = 16 * 16 * 2
_MOST_WORKERS = 4


def _tile_bytes(rows: int, cols: int) -> int:
    return rows * (cols + 8) * 2


def _workers(problem: Any) -> list[int]:
    return [count for count in (2, 1, 3, _MOST_WORKERS) if problem.value_dim % (16 * count) == 0]


@dataclass(frozen=True)
class ChunkConfig(Config):
    threads: int


def chunk_configs(problem: Any, shared_bytes: int) -> list[ChunkConfig]:
    return [ChunkConfig(threads) for threads in ((128, 256) if problem.chunk_size == 64 else (256, 128))]


@dataclass(frozen=True)
class StatesConfig(Config):
    workers: int  # the warps of a CTA that each keep 16 columns of the state
    stages: int


def states_configs(problem: Any, shared_bytes: int) -> list[StatesConfig]:
    def stage_bytes(workers: int) -> int:
        return 2 * _tile_bytes(64, problem.key_dim) + _tile_bytes(64, 16 * workers) + 4 * problem.key_dim

    settings = itertools.product(_workers(problem), (3, 2))
    return [
        StatesConfig(workers, stages) for workers, stages in settings if stages * stage_bytes(workers) <= shared_bytes
    ]


@dataclass(frozen=True)
class OutputsConfig(Config):
    slice: int  # the columns of a CTA


def outputs_configs(problem: Any, shared_bytes: int) -> list[OutputsConfig]:
    keys_bytes = 2 * _tile_bytes(problem.chunk_size, problem.key_dim)
    return [
        OutputsConfig(cols)
        for cols in range(128, 0, -16)
        if problem.value_dim % cols == 0
        and keys_bytes + _tile_bytes(problem.key_dim + problem.chunk_size, cols) <= shared_bytes
    ]


@dataclass(frozen=True)
class ModelConfig(Config):
    chunk: int
    threads: int  # that prepare a chunk
    workers: int  # as in StatesConfig; the launcher takes more where there would be more CTAs than SMs
    stages: int


def model_configs(problem: Any, shared_bytes: int, per_channel: bool) -> list[ModelConfig]:
    def fits(config: ModelConfig) -> bool:
        chunk, side, key_dim = config.chunk, config.chunk // 16, problem.key_dim
        triangle = side * (side + 1) // 2 * _BLOCK_BYTES
        floats = chunk * (16 + (key_dim + 8 if per_channel else 1) + 1)
        preparation = 2 * _tile_bytes(chunk, key_dim) + _tile_bytes(chunk, problem.value_dim) + triangle + 4 * floats
        stage = side * (3 * key_dim // 16 + _MOST_WORKERS) * _BLOCK_BYTES + triangle + 4 * key_dim
        return max(preparation, config.stages * stage) <= shared_bytes

    rings = ((64, 3), (64, 2), (32, 4), (32, 3))
    configs = [
        ModelConfig(chunk, threads_per_token * chunk, workers, stages)
        for workers in _workers(problem)
        for chunk, stages in rings
        for threads_per_token in (4, 2)
    ]
    return list(filter(fits, configs))
