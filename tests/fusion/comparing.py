"""Holds a fused function to the same function in float64: it may be about as far off as torch is in the same type."""

import copy

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import opengemm as og

_FLOORS = {torch.float32: 2e-5, torch.bfloat16: 2**-7, torch.float16: 2**-10}


def _results(function, module, args, dtype, device, gradients):
    def moved(x):
        if not isinstance(x, torch.Tensor):
            return x
        x = x.detach().to(device, dtype if x.is_floating_point() else None)
        return x.requires_grad_(gradients and x.is_floating_point())

    args = [moved(x) for x in args]
    with torch.set_grad_enabled(gradients):
        results = tree_leaves(function(*args))
    found = {f"result {place}": result for place, result in enumerate(results)}
    if ends := [result for result in results if result.requires_grad]:
        seeded = torch.Generator().manual_seed(1)
        grads = [torch.randn(end.shape, generator=seeded).bfloat16().to(end) for end in ends]
        named = {f"argument {place}": x for place, x in enumerate(args) if getattr(x, "requires_grad", False)}
        named |= dict(module.named_parameters()) if module else {}
        for name, grad in zip(
            named, torch.autograd.grad(ends, list(named.values()), grads, allow_unused=True), strict=True
        ):
            found[f"gradient of {name}"] = torch.zeros_like(named[name]) if grad is None else grad
    return {name: each.detach().cpu() for name, each in found.items()}


def assert_agrees(function, args, dtype, device, gradients=True):
    module = function if isinstance(function, nn.Module) else None
    args = [x.to(dtype) if isinstance(x, torch.Tensor) and x.is_floating_point() else x for x in args]

    def run(wrap, wide, device):
        own = module and copy.deepcopy(module).to(dtype).to(device, wide)
        return _results(wrap(own if module else function), own, args, wide, device, gradients)

    ours, torchs, truth = (
        run(og.fuse, dtype, device),
        run(lambda f: f, dtype, device),
        run(lambda f: f, torch.float64, "cpu"),
    )
    assert {name: (x.shape, x.dtype) for name, x in ours.items()} == {
        name: (x.shape, x.dtype) for name, x in torchs.items()
    }
    for name, true in truth.items():
        if not true.is_floating_point():
            assert (ours[name] != true).sum() <= 2 * (torchs[name] != true).sum(), name
            continue
        true, is_finite = true.double(), true.isfinite()
        torch.testing.assert_close(ours[name].double()[~is_finite], true[~is_finite], equal_nan=True, msg=name)
        # In f32 each element counts. In 16 bits a rounding may tip a comparison, and move single ones far.
        order = torch.inf if dtype == torch.float32 else 2

        def size(x):
            return torch.linalg.vector_norm(x[is_finite], order) if is_finite.any() else 0  # noqa: B023

        error, usual = size(ours[name].double() - true), size(torchs[name].double().nan_to_num(0, 0, 0) - true)
        assert error <= 3 * usual + _FLOORS[dtype] * size(true) + 1e-6, f"{name}: {error:.3g}, torch {usual:.3g}"
