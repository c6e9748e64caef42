"""Cuts a graph into few kernels: decides which nodes are stored, and which of those share a kernel."""

import contextlib
import graphlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from opengemm.expr.builder import reduced_size
from opengemm.expr.graph import VIEWS, Graph, Node, in_order
from opengemm.expr.names import Names
from opengemm.expr.sizes import divides, is_fixed, magnitude
from opengemm.ops.fused import epilogues
from opengemm.ops.fused.body import Body, Product, Space
from opengemm.ops.fused.elements import Lowering, Misfit, MustStore, behind_copies, is_unrolled, placed

_ENOUGH_COLS = 1024  # for a kernel with no reduction, whose rows are its own choice
_FEWEST_COLS = 64
_LONGEST_FOLDED_ROW = 16384  # where rows are reduced too, a team keeps a total for each column in its registers
_MOST_TENSORS = 24  # of a kernel that others join, so that its loads fit in registers


class Cut(NamedTuple):
    graph: Graph
    kernels: list[Body]  # in the order of their launches
    stored: set[Node]  # the nodes that pass through memory, in their own types


@dataclass(eq=False)
class _Group:
    roots: list[Node]
    body: Body


def cut(graph: Graph, arch: str) -> Cut:
    graph, partials = epilogues.with_partial_results(graph, arch)
    cutter = _Cutter(graph, arch, partials)
    while True:
        try:
            kernels = cutter.kernels()
        except MustStore as must:
            cutter.store(must.node)
        else:
            _name_buffers(graph, kernels)
            written = {buffer for body in kernels for buffer in body.written}
            return Cut(graph, kernels, {node for node, buffer in cutter.stored.items() if buffer in written})


