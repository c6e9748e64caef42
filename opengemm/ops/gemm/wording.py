"""How a GEMM is described to people: in messages, at the head of its source, and in its header."""

from opengemm.ops.gemm import placement
from opengemm.ops.gemm.problem import GATED, GemmProblem
from opengemm.ops.gemm.tensors import GemmCall, k_of, slots


def layout(problem: GemmProblem) -> str:
    return "nt"[problem.transposed_a] + "tn"[problem.transposed_b]


def label(call: GemmCall) -> str:
    problem, batch = call.problem, call.sizes.get("batch")
    remarks = {
        f"{batch} groups" if problem.grouped or problem.grouped_k else f"batch of {batch}": problem.batch,
        f"layout {layout(problem)}": problem.transposed_a or problem.transposed_b,
        f"{problem.scale_a} scale_a": problem.scale_a != "none",
        f"{problem.scale_b} scale_b": problem.scale_b != "none",
        "alpha": problem.alpha,
        "c": problem.c != "none",
        "bias": problem.bias != "none",
        problem.activation: problem.activation != "none",
        "halves": problem.halves,
        "gate_constants": problem.gate_constants,
        "pre_activation": problem.pre_activation,
        "gathered": problem.gathers,
        "fast_accum": problem.fast_accum,
        "by columns": problem.out_order == "col",
        "batch_invariant": problem.batch_invariant,
        "portable": problem.portable,
    }
    plain = f"{problem.dtype} {call.sizes['m']}x{problem.n}x{k_of(call)} -> {problem.out}"
    return ", ".join([plain, *(remark for remark, applies in remarks.items() if applies)])


def purpose(problem: GemmProblem) -> str:
    scope = ", by groups of rows" if problem.grouped else ", batched" if problem.batch else ""
    scope, k = ", by groups along K" if problem.grouped_k else scope, "K" if problem.dynamic_k else problem.k
    product = f"A[M, {k}] * B[{problem.n}, {k}]^T"
    if problem.has_epilogue:
        product = f"epilogue({product})"
    return f"C[M, {problem.out_cols}] = {product}{scope}, {problem.dtype} in, {problem.out} out, for {problem.arch}."


def formula(problem: GemmProblem) -> str:
    a, b = (f"(scale_{name} * {name})" if getattr(problem, f"scale_{name}") != "none" else name for name in "ab")
    terms = {f"{'alpha * ' * problem.alpha}{a} * {b}^T": True, "beta * c": problem.c != "none"}
    total = " + ".join(term for term, present in {**terms, "bias": problem.bias != "none"}.items() if present)
    if problem.is_gated:
        gates, ups = ("first half", "second half") if problem.halves else ("even columns", "odd columns")
        if problem.gate_constants:
            return f"gated({gates} of z, {ups} of z), where z = {total}"
        return f"{GATED[problem.activation]}({gates} of z) * ({ups} of z), where z = {total}"
    return total if problem.activation == "none" else f"{problem.activation}({total})"


def contract(call: GemmCall) -> list[str]:
    problem, entry = call.problem, call.problem.format
    tensors, k = slots(problem, call.sizes), "k" if problem.dynamic_k else problem.k

    def shape(name: str, *sizes: object) -> str:
        return f"{name:<4} [{', '.join(map(str, ['batch'] * ('batch' in tensors[name].sizes) + list(sizes)))}]"

    lines = [f"out = {formula(problem)}"] if problem.has_epilogue or problem.has_block_factors else []
    if problem.gate_constants:
        lines.append("gated(gate, up) = (clamp(up, -up_limit, up_limit) + up_offset) * g * sigmoid(sigmoid_scale * g),")
        lines.append("     where g = min(gate, gate_limit)")
    of_a = ("m", k) if not problem.gathers else ("tokens", k) if problem.grouped else ("m", "tokens")
    for name, sizes_seen in (("a", of_a), ("b", (problem.n, k))):
        element, contiguous = entry.element(name), "columns" if tensors[name].fixed == ("row",) else "rows"
        rule = f"{contiguous} contiguous and {placement.alignment(problem, name)}-byte aligned"
        packing = f", packed into rows of {entry.columns(name, problem.k)} bytes" if element.is_packed else ""
        if name == "b" and entry.is_weight_only:
            packing = ", the data of og.prepare_weight"
        lines.append(
            f"{shape(name, *sizes_seen)} {element.name}{packing}; {rule if tensors[name].fixed else 'any strides'}"
        )
    if entry.scale and entry.is_weight_only:
        lines.append("sfb: the scales of og.prepare_weight")
    elif entry.scale:
        lines.append(
            f"sfa, sfb: one {entry.scale.name} scale per {entry.block} values of a row, in the 128x4 blocked layout"
        )
    if problem.grouped:
        lines.append("offsets [batch + 1] s32: rows offsets[g] to offsets[g + 1] - 1 of a are multiplied by b[g]")
        outcome = "the kernel traps" if problem.out_element.is_integer else "all of out is NaN"
        lines.append(f"     They lie from 0 to m and do not fall; else {outcome}. Rows in no group are not written")
    if problem.grouped_k:
        lines.append("offsets [batch + 1] s32: out[g] sums over columns offsets[g] to offsets[g + 1] - 1 of a and b")
        lines.append("     They lie from 0 to k and do not fall; else the kernel traps")
    if problem.gathers:
        length, line = ("m", "row") if problem.grouped else ("k", "column")
        lines.append(f"gather [{length}] s32: {line} i of the product's a is {line} gather[i] of the given one")
        lines.append("     Those in a group lie from 0 to tokens - 1; else the kernel traps")
    if problem.halves:
        lines.append("The rows of b are those of the gate, and then those of the up projection")
    elif problem.is_gated:
        lines.append("The rows of b alternate between the gate and the up projection, as og.interleave gives them")
    if problem.c != "none":
        rule = "any strides" if problem.strided_along_n else "rows contiguous"
        lines.append(f"{shape('c', 'm', problem.n)} {problem.c}; {rule}; may be out itself")
    if problem.bias != "none":
        lines.append(f"{shape('bias', problem.n)} {problem.bias}")
    for name in filter(tensors.__contains__, ("scale_a", "scale_b")):
        kind, sizes = getattr(problem, name), tensors[name].sizes
        rows = "m" if name == "scale_a" and kind != "tensor" else sizes["row"]
        covers = {"tensor": "a whole matrix", "row": "each row", "block": f"each {1 if rows == 'm' else 128}x128 block"}
        lines.append(f"{shape(name, rows, sizes['col'])} f32: a factor for {covers[kind]} of {name[-1]}")
    rules = {"row": "rows contiguous and 16-byte aligned", "col": "columns contiguous", "any": "any strides"}
    stacking = "; matrices a multiple of 16 bytes apart" * (problem.out_order == "col" and problem.batch > 0)
    lines.append(
        f"{shape('out', 'm', problem.out_cols)} {problem.out}; {rules[problem.out_order]}{stacking}; overlaps no input"
    )
    if problem.pre_activation:
        lines.append(
            f"pre_activation [m, {problem.n}] {problem.out}: the activation's input; contiguous, 16-byte aligned"
        )
    unit = "elements (bytes, where packed)" if entry.a.is_packed or entry.b.is_packed else "elements"
    others = ", k from 1 to 2^30" * problem.dynamic_k + ", and batch from 0 to 2^24" * (problem.batch > 0)
    return [*lines, f"Strides count {unit}. m is from 0 to 2^30{others}."]
