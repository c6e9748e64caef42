"""One call of each kernel-set function but the products, with what torch says its tensors then hold."""

from typing import NamedTuple

import torch
from torch.nn import functional

from opengemm.compat.kernel_set import DType, QuantMode

F16, F32, I32 = torch.float16, torch.float32, torch.int32
ROWS, COLS = 6, 40
MATRIX = {"rows": ROWS, "cols": COLS}
HALF = {"dtype": DType.F16}


class Use(NamedTuple):
    function: str
    arguments: dict
    for_addresses: dict  # what tensors would have told
    expected: dict
    returned: str = ""  # if not the expected tensors
    roundings: int = 1  # to f16, of which a product on tensor cores has several

    @property
    def name(self):
        return self.function

    def run(self, ks, device, as_addresses=False):
        """The tensors after the call, on the CPU."""
        tensors = {name: each.to(device, copy=True) for name, each in self.arguments.items() if torch.is_tensor(each)}
        passed = {name: each.data_ptr() for name, each in tensors.items()} if as_addresses else tensors
        module, function = self.function.split(".")
        arguments = {**self.arguments, **passed, **(self.for_addresses if as_addresses else {})}
        result = getattr(getattr(ks, module), function)(**arguments)
        results = result if isinstance(result, tuple) else (result,)
        for got, name in zip(results, self.returned.split() or self.expected, strict=True):
            assert got is arguments[name]
        return {name: each.cpu() for name, each in tensors.items()}

    def check(self, tensors, wanted=None):
        for name, got in tensors.items():
            want = (wanted or self.expected).get(name, self.arguments[name])
            tolerance = {F16: 1e-3 * self.roundings, F32: 1e-5}.get(got.dtype, 0) * (name in self.expected)
            torch.testing.assert_close(
                got.double(),
                want.double(),
                rtol=tolerance,
                atol=tolerance,
                msg=lambda text, name=name: f"{name}: {text}",
            )


_generator = torch.Generator().manual_seed(0)


def noise(*shape, dtype=F16):
    return torch.randn(shape or (ROWS, COLS), generator=_generator).to(dtype)


def ints(*values, dtype=I32):
    return torch.tensor(values, dtype=dtype)


def gradients(function, grad_out, *inputs):
    leaves = [each.double().requires_grad_() for each in inputs]
    return torch.autograd.grad(function(*leaves), leaves, grad_out.double())


def pointwise():
    a, b, dy = noise(), noise(), noise()
    x, y = a.double(), b.double()
    flat, gated = {"n": ROWS * COLS, **HALF}, {"rows": ROWS, "inter": COLS, **HALF}

    def use(function, expected, told=flat, **arguments):
        return Use(function, {"out": noise(), **arguments}, told, {"out": expected})

    yield use("elementwise.add", x + y, a=a, b=b)
    yield Use("elementwise.add_residual", {"residual": a, "x": b}, flat, {"residual": x + y})
    yield use("elementwise.mul", x * y, a=a, b=b)
    yield use("elementwise.scale", 0.3 * x, x=a, scale=0.3)
    yield use("elementwise.axpby", 2 * x - 0.5 * y, a=a, alpha=2.0, b=b, beta=-0.5)
    yield Use(
        "elementwise.cast",
        {"out": torch.zeros(4, dtype=torch.int8), "dst_dtype": DType.I8, "inp": torch.tensor([-1.9, 2.9, 300, -300])},
        {"src_dtype": DType.F32, "n": 4},
        {"out": ints(-1, 2, 127, -128)},
    )
    yield use("activation.relu", x.relu(), input=a)
    yield use("activation.silu", functional.silu(x), input=a)
    yield use("activation.gelu", functional.gelu(x, approximate="tanh"), input=a, tanh_approx=True)
    yield use("activation.swiglu", functional.silu(x) * y, gated, gate=a, up=b)
    yield use("activation.swiglu_packed", functional.silu(x) * y, gated, input=torch.cat([a, b], 1))
    yield use("activation.geglu", functional.gelu(x) * y, gated, gate=a, up=b)
    grads = dict(zip(["grad_gate", "grad_up"], gradients(lambda g, u: functional.silu(g) * u, dy, a, b), strict=True))
    buffers = {"grad_gate": noise(), "grad_up": noise(), "grad_out": dy, "gate": a, "up": b}
    yield Use("activation.swiglu_backward", buffers, gated, grads)