class _Cutter:
    def __init__(self, graph: Graph, arch: str, partials: Sequence[Node]) -> None:
        self._graph, self._arch, self._order = graph, arch, graph.nodes
        self._sealed: set[Node] = set()
        self.stored = {node: node for node in graph.inputs}  # with the buffer of each
        for output in graph.outputs:
            node = output.args[0]
            node = node.args[0] if node.op == "reshape" else node
            self.stored[node if node.args and node not in self.stored else output] = output
        users = epilogues.users_in(self._order)
        products = [node for node in self._order if node.op == "product"]
        for node in (*products, *(epilogues.finished_form(x, self._order, users) for x in products), *partials):
            self.stored.setdefault(node, node)

    def store(self, node: Node) -> None:
        if node in self.stored:  # then its own kernel has found no loops that suit all its operands
            if not (others := [arg for arg in node.args if arg not in self.stored]):
                raise NotImplementedError(f"og.fuse has no kernel for this {node.step or node.op} ({node.line})")
            return self.store(others[0])
        self.stored[node] = node
        if node.op == "reduce" and node.attrs[3:]:  # it is compared with its operand, so both must see the same bits
            while node.op in VIEWS or (node.op == "reduce" and node.attrs[3:]):
                node = node.args[0]
            self.stored.setdefault(node, node)
            self._sealed.add(node)

    def kernels(self) -> list[Body]:
        roots = [node for node in self._order if node in self.stored and node.op != "input"]
        alone = {root: self._alone(root) for root in reversed(roots)}
        needed = set(self._graph.outputs)
        for root, body in alone.items():
            needed.update(body.read if self.stored[root] in needed else ())
        groups: list[_Group] = []
        for root in roots:
            if self.stored[root] in needed:
                groups.append(group := _Group([root], alone[root]))
                while merged := self._merged(group, groups):
                    group = merged
        return _without_unread(_in_launch_order(groups), self._graph.outputs)

    def _alone(self, root: Node) -> Body:
        if root.op == "product":
            names = ("a", "b", *root.attrs[1:])
            product = Product(
                root, {name: placed(arg, self.stored) for name, arg in zip(names, root.args, strict=True)}
            )
            return self._body([root], Space(math.prod(root.shape[:-1])), product)
        fold = self._fold_behind(root)
        source = fold.args[0] if fold else root
        before = in_order([source], self.stored.keys() - {root})
        inlined = [node for node in before if node.op == "reduce" and (node is root or node not in self.stored)]
        if reductions := [node for node in inlined if not is_unrolled(node)]:
            last = reductions[-1]
            if last.attrs[1] == "last" and not (fold and reduced_size(last) > _LONGEST_FOLDED_ROW):
                with contextlib.suppress(Misfit):
                    return self._body([root], Space(last.numel))
            raise MustStore(last)
        for cols in self._row_lengths(source, fold, before):
            with contextlib.suppress(Misfit):
                return self._body([root], Space(source.numel // cols))
        raise MustStore(source)

    def _row_lengths(self, source: Node, fold: Node | None, before: Sequence[Node]) -> Iterator[int]:
        """For a kernel that is free to choose, the best first."""
        while source.op in ("reshape", "copy") and source.args[0] not in self.stored:
            source = source.args[0]
        lengths = [math.prod(source.shape[axis:]) for axis in reversed(range(len(source.shape) + 1))]
        lengths = [x for x in lengths if is_fixed(x) and x < 2**30 and (fold is None or divides(x, fold.numel))]
        is_flat = all(node.is_pointwise or node.numel == 1 or node in self.stored for node in before)
        if is_flat and fold is None and is_fixed(source.numel) and len([x for x in source.shape if x != 1]) == 1:
            yield math.gcd(source.numel, 2 * _ENOUGH_COLS)  # so that other lengths can have the same kernel
        if source.op == "cat":
            lengths = [x for x in lengths if x >= math.prod(source.shape[source.attrs[0] :])]
        elif lengths[1:] and lengths[-1] == source.numel and lengths[-2] >= _FEWEST_COLS:
            lengths.pop()
        yield from [length for length in lengths if length >= _ENOUGH_COLS]
        yield from reversed(lengths)

    def _fold_behind(self, root: Node) -> Node | None:
        node, reduction = root, behind_copies(root)
        if reduction.op != "reduce" or reduction.attrs[1] != "first" or is_unrolled(reduction):
            return None
        while node is not reduction:
            is_plain = node.op in ("reshape", "copy") or node.dtype == root.dtype
            node = node.args[0]
            if node in self.stored or not is_plain or node.dtype.is_floating_point != root.dtype.is_floating_point:
                return None
        return reduction if root.dtype.is_floating_point or root.dtype == reduction.dtype else None

    def _body(
        self, roots: list[Node], space: Space, product: Product | None = None, cut_at: Sequence[int] = ()
    ) -> Body:
        lowering, stores, folds = Lowering(space, self.stored, roots, self._sealed), [], []
        for root in roots:
            if reduction := self._fold_behind(root):
                folds += lowering.folds(root, reduction)
            else:
                stores += lowering.stores(root, cut_at)
        steps = dict.fromkeys(node.step for node in self._order if node.step in lowering.steps and node.step)
        return Body(space, tuple(stores), tuple(folds), product, tuple(steps))

    def _merged(self, group: _Group, groups: list[_Group]) -> _Group | None:
        """With a kernel that writes what it reads, or that reads the same rows. The two become one in `groups`."""
        for other in reversed(groups):
            if other is group or (other.body.product and group.body.product) or not _share_data(group.body, other.body):
                continue
            first, second = sorted((other, group), key=lambda each: (not each.body.product, groups.index(each)))
            for body in self._joined(first, second):
                merged = _Group([*first.roots, *second.roots], body)
                fewer = [merged if each is first else each for each in groups if each is not second]
                with contextlib.suppress(graphlib.CycleError):
                    if len(body.loaded) + len(body.written) <= _MOST_TENSORS and _in_launch_order(fewer):
                        groups[:] = fewer
                        return merged
        return None

    def _joined(self, first: _Group, second: _Group) -> Iterator[Body]:
        roots, space, product, alone = [*first.roots, *second.roots], first.body.space, first.body.product, second.body
        if product is None:
            spaces, bodies = [space, alone.space], []
            spaces += [each.space._replace(sets=each.period) for each in (first.body, alone) if each.folds]
            for each in dict.fromkeys(spaces):
                with contextlib.suppress(Misfit, MustStore):
                    body = self._body(roots, each)
                    is_too_long = body.folds and body.of_kind("across") and body.widths[-1] > _LONGEST_FOLDED_ROW
                    bodies += [body] * (len({fold.period for fold in body.folds}) <= 1 and not is_too_long)
            yield from sorted(
                bodies, key=lambda body: sum(math.prod(x.shape) / _width(body) for x in body.of_kind("load"))
            )
            return
        if alone.folds:
            return
        product = product._replace(takes_halves=False)
        widths = [product.cols, *reversed(epilogues.part_widths(product.node, self._arch))]
        for width, cut_at in [*((width, ()) for width in widths), (product.cols, (product.cols // 2,))]:
            with contextlib.suppress(Misfit, MustStore):
                body = self._body(roots, Space(space.rows, product.cols // width), product, cut_at)
                yield epilogues.as_epilogue(body, self._arch)


def _name_buffers(graph: Graph, kernels: Sequence[Body]) -> None:
    """With names that C takes, each once."""
    names = Names()
    written = (buffer for body in kernels for buffer in body.written)
    for node in dict.fromkeys([*graph.inputs, *graph.numbers, *graph.outputs, *written]):
        node.name = names.new(node.name or f"{node.step or node.op}_result")


def _width(body: Body) -> int:
    return max(body.widths, default=1)


def _share_data(one: Body, other: Body) -> bool:
    """What both load counts only if it is a good part of what one of them loads."""
    if set(one.read) & set(other.written) or set(other.read) & set(one.written):
        return True
    least = min(magnitude(body.space.rows * body.space.parts * _width(body)) for body in (one, other))
    return any(4 * magnitude(buffer.numel) >= least for buffer in set(one.loaded) & set(other.loaded))


def _in_launch_order(groups: Sequence[_Group]) -> list[Body]:
    """As near to the order of the user's code as their needs allow. Raises CycleError."""
    writers = {buffer: group for group in groups for buffer in group.body.written}
    sorter = graphlib.TopologicalSorter({x: [writers[y] for y in x.body.read if y in writers] for x in groups})
    sorter.prepare()
    ready: list[_Group] = []
    order = []
    while ready := sorted([*ready, *sorter.get_ready()], key=groups.index):
        order.append(ready.pop(0))
        sorter.done(order[-1])
    return [group.body for group in order]


def _without_unread(kernels: Sequence[Body], outputs: Sequence[Node]) -> list[Body]:
    needed, kept = set(outputs), []
    for body in reversed(kernels):
        stores = tuple(store for store in body.stores if store.buffer in needed)
        folds = tuple(fold for fold in body.folds if fold.buffer in needed)
        if stores or folds:
            kept.append(replace(body, stores=stores, folds=folds))
            needed.update(kept[-1].read)
    return kept[::-1]
