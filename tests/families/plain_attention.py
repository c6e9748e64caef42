"""Attention with every option, written as plainly as torch allows. Autograd gives its gradients."""

import pytest
import torch


def on_grid(mod, sizes, device, first_sequence=0, scores=None):
    """As FlexAttention applies a mod: to scalars, under vmap."""
    coordinates = [torch.arange(size, device=device, dtype=torch.int32) for size in sizes]
    coordinates[0] = coordinates[0] + first_sequence
    before = () if scores is None else (scores,)
    for axis in reversed(range(4)):
        mod = torch.vmap(mod, (*[0] * len(before), *(0 if each == axis else None for each in range(4))))
    return mod(*before, *coordinates)


def plain_attention(q, k, v, sinks=None, first_sequence=0, kept=1, **options):
    """The result and the log-sum-exp."""
    heads, device = q.shape[2], q.device
    q, k, v = (each.transpose(1, 2).repeat_interleave(heads // each.shape[2], 1) for each in (q, k, v))
    scores = q @ k.mT / q.shape[3] ** 0.5
    queries, keys = scores.shape[2:]
    if cap := options.get("softcap"):
        scores = cap * torch.tanh(scores / cap)
    if mod := options.get("score_mod"):
        scores = on_grid(mod, scores.shape, device, first_sequence, scores)

    ahead = torch.arange(keys, device=device) - torch.arange(queries, device=device)[:, None]
    ahead -= 0 if options.get("align") == "top_left" else keys - queries
    left, right = options.get("window_size", (-1, -1))
    seen = ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))
    if options.get("causal"):
        seen = seen & (ahead <= 0)
    if (key_mask := options.get("key_mask")) is not None:
        seen = seen & key_mask[:, None, None]
    if mod := options.get("mask_mod"):
        seen = seen & on_grid(mod, scores.shape, device, first_sequence)

    last = torch.full((heads,), -1e30, device=device) if sinks is None else sinks
    scores = torch.cat([scores.where(seen, -torch.inf), last[:, None, None].expand(*scores.shape[:3], 1)], 3)
    return (kept * scores.softmax(3)[..., :-1] @ v).transpose(1, 2), scores.logsumexp(3)


def random_leaves(queries, keys, device, batch=(2,), heads=(2, 1), head_dim=32):
    shapes = (queries, heads[0]), (keys, heads[1]), (keys, heads[1])
    return [torch.randn(*batch, *shape, head_dim, device=device).half() for shape in shapes]


def with_gradients(function, leaves, upstream):
    leaves = [each.detach().requires_grad_() for each in leaves]
    out = function(*leaves)
    return [out.detach(), *torch.autograd.grad(out, leaves, upstream.to(out.dtype))]


def assert_same_with_gradients(ours, plain, leaves):
    """Each result is within a few f16 roundings of its largest element, or of the inputs' if its terms cancel."""
    upstream = torch.randn_like(leaves[0])
    exact = with_gradients(plain, [each.double() for each in leaves], upstream)
    for result, wanted in zip(with_gradients(ours, leaves, upstream), exact, strict=True):
        torch.testing.assert_close(result.double(), wanted, rtol=0, atol=2**-9 * max(wanted.abs().max().item(), 1))


EACH_KERNEL = pytest.mark.parametrize(
    "portable", [False, "one_pass", pytest.param(True, marks=pytest.mark.exhaustive)], indirect=True
)
