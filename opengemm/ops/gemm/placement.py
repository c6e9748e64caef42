"""Whether a kernel can read and write matrices where they lie. Every layout here has the axes batch, row and col."""

from opengemm.formats.table import CHUNK
from opengemm.ops.gemm.problem import GemmProblem
from opengemm.spec.layout import Layout

_LARGEST_STRIDE = 2**40  # TMA's, in bytes


def stacked(layout: Layout) -> Layout:
    """With three axes. Those that it lacked, and a batch of one, have stride 0, so they broadcast."""
    missing = 3 - len(layout.shape)
    shape, strides = (1,) * missing + layout.shape, (0,) * missing + layout.strides
    return layout._replace(shape=shape, strides=(strides[0] if shape[0] > 1 else 0, *strides[1:]))


def with_usable_strides(stack: Layout) -> Layout:
    """The stride of an axis of length 1 is arbitrary. Keep it only where TMA would take it."""
    (_, rows, columns), (batch_stride, row_stride, col_stride) = stack.shape, stack.strides
    if columns == 1:
        col_stride = 1
    if rows <= 1 and not (row_stride >= columns and _is_tma_stride(stack, row_stride, 16)):
        row_stride = columns * col_stride
    return stack._replace(strides=(batch_stride, row_stride, col_stride))


def alignment(problem: GemmProblem, name: str) -> int:
    return 32 if _tma_spreads(problem, name) else 16


def operand_flags(problem: GemmProblem, name: str, stack: Layout) -> dict[str, bool]:
    """The problem's fields that say how operand "a" or "b" is read."""
    if problem.grouped_k and problem.dynamic_k:  # a group may start at any K, so each value of K needs a row
        return {f"transposed_{name}": True, f"repack_{name}": not _has_aligned_rows(_transposed(stack), 16)}
    multiple = 128 if _tma_spreads(problem, name) else CHUNK if name in problem.decoded else 1
    whole = multiple == 1 or problem.format.is_weight_only or (problem.k % multiple == 0 and not problem.dynamic_k)
    if problem.k == 0 or (whole and _has_aligned_rows(stack, alignment(problem, name))):
        return {}
    if _can_transpose(problem, name) and _has_aligned_rows(_transposed(stack), 16):
        return {f"transposed_{name}": True}
    return {f"repack_{name}": True}


def out_order(problem: GemmProblem, out: Layout) -> str:
    (batches, _, columns), (batch_stride, row_stride, col_stride) = out.shape, out.strides
    if row_stride == 1 and col_stride > 1 and columns > 1:
        return "any" if problem.grouped or (batches > 1 and not _is_tma_stride(out, batch_stride, 16)) else "col"
    whole_chunks = columns * out.dtype.itemsize % 16 == 0  # TMA writes all of a row's last 16 bytes
    return "row" if whole_chunks and _has_aligned_rows(with_usable_strides(out), 16) else "any"


def _tma_spreads(problem: GemmProblem, name: str) -> bool:
    """Blackwell's TMA spreads dense 4- and 6-bit values out as it loads them, which asks more of their rows."""
    return problem.mma_format.element(name).is_packed and problem.format.scale is None


def _can_transpose(problem: GemmProblem, name: str) -> bool:
    entry = problem.format
    if problem.decoded or entry.scale or (problem.grouped and name == "a"):  # a group may start at any row
        return False
    if problem.halves and name == "b":  # only whole rows can be taken in turn
        return False
    return entry.bits == 16 or (problem.family == "sm100" and entry.a.bits == entry.b.bits == 8)


def _transposed(stack: Layout) -> Layout:
    (batches, rows, columns), (batch_stride, row_stride, col_stride) = stack.shape, stack.strides
    return stack._replace(shape=(batches, columns, rows), strides=(batch_stride, col_stride, row_stride))


def _has_aligned_rows(stack: Layout, multiple: int) -> bool:
    batch_stride, row_stride, col_stride = stack.strides
    return (
        col_stride == 1
        and row_stride >= stack.shape[2]
        and stack.misalignment % multiple == 0
        and _is_tma_stride(stack, row_stride, multiple)
        and _is_tma_stride(stack, batch_stride, multiple)
    )


def _is_tma_stride(stack: Layout, stride: int, multiple: int) -> bool:
    return stride * stack.dtype.itemsize % multiple == 0 and stride * stack.dtype.itemsize < _LARGEST_STRIDE
