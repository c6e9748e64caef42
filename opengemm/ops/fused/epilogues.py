"""Which work can follow a product inside its kernel.

There, the four lanes that hold a row's sums exchange them, so that each has eight neighbours. They then work as a small
team would in a row kernel: on a range of the columns, or on a part of the row that is reduced or paired within itself.
"""

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

from opengemm.expr.builder import Builder, reduced_size
from opengemm.expr.graph import Graph, Node, Nodes, in_order
from opengemm.expr.index import Index
from opengemm.formats.table import format_named
from opengemm.ops.fused.body import Body
from opengemm.ops.fused.elements import Misfit, is_unrolled
from opengemm.ops.gemm.problem import BLACKWELL_ARCHS

VECTOR = 8
QUAD_COLS = 4 * VECTOR
_LONGEST_WHOLE_ROW = 256  # a shorter one gains nothing from partial results


def part_widths(product: Node, arch: str) -> list[int]:
    """Those that a warp can hold of this product's rows, the widest first."""
    entry = format_named(product.attrs[0])
    if entry.is_weight_only or (entry.a.is_integer and not product.dtype.is_floating_point):
        return []  # its fast kernels hold columns, not rows
    has_wide_strips = arch in ("sm_90a", *BLACKWELL_ARCHS) and entry.name != "f32" and not entry.a.is_integer
    widths = (128, 96, 64, 32) if has_wide_strips else (64, 32)
    return [width for width in widths if product.shape[-1] % width == 0 and (width != 96 or len(product.args) == 2)]


def is_elementwise(body: Body) -> bool:
    """Whether each result needs only its own sum, so that any layout of the sums will do."""
    assert body.product
    whole = Index.over("col", body.product.cols)
    is_plain = all(node.attrs[0] == whole for node in body.of_kind("sum")) and not body.of_kind("across")
    return is_plain and body.space.parts == 1 and {store.cols for store in body.stores} == {body.product.cols}


def is_in_parts(body: Body) -> bool:
    return body.space.parts > 1 or bool(body.of_kind("across"))


def run_width(body: Body) -> int:
    """How many of a row's sums the lanes work on at a time."""
    assert body.product
    if is_in_parts(body):
        return body.product.cols // body.space.parts
    return QUAD_COLS * body.product.cols // min(body.widths, default=body.product.cols)


def step_of(sum_node: Node) -> int:
    """1, or 2 where it takes one of each pair of columns."""
    return int(sum_node.attrs[0].terms[0][1])


