"""Tiles of keys that lie wholly in a hole of a key mask are skipped."""

import functools
import itertools

import pytest
import torch

import opengemm as og
from opengemm.estimate.recording import Entry, record
from opengemm.ops.attention import flash_formulas
from opengemm.sim.host.build import build
from tests.declared_cases import row
from tests.families.plain_attention import (
    EACH_KERNEL,
    assert_same_with_gradients,
    plain_attention,
    random_leaves,
    with_gradients,
)


def showing(keys, *spans, device="cpu"):
    places = torch.arange(keys, device=device)
    return functools.reduce(torch.logical_or, ((first <= places) & (places < end) for first, end in spans))


def assert_as_plain_among_nans(ours, plain, leaves, key_mask):
    assert_same_with_gradients(ours, plain, leaves)
    upstream = torch.randn_like(leaves[0])
    clean = with_gradients(ours, leaves, upstream)
    leaves[1][~key_mask] = leaves[2][~key_mask] = torch.nan
    torch.testing.assert_close(with_gradients(ours, leaves, upstream), clean)


@EACH_KERNEL
def test_long_holes_under_a_window(device, portable):
    """The holes end on a tile's edge and beside one, and leave a tile a single key. The window starts in them too."""
    spans = [(0, 128), (384, 700)], [(5, 127), (400, 401), (641, 693)]
    key_mask = torch.stack([showing(700, *each, device=device) for each in spans])
    for window in (-1, 0), (330, 20):
        options = {"window_size": window, "softcap": 50.0, "key_mask": key_mask}
        leaves = [*random_leaves(300, 700, device), torch.randn(2, device=device)]
        ours = functools.partial(og.flash_attn, portable=portable, **options)
        plain = functools.partial(plain_attention, **options)
        assert_as_plain_among_nans(lambda *x: ours(*x[:3], sinks=x[3]), lambda *x: plain(*x)[0], leaves, key_mask)  # noqa: B023


@EACH_KERNEL
def test_each_packed_sequence_has_its_own_holes(device, portable):
    queries, keys = [0, 40, 41, 300], [0, 430, 430, 900]
    key_mask = showing(900, (0, 30), (400, 500), (850, 899), device=device)
    leaves = [*random_leaves(300, 900, device, batch=()), torch.randn(2, device=device)]
    bounds = [torch.tensor(each, dtype=torch.int32, device=device) for each in (queries, keys)]
    options = {"causal": True, "window_size": (420, 0)}

    def ours(q, k, v, sinks):
        return og.flash_attn_varlen(q, k, v, *bounds, sinks=sinks, key_mask=key_mask, portable=portable, **options)

    def plain(q, k, v, sinks):
        parts = [
            plain_attention(q[None, a:b], k[None, c:d], v[None, c:d], sinks, key_mask=key_mask[None, c:d], **options)
            for (a, b), (c, d) in zip(itertools.pairwise(queries), itertools.pairwise(keys), strict=True)
        ]
        return torch.cat([out[0] for out, _ in parts])

    assert_as_plain_among_nans(ours, plain, leaves, key_mask)
    bounds[1].copy_(torch.tensor([0, 900, 0, 890]))  # the simulator would refuse a race for the same entries
    assert all(each.isnan().all() for each in with_gradients(ours, leaves, leaves[0])[:4])


@pytest.mark.parametrize(
    "arch, options",
    [
        ("sm_90a", ""),
        pytest.param("sm_90a", "portable=true", marks=pytest.mark.exhaustive),
        pytest.param("sm_100a", "", marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.parametrize("name", ["flash_attn", "flash_attn_backward"])
def test_a_hole_costs_no_more_than_padding(name, arch, options, monkeypatch):
    each = row(name, "f16", "128x1536x1x1x32x1", f"key_mask=true {options}", arch=arch)
    entry = Entry.of(each.op, each.call(), each.config)

    def bytes_read(*spans):
        """Of the inputs but the mask, by each launch. With one SM, the recording has every CTA."""
        monkeypatch.setattr(flash_formulas, "_padding_and_holes", lambda *_: showing(1536, *spans))
        recordings = record(entry, build(entry.source), (1,), None)
        return [sum(x.read for x in one.traffic if x.size > 4096 and not x.is_workspace) for one in recordings]

    whole, padded = bytes_read((0, 1536)), bytes_read((0, 768))
    assert bytes_read((0, 384), (1152, 1536)) == padded and 0 < sum(padded) < 0.6 * sum(whole)