def norms():
    x, added, dy, w, bias, told = noise(), noise(), noise(), noise(COLS), noise(COLS), {**MATRIX, **HALF}

    def rms(x, w):
        return functional.rms_norm(x.double(), (COLS,), w.double(), 0.25)

    def layer(x, w, bias):
        return functional.layer_norm(x.double(), (COLS,), w.double(), bias.double(), 0.25)

    given = {"input": x, "weight": w, "eps": 0.25}
    yield Use("norm.rms_norm", {"out": noise(), **given}, told, {"out": rms(x, w)})
    yield Use(
        "norm.rms_norm_residual",
        {"out": noise(), "residual_out": noise(), "residual": added, **given},
        told,
        {"out": rms(x + added, w), "residual_out": x + added},
    )
    yield Use("norm.layer_norm", {"out": noise(), "bias": bias, **given}, told, {"out": layer(x, w, bias)})
    sums = {"grad_weight_fp32": noise(COLS, dtype=F32), "grad_bias_fp32": noise(COLS, dtype=F32)}
    for name, function, inputs in (("rms_norm", rms, (x, w)), ("layer_norm", layer, (x, w, bias))):
        dx, *terms = gradients(function, dy, *inputs)
        totals = dict(zip(sums, terms, strict=False))  # as in the original, they replace what the buffers held
        arguments = {"grad_input": noise(), **{key: sums[key] for key in totals}, "grad_out": dy, **given}
        yield Use(f"norm.{name}_backward", arguments, told, {"grad_input": dx, **totals})


def turned(x, cos, sin, interleaved=False):
    x = x.double()
    first, second = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    z = torch.complex(first, second) * torch.complex(cos.double(), sin.double())[:, None]
    return torch.view_as_real(z).flatten(-2) if interleaved else torch.cat([z.real, z.imag], -1)


def positions_and_caches():
    q, k, angles, at = noise(3, 4, 16), noise(3, 2, 16), noise(5, 8), ints(4, 0, 2)
    cos, sin = angles.cos(), angles.sin()
    sizes = {"num_tokens": 3, "num_q_heads": 4, "num_kv_heads": 2, "head_dim": 16}
    tables = {"cos": cos[:3], "sin": sin[:3], **sizes}
    yield Use(
        "rope.rope",
        {"q_out": -q, "k_out": -k, "q": q, "k": k, **tables},
        HALF,
        {"q_out": turned(q, cos[:3], sin[:3]), "k_out": turned(k, cos[:3], sin[:3])},
    )
    arguments = {"q": q, "k": None, "interleaved": True, **tables}
    yield Use("rope.rope_inplace", arguments, HALF, {"q": turned(q, cos[:3], sin[:3], True)}, "q k")
    yield Use(
        "rope.rope_gather",
        {"q": q, "k": k, "cos_cache": cos, "sin_cache": sin, "positions": at, **sizes},
        HALF,
        {"q": turned(q, cos[at], sin[at]), "k": turned(k, cos[at], sin[at])},
    )
    yield Use(
        "rope.rope_backward",
        {"grad_q": q, "grad_k": k, **tables},
        HALF,
        {"grad_q": turned(q, cos[:3], -sin[:3]), "grad_k": turned(k, cos[:3], -sin[:3])},
    )
    caches, new = {"k_cache": noise(3, 2, 4, 16), "v_cache": noise(3, 2, 4, 16)}, {"key": k, "value": noise(3, 2, 16)}
    filled = {name: cache.clone() for name, cache in caches.items()}
    for cache, tokens in zip(filled.values(), new.values(), strict=True):
        cache[2, :, 1], cache[0, :, 3] = tokens[0], tokens[2]
    sizes = {"num_tokens": 3, "num_kv_heads": 2, "head_dim": 16, "block_size": 4}
    yield Use("attention.reshape_and_cache", {**caches, **new, "slot_mapping": ints(9, -1, 3), **sizes}, HALF, filled)