def as_epilogue(body: Body, arch: str) -> Body:
    """Raises Misfit unless it can be one."""
    assert body.product
    product, cols = body.product, body.product.cols
    if body.folds or cols == 1 or not product.node.dtype.is_floating_point:
        raise Misfit
    if is_elementwise(body):
        return body
    if format_named(product.node.attrs[0]).is_weight_only:
        raise Misfit
    if not is_in_parts(body) and any(node.attrs[0].offset == cols // 2 > 1 for node in body.of_kind("sum")):
        body = _with_halves_paired(body, arch)
    for node in body.of_kind("sum"):
        index, (width,) = node.attrs[0], node.shape or (1,)
        if index.terms not in [(Index.over("col", width) * step).terms for step in (1, 2)] or not index.terms:
            raise Misfit
        step = step_of(node)
        first = index.offset - index.offset % step
        if first % (QUAD_COLS * step) if is_in_parts(body) else (first or width * step != cols):
            raise Misfit
    if is_in_parts(body):
        width = run_width(body)
        fits = width in part_widths(product.node, arch) and all(
            x % QUAD_COLS == 0 and x <= 2 * width for x in body.widths
        )
    else:
        fits = all(store.cols % VECTOR == 0 and cols in (store.cols, 2 * store.cols) for store in body.stores)
    if not fits:
        raise Misfit
    return body


def can_take_halves(product: Node, b_strides: Sequence[object]) -> bool:
    """Whether B's two halves can be loaded with their rows in turn."""
    is_plain = product.attrs in (("bf16",), ("f16",), ("tf32",), ("f32",)) and len(product.shape) == 2
    pitch = b_strides[0]
    return (
        is_plain and b_strides[1] == 1 and isinstance(pitch, int) and pitch % 8 == 0 and product.args[1].op != "permute"
    )


def _with_halves_paired(body: Body, arch: str) -> Body:
    assert body.product
    b, half = body.product.operands["b"], body.product.cols // 2
    is_aligned = (
        not b.offset.terms and b.offset.offset % 16 == 0 and (b.buffer.op != "input" or b.buffer.attrs[1] >= 16)
    )
    if not (can_take_halves(body.product.node, b.strides) and is_aligned and b.strides[0] >= b.shape[1]):
        raise Misfit
    nodes, col = Nodes(), Index.over("col", half)
    new: dict[Node, Node] = {}
    for node in body.nodes:
        attrs = node.attrs
        if node.op == "sum":
            if attrs[0] not in (col, col + half):
                raise Misfit
            attrs = (col * 2 + attrs[0].offset // half,)
        new[node] = nodes.make(node.op, [new[arg] for arg in node.args], attrs, node.shape, node.dtype).labelled_like(
            node
        )
    stores = tuple(store._replace(value=new[store.value]) for store in body.stores)
    return replace(body, stores=stores, product=body.product._replace(takes_halves=True))


def users_in(order: Sequence[Node]) -> Mapping[Node, list[Node]]:
    users = defaultdict(list)
    for node in order:
        for arg in node.args:
            users[arg].append(node)
    return users


def finished_form(
    product: Node, order: Sequence[Node], users: Mapping[Node, Sequence[Node]], barred: Container[Node] = ()
) -> Node:
    """The last of the pointwise steps after a product that alone is enough for all later ones, and is no wider."""
    best, inside, behind, open_uses = product, {product}, {product}, len(users[product])
    for node in order[order.index(product) + 1 :]:
        later = [arg for arg in node.args if arg in behind]
        if not later:
            continue
        behind.add(node)
        keeps_places = (node.is_pointwise and node.op != "copy") or node.op == "reshape"
        if keeps_places and node.numel == product.numel and inside.issuperset(later) and node not in barred:
            inside.add(node)
            open_uses += len(users[node]) - len(later)
            if open_uses == len(users[node]) and node.op != "reshape" and node.dtype.itemsize <= best.dtype.itemsize:
                best = node
    return best


def with_partial_results(graph: Graph, arch: str) -> tuple[Graph, list[Node]]:
    """Where a product's rows are only reduced, each tile reduces its share. Also gives those partial results."""
    order = graph.nodes
    users, build, partials = users_in(order), Builder(), []

    def width_for(reduction: Node) -> int | None:
        if reduction.op != "reduce" or reduction.attrs[1] != "last" or reduction.attrs[3:] or is_unrolled(reduction):
            return None
        source, size = reduction.args[0], reduced_size(reduction)
        ends = {
            node for node in order if node.numel == source.numel and not (node.is_pointwise or node.op == "reshape")
        }
        near = [node for node in in_order([source], ends) if node.numel == source.numel]
        products = [node for node in near if node.op == "product" and node.shape[-1] == size > _LONGEST_WHOLE_ROW]
        if not products or _is_spread_again(reduction, source.numel, users):
            return None
        if any(node.op == "reduce" and products[-1] in in_order([node]) for node in in_order([source], products)):
            return None
        return next((width for width in part_widths(products[-1], arch) if width != 96), None)

    def change(node: Node, args: list[Node]) -> Node:
        if (width := width_for(node)) is None:
            return build.make(node.op, args, node.attrs, node.shape, node.dtype)
        build.step, kind = node.step, node.attrs[0]
        parts = build.reshape(args[0], (node.numel, reduced_size(node) // width, width))

        def partial(kind: str) -> Node:
            partials.append(build.reduce(kind, parts, [2]))
            partials[-1].name = f"partial_{kind}"
            return build.reshape(partials[-1], parts.shape[:2])

        terms = partial(kind)
        if kind == "exp_sum":
            peaks = partial("peak")
            shift = build.apply("sub", peaks, build.reduce("max", peaks, [1]))
            terms = build.apply("mul", terms, build.apply("exp", shift))
        return build.reshape(build.reduce({"exp_sum": "sum", "peak": "max"}.get(kind, kind), terms, [1]), node.shape)

    return graph.rewritten(change), partials


def _is_spread_again(reduction: Node, numel: object, users: Mapping[Node, Sequence[Node]]) -> bool:
    """Whether its result meets whole rows again, which a row kernel then has to read in any case."""
    seen, stack = {reduction}, [reduction]
    while stack:
        for user in users[stack.pop()]:
            if user.numel == numel:
                return True
            stack += [] if user in seen else [user]
            seen.add(user)
    return False
