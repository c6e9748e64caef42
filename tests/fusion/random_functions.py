"""Seeded random functions, as source text, with arguments of ragged sizes."""

import random

import torch
from torch.nn import functional

_UNARY = """torch.relu(x); F.gelu(x); F.gelu(x, approximate='tanh'); F.silu(x); x.sigmoid(); x.tanh(); F.softplus(x);
F.mish(x); F.elu(x); F.leaky_relu(x, 0.1); F.hardswish(x); F.hardtanh(x, -0.5, 0.75); -x; x.abs(); x * x;
x.clamp(-1, 1); x.clamp(min=-0.25); (x.abs() + 1).log(); (x * x + 0.5).rsqrt(); (x * x + 1).sqrt(); (-x * x).exp();
x.erf(); 1.5 - x; x / 3; 2 / (x * x + 1); x.sin(); torch.where(x > 0.25, x, 0.5 * x); x.masked_fill(x < -1, 0.5);
F.logsigmoid(x); F.softsign(x); x * scale; x.clone().mul_(0.5).add_(1); x - 20; x.float().to(x.dtype)"""
_BINARY = """x + y; x - y; x * y; x / (y * y + 1); torch.maximum(x, y); torch.minimum(x, y); torch.where(y > 0, x, y);
torch.lerp(x, y, 0.25); torch.addcmul(x, x, y, value=0.5); x * y.sigmoid()"""
_ALONG_ROWS = """x.softmax(-1); x.log_softmax(-1); F.layer_norm(x, x.shape[-1:]);
F.rms_norm(x, x.shape[-1:], eps=1e-3); F.normalize(x, dim=-1, eps=1e-3); x - x.amax(-1, keepdim=True);
x - x.mean(-1, keepdim=True); x * x.std(-1, keepdim=True); x - x.logsumexp(-1, keepdim=True);
x + x.min(-1, keepdim=True).values; x - x.mean(0); x * x.sum(-1, keepdim=True).tanh()"""
_ON_PAIRS = """F.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1]; F.glu(x); x[..., ::2] * x[..., 1::2].tanh();
torch.cat([-x[..., n // 2 :], x[..., : n // 2]], -1) * x;
torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) + x; F.max_pool1d(x, 2); F.avg_pool1d(x, 2);
x.unflatten(-1, (2, -1)).softmax(-1).flatten(-2)"""
_ON_GROUPS = """F.rms_norm(x.unflatten(-1, (-1, 32)), (32,), eps=1e-3).flatten(-2);
x.unflatten(-1, (-1, 32)).amax(-1); F.group_norm(x.flatten(0, -2), n // 32).view_as(x)"""
_RESHAPING = """x[..., 1:]; F.pad(x, (2, 1)); torch.cat([x, x.tanh()], -1); F.avg_pool1d(x, 3, 2, 1); x.roll(3, -1);
F.max_pool1d(x, 3, 1, 1)"""
_ENDS = """x.sum(-1); x.amax(-1); x.amin(-1, keepdim=True); x.logsumexp(-1); x.var(-1); x.mean(); x.sum(0); x.max();
x.norm(dim=-1); x.amax(0); x.float(); x.transpose(-1, -2)"""
_WIDTHS = (24, 33, 64, 96, 100, 128, 160, 257, 320, 384, 1000)


def _any_of(chance, table):
    return chance.choice(table.split(";")).strip()


def random_function(seed):
    """Its source, the function, and its arguments."""
    chance, values = random.Random(seed), torch.Generator().manual_seed(seed)
    rows = chance.choice([(1,), (3,), (37,), (77,), (150,), (2, 19), (3, 50)])
    args = {"x": torch.randn(*rows, chance.choice(_WIDTHS), generator=values), "scale": chance.uniform(0.5, 2)}
    names, lines, results = {"torch": torch, "F": functional, **args}, [], []

    def argument(*shape, size=1):
        name = f"a{len(args)}"
        args[name] = names[name] = size * torch.randn(shape, generator=values)
        return name

    def run(line):
        lines.append(line)
        exec(line, names)

    for step in range(chance.randint(2, 6)):
        n, kind = names["x"].shape[-1], chance.random()
        run(f"n = {n}")
        if kind < (0.6 if step == 0 else 0.1):
            width = chance.choice(_WIDTHS)
            weight = (
                argument(width, n, size=n**-0.5) if chance.random() < 0.7 else argument(n, width, size=n**-0.5) + ".T"
            )
            run(f"x = F.linear(x, {weight}{', ' + argument(width) if chance.random() < 0.6 else ''})")
        elif kind < 0.35 or n < 8:
            run(f"x = {_any_of(chance, _UNARY)}")
        elif kind < 0.6:
            shapes = [(*rows, n), (n,), (*rows, 1), (), (rows[-1], n), (rows[0], *[1] * (len(rows) - 1), n)]
            run(f"y = {argument(*chance.choice(shapes))}")
            run(f"x = {_any_of(chance, _BINARY)}")
        elif kind < 0.75:
            run(f"x = {_any_of(chance, _ALONG_ROWS)}")
        elif kind < 0.83 and n % 32 == 0:
            run(f"x = {_any_of(chance, _ON_GROUPS)}")
        elif kind < 0.95 and n % 2 == 0:
            run(f"x = {_any_of(chance, _ON_PAIRS)}")
        else:
            run(f"x = {_any_of(chance, _RESHAPING)}")
        if chance.random() < 0.12:
            results.append(f"kept{step}")
            run(f"kept{step} = x")
    if chance.random() < 0.4 and names["x"].shape[-1] > 1:
        run(f"x = {_any_of(chance, _ENDS)}")
    source = "\n    ".join([f"def function({', '.join(args)}):", *lines, f"return {', '.join(['x', *results])}"])
    exec(source, names := {"torch": torch, "F": functional})
    return source, names["function"], list(args.values())
