"""Chooses the 16 values that each int4 group may take, so that the error is least where the inputs are large."""

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

_TOP_CODE = 15
# Each search starts with the least and the greatest value this many steps inside the group's range.
_MARGINS = ((0.0, 0.0), (0.5, -0.3), (-0.3, 0.5), (0.7, 0.7))
_ROUNDS = 2
_LEAST_SHARE = 0.01  # of a group's importance is spread evenly, since other inputs may use any column


def fitted_grids(groups: Tensor, importance: Tensor) -> tuple[Tensor, Tensor]:
    """Scales and fractional zero points, `[N, groups]`, that make the sum of importance * error^2 small.

    Args:
        groups: `[N, groups, size]` in f32, padded with zeros.
        importance: `[K]`: the mean square of each column's input.
    """
    shares = _shares(importance, *groups.shape[1:])
    low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)
    unit = ((high - low) / _TOP_CODE).clamp(min=torch.finfo(torch.float32).tiny)

    def mean(values: Tensor) -> Tensor:
        return (values * shares).sum(2, keepdim=True)

    # In this unit, and less their mean, the values are of one size in every group.
    centre = mean(groups)
    x, bottom = (groups - centre).div_(unit), (low - centre) / unit
    weighted, codes = x * shares, torch.empty_like(x)
    found = []
    for below, above in _MARGINS:
        step = torch.full_like(unit, 1 - (below + above) / _TOP_CODE)
        zero = -(bottom + below) / step
        for _ in range(_ROUNDS):  # the nearest codes for this grid, and then the line of least squares through them
            torch.addcdiv(zero, x, step, out=codes).round_().clamp_(0, _TOP_CODE)
            zero, covariance = mean(codes), (codes * weighted).sum(2, keepdim=True)
            variance = mean(codes.sub_(zero).square_())
            step = (covariance / variance).nan_to_num(1).clamp(0.5, 2)  # any slope fits codes that are all alike
        found.append((step * (step * variance - 2 * covariance), step, zero))  # the error, less a constant
    errors, steps, zeros = (torch.cat(each, 2) for each in zip(*found, strict=True))
    best = errors.argmin(2, keepdim=True)
    scales = steps.gather(2, best) * unit
    return (scales * (high != low))[..., 0], (zeros.gather(2, best) - centre / scales)[..., 0]


def _shares(importance: Tensor, count: int, size: int) -> Tensor:
    """`[count, size]`. Each row adds up to 1, and padding has none."""
    both = pad(torch.stack([importance, torch.ones_like(importance)]).double(), (0, count * size - len(importance)))
    given, even = normalize(both.view(2, count, size), p=1, dim=2, eps=torch.finfo(torch.float64).tiny)
    return normalize(given + _LEAST_SHARE * even, p=1, dim=1).float()