def quantisers():
    # Scales that are powers of two make every code exact.
    scales = 2.0 ** -torch.arange(ROWS)
    whole, fp8 = (20 * noise()).to(torch.int8), noise().to(torch.float8_e5m2)
    whole[:, 0], fp8[0, 0] = -127, 57344
    for kind, codes, scale, how in (
        ("int8", whole, scales, {}),
        ("fp8", fp8, scales[2:3], {"fp8_dtype": DType.F8E5M2, "mode": QuantMode.PER_TENSOR}),
    ):
        x, how = codes.float() * scale[:, None], {**MATRIX, **how}
        arguments = {"out": torch.zeros_like(codes), "scale": -scale, "input": x, **how}
        yield Use(f"quant.quantize_{kind}", arguments, {"in_dtype": DType.F32}, {"out": codes, "scale": scale})
        arguments = {"out": -x, "input": codes, "scale": scale, **how}
        yield Use(f"quant.dequantize_{kind}", arguments, {"out_dtype": DType.F32}, {"out": x})
    words, scale, zero = ints(0x76543210, -0x01234568)[:, None].repeat(1, 8), noise(2, 8), noise(2, 8)
    tables = {"qweight_packed": words, "scales": scale, "zeros": zero, "k": 16, "n": 8, "group_size": 8}
    values = (torch.arange(16).view(2, 8, 1) - zero.double()[:, None]) * scale[:, None]
    yield Use(
        "quant.dequantize_int4",
        {"out": noise(16, 8), **tables},
        {"out_dtype": DType.F16},
        {"out": values.flatten(0, 1)},
    )


def sampling():
    x, sizes, tokens = noise(), {"num_seqs": ROWS, "vocab_size": COLS}, torch.full((ROWS,), -1, dtype=I32)
    given = {"out": noise(), "input": x, **MATRIX}
    yield Use("sampling.softmax", {**given, "temperature": 0.0}, HALF, {"out": x.double().softmax(1)})
    yield Use("sampling.log_softmax", given, HALF, {"out": x.double().log_softmax(1)})
    yield Use("sampling.argmax", {"out_tokens": tokens, "logits": x, **sizes}, HALF, {"out_tokens": x.argmax(1)})
    # Philox's first word for a key and counter of zeros is 0.399 of its range; and 0 is no greedy temperature.
    arguments = {"out_tokens": ints(-1), "logits": torch.zeros(1, 1000, dtype=F16), "num_seqs": 1, "vocab_size": 1000}
    per_row = {"temperatures": torch.zeros(1), "top_ks": ints(0), "top_ps": torch.ones(1), "out_probs": torch.zeros(1)}
    yield Use(
        "sampling.sample", arguments | per_row, HALF, {"out_tokens": ints(399), "out_probs": torch.tensor([1e-3])}
    )


def training():
    table, ids, dy, sums = noise(5, COLS), ints(4, 0, 4, 2, 1, 4, dtype=torch.int64), noise(), noise(5, COLS, dtype=F32)
    given, told = {"indices": ids, "num_tokens": ROWS, "embed_dim": COLS}, {"indices_i64": True, **HALF}
    yield Use("embedding.embedding_lookup", {"out": noise(), "table": table, **given}, told, {"out": table[ids]})
    arguments = {"grad_table_fp32": sums, "grad_out": dy, **given}
    yield Use("embedding.embedding_backward", arguments, told, {"grad_table_fp32": sums.index_add(0, ids, dy.float())})

    targets, ones = ints(3, 39, 7, 0, 7, 11), torch.ones(ROWS)

    def loss(logits):
        return functional.cross_entropy(logits, targets.long(), ignore_index=7, label_smoothing=0.1, reduction="none")

    given = {"targets": targets, "num_tokens": ROWS, "vocab": COLS, "ignore_index": 7, "label_smoothing": 0.1}
    yield Use(
        "loss.cross_entropy",
        {"losses": ones, "grad_logits": noise(), "logits": dy, **given},
        HALF,
        {"losses": loss(dy.double()), "grad_logits": gradients(loss, ones, dy)[0]},
    )
    hidden, weight = noise(ROWS, 8, dtype=F32), noise(COLS, 8, dtype=F32)
    dx, dw = gradients(lambda x, w: loss(x @ w.T), ones, hidden, weight)
    results = {"losses": ones, "grad_hidden": -hidden, "grad_weight_fp32": -weight}
    yield Use(
        "loss.fused_linear_cross_entropy",
        {**results, "hidden": hidden, "weight": weight, "hidden_dim": 8, "chunk_size": 4, **given},
        {"dtype": DType.F32},
        {"losses": loss(hidden.double() @ weight.double().T), "grad_hidden": dx, "grad_weight_fp32": dw},
    )


