"""Room in shared memory for a CTA's own table of groups, which saves the launch that would make a common one."""

from opengemm.ops.gemm.problem import GemmProblem
from opengemm.ops.gemm.tiling import SHARED_BYTES

_RESERVED_BYTES = 1024  # by the system, for each CTA
_SM_BYTES = SHARED_BYTES + _RESERVED_BYTES
_GROUP_BYTES, _LARGEST_TABLE_BYTES = 8, 4096
_MOST_ROWS = 64  # of an average group; with more, a launch is lost in the rest


def own_groups(problem: GemmProblem, used_bytes: int) -> int:
    """How many fit beside `used_bytes`, in memory that no further CTA could use. 0 if that is too few."""
    if not _has_small_groups(problem):
        return 0
    each_cta = _SM_BYTES // (_SM_BYTES // (used_bytes + _RESERVED_BYTES)) // 1024 * 1024 - _RESERVED_BYTES
    groups = min(each_cta - used_bytes, _LARGEST_TABLE_BYTES) // _GROUP_BYTES
    return groups if groups >= problem.batch else 0


def buffers_in(problem: GemmProblem, free_bytes: int, buffer_bytes: int) -> int:
    """As many as fit. All but the first leave room for a table."""
    beside_table = (free_bytes - _LARGEST_TABLE_BYTES) // buffer_bytes
    return beside_table if _has_small_groups(problem) and beside_table > 0 else free_bytes // buffer_bytes


def _has_small_groups(problem: GemmProblem) -> bool:
    return problem.grouped and problem.m <= _MOST_ROWS
