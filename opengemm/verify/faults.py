"""What a kernel did wrong, and where in its output the wrong elements lie."""

import math
from typing import Any, NamedTuple

import torch

_MOST_LISTED, _MOST_SPOKEN = 64, 6  # runs or tiles, as data and in words

Tile = tuple[int, int]  # the rows and columns of an output that one block of threads writes


class Fault(NamedTuple):
    kind: str
    message: str
    tensor: str | None = None
    where: dict[str, Any] | None = None


def wrong_values(
    name: str,
    wrong: torch.Tensor,
    poisoned: torch.Tensor,
    got: torch.Tensor,
    expected: torch.Tensor,
    tolerance: tuple[float, float],
    tile: Tile | None,
) -> Fault:
    """`wrong` and `poisoned` are masks of the output's shape."""
    count, unwritten = int(wrong.count_nonzero()), int((wrong & poisoned).count_nonzero())
    first = tuple(int(index) for index in torch.unravel_index(wrong.flatten().byte().argmax(), wrong.shape))
    # As text, since JSON has no NaN.
    result, right = got[first].item(), expected[first].item()
    value, right_value = f"{result:.7g}", f"{right:.7g}"
    error, allowed = f"{abs(result - right):.3g}", f"{tolerance[1] + tolerance[0] * abs(right):.3g}"
    margin = f", an error of {error} where {allowed} is allowed" if math.isfinite(result - right) else ""
    along = [_runs(wrong.movedim(axis, 0).reshape(size, -1).any(1)) for axis, size in enumerate(wrong.shape)]
    places = [_in_words(*each) for each in zip(_axis_names(wrong.ndim), along, wrong.shape, strict=True)]
    message = (
        f"{count} of {wrong.numel()} elements of {name} are wrong; the first, {list(first)}, "
        f"is {value} and should be {right_value}{margin}. They lie in {' and '.join(places)}"
    )
    where = {
        "shape": list(wrong.shape),
        "count": count,
        "unwritten": unwritten,
        "first": {"index": list(first), "value": value, "expected": right_value, "error": error, "allowed": allowed},
        "ranges": [runs[:_MOST_LISTED] for runs in along],
        "tiles": None,
    }
    if tile and wrong.ndim >= 2:
        where["tiles"], words = _tiles(wrong, tile)
        message += f". {words}"
    if unwritten:
        message += f". {unwritten} of them were never written"
    return Fault("wrong_values", message, name, where)


def _tiles(wrong: torch.Tensor, tile: Tile) -> tuple[dict[str, Any], str]:
    matrix = wrong.reshape(-1, *wrong.shape[-2:]).any(0)
    padded = torch.nn.functional.pad(matrix, (0, -matrix.shape[1] % tile[1], 0, -matrix.shape[0] % tile[0]))
    tiled = padded.unflatten(1, (-1, tile[1])).unflatten(0, (-1, tile[0]))
    touched, within = tiled.any(3).any(1), tiled.any(2).any(0)
    indices, rows, columns = touched.nonzero(), _runs(within.any(1)), _runs(within.any(0))
    listed = indices[:_MOST_LISTED].tolist()
    words = (
        f"That is {len(indices)} of the {touched.numel()} tiles of {tile[0]}x{tile[1]}, "
        f"{_some([str(each) for each in listed], len(indices))}; "
        f"within a tile, {_in_words('rows', rows, tile[0])} and {_in_words('columns', columns, tile[1])}"
    )
    return {"size": list(tile), "count": len(indices), "indices": listed, "ranges": [rows, columns]}, words


def _runs(mask: torch.Tensor) -> list[list[int]]:
    """The first and last index of each run of true values."""
    edges = torch.nn.functional.pad(mask.to(torch.int8), (1, 1)).diff().nonzero().view(-1, 2)
    edges[:, 1] -= 1
    return list(edges.tolist())


def _axis_names(axes: int) -> list[str]:
    return ["elements"] if axes == 1 else [*(f"slices of axis {axis}" for axis in range(axes - 2)), "rows", "columns"]


def _in_words(name: str, runs: list[list[int]], size: int) -> str:
    if runs == [[0, size - 1]]:
        return f"all {name}"
    spans = [str(first) if first == last else f"{first}-{last}" for first, last in runs[:_MOST_SPOKEN]]
    return f"{name} {_some(spans, len(runs))}"


def _some(items: list[str], count: int) -> str:
    return ", ".join(items[:_MOST_SPOKEN]) + (f" (and {count - _MOST_SPOKEN} more)" if count > _MOST_SPOKEN else "")