def optimisers():
    master, grad, zeros = noise(dtype=F32), noise(), torch.zeros(ROWS, COLS)
    given = {"param": noise(), "grad": grad, "master_param": master, "lr": 0.1, "weight_decay": 0.2, "grad_scale": 4.0}
    for name, kind, settings, ours, states in (
        (
            "adamw",
            torch.optim.AdamW,
            {"betas": (0.8, 0.7), "eps": 0.01},
            {"step": 1, "beta1": 0.8, "beta2": 0.7, "eps": 0.01},
            {"exp_avg": "exp_avg", "exp_avg_sq": "exp_avg_sq"},
        ),
        (
            "sgd_momentum",
            torch.optim.SGD,
            {"momentum": 0.8, "nesterov": True},
            {"momentum_factor": 0.8, "nesterov": True},
            {"momentum": "momentum_buffer"},
        ),
    ):
        param = master.double()
        param.grad = grad.double() / 4
        optimizer = kind([param], lr=0.1, weight_decay=0.2, **settings)
        optimizer.step()
        expected = {"param": param, "master_param": param, **{k: optimizer.state[param][v] for k, v in states.items()}}
        arguments = {**given, **ours, **dict.fromkeys(states, zeros)}
        yield Use(f"optimizer.{name}", arguments, {"n": ROWS * COLS, **HALF}, expected, "param")


def routing():
    logits, bias = torch.tensor([[0.0, 2, 1, 2], [3, -9, 1, 2]], dtype=F16), torch.tensor([0, 0, 0.5, 0], dtype=F16)
    given = {"out_weights": noise(2, 2, dtype=F32), "out_indices": torch.zeros(2, 2, dtype=I32), "logits": logits}
    given |= {"num_tokens": 2, "num_experts": 4, "top_k": 2, "renormalize": False}
    chosen = torch.tensor([[1, 3], [0, 3]])
    expected = {"out_weights": logits.double().softmax(1).gather(1, chosen), "out_indices": chosen}
    yield Use("moe.gate_softmax_topk", given, HALF, expected)
    yield Use(
        "moe.gate_sigmoid_group_topk",
        {**given, "n_group": 2, "topk_group": 1, "correction_bias": bias, "routed_scaling_factor": 2.5},
        HALF,
        {"out_weights": 2.5 * logits[:, 2:].double().sigmoid(), "out_indices": torch.tensor([[2, 3], [2, 3]])},
    )
    # No expert has two pairs, since kernel-set leaves their order open.
    ids, sizes = ints(2, 0, 3, 1), {"num_tokens": 2, "top_k": 2}
    arguments = {"sorted_token_ids": -ids, "expert_offsets": torch.zeros(6, dtype=I32), "num_experts": 5, **sizes}
    expected = {"sorted_token_ids": ids, "expert_offsets": ints(0, 1, 2, 2, 3, 4)}
    yield Use("moe.compute_permutation", {**arguments, "topk_indices": ints(1, 4, 0, 3).view(2, 2)}, {}, expected)
    x, rows, weights = noise(2, COLS), noise(4, COLS), noise(2, 2, dtype=F32)
    given = {"permuted": rows, "sorted_token_ids": ids, "hidden": COLS, **sizes}
    yield Use("moe.permute", {**given, "input": x}, HALF, {"permuted": x[[1, 0, 1, 0]]})
    combined = (rows[[1, 3, 0, 2]].view(2, 2, COLS) * weights[..., None]).sum(1)
    yield Use("moe.unpermute", {**given, "out": x, "routing_weights": weights}, HALF, {"out": combined})


def attended(q, k, v, causal=False, scale=None):
    """On [rows, heads, width]: the result, and the log-sum-exp as [heads, rows]."""
    q, k, v = (each.double().repeat_interleave(q.shape[1] // each.shape[1], 1).transpose(0, 1) for each in (q, k, v))
    scores = q @ k.mT * (scale or q.shape[2] ** -0.5)
    if causal:
        scores = scores + torch.full(scores.shape[1:], -torch.inf).triu(k.shape[1] - q.shape[1] + 1)
    return (scores.softmax(2).nan_to_num() @ v).transpose(0, 1), scores.logsumexp(2).clamp(min=torch.finfo(F32).min)


def attention():
    q, k, v, dy = noise(2, 5, 2, 32), noise(2, 7, 1, 32), noise(2, 7, 1, 32), noise(2, 5, 2, 32)
    heads = {"num_heads": 2, "num_kv_heads": 1, "head_dim": 32}

    def dense(*qkv):
        outs, sums = zip(*(attended(*each, causal=True) for each in zip(*qkv, strict=True)), strict=True)
        return torch.stack(outs), torch.cat(sums, 1)

    out, lse = dense(q, k, v)
    given = {"q": q, "k": k, "v": v, "batch": 2, "seqlen_q": 5, "seqlen_k": 7, "causal": True, **heads}
    blank = {"out": -q, "softmax_lse": noise(2, 10, dtype=F32)}
    yield Use("attention.flash_attn", {**given, **blank}, HALF, {"out": out, "softmax_lse": lse}, "out")
    grads = dict(zip(("grad_q", "grad_k", "grad_v"), gradients(lambda *x: dense(*x)[0], dy, q, k, v), strict=True))
    saved = {"grad_out": dy, "out": out.half(), "softmax_lse": lse.float(), "grad_q": q, "grad_k": k, "grad_v": v}
    yield Use("attention.flash_attn_backward", {**given, **saved}, HALF, grads, roundings=3)

    q, k, v = (each.flatten(0, 1) for each in (q, k, v))
    outs, sums = zip(attended(q[:7], k[:3], v[:3], True, 0.3), attended(q[7:], k[3:], v[3:], True, 0.3), strict=True)
    bounds = {"cu_seqlens_q": ints(0, 7, 10), "cu_seqlens_k": ints(0, 3, 14), "max_seqlen_q": 7, "max_seqlen_k": 11}
    given = {**blank, "out": -q, "q": q, "k": k, "v": v, "batch": 2, "softmax_scale": 0.3, "causal": True, **heads}
    expected = {"out": torch.cat(outs), "softmax_lse": torch.cat(sums, 1)}
    yield Use("attention.flash_attn_varlen", {**given, **bounds}, HALF, expected, "out")

    paging = {"block_tables": ints(2, 0, 1, 1), "seq_lens": ints(6, 0), "num_seqs": 2}
    paging = {**paging, "block_size": 4, "max_blocks_per_seq": 2, "out": q[2:4]}
    k, v = noise(3, 1, 4, 32), noise(3, 1, 4, 32)
    out = attended(q[:1], *(each[[2, 0]].view(8, 1, 32)[:6] for each in (k, v)))[0]
    given = {"q": q[:2], "k_cache": k, "v_cache": v, "softmax_scale": -1.0, **heads, **paging}
    yield Use("attention.paged_attn_decode", given, HALF, {"out": torch.cat([out, 0 * out])})
    q_pe, cache = noise(2, 2, 16), noise(3, 4, 48)
    entries = cache[[2, 0]].view(8, 1, 48)[:6]
    out = attended(torch.cat([q[:1], q_pe[:1]], 2), entries, entries[..., :32])[0]
    given = {"q_nope": q[:2], "q_pe": q_pe, "kv_cache": cache, "num_heads": 2, "kv_lora_rank": 32, "rope_dim": 16}
    yield Use("attention.mla_decode", {**given, **paging}, HALF, {"out": torch.cat([out, 0 * out])})


FAMILIES = pointwise, norms, positions_and_caches, attention, quantisers, sampling, training, optimisers, routing
USES = [use for family in FAMILIES for use in family()]
