"""Prints a kernel's work on one row: its loads, and its passes over the columns. Templates supply the rest."""

import itertools
import textwrap
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from opengemm.codegen.render import WIDTH
from opengemm.expr.functions import ACTIVATIONS, FUNCTIONS, NEED_ARITHMETIC, PREFIX, SUM
from opengemm.expr.graph import Node, in_order
from opengemm.expr.index import Index
from opengemm.expr.names import Names
from opengemm.expr.printer import C_TYPES, Scope, Text, feeding_jumps, literal, working_type
from opengemm.expr.sizes import Size, is_fixed
from opengemm.ops.fused.accesses import Run, loaded_runs, run_of
from opengemm.ops.fused.body import Body, Fold, Store
from opengemm.ops.fused.elements import COMBINERS
from opengemm.ops.fused.epilogues import QUAD_COLS, step_of

_FUNCTORS = {"sum": "Sum", "mean": "Sum", "prod": "Product", "max": "Greatest", "min": "Least"}
_MESSAGE_BYTES = 16  # the most that a team reduces at once
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def identity_of(kind: str, dtype: torch.dtype) -> str:
    low, high = (-torch.inf, torch.inf) if dtype.is_floating_point else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return literal({"sum": 0, "mean": 0, "prod": 1, "max": low, "min": high}[kind], dtype).code


def size_text(size: Size, prefix: str = "args.") -> str:
    return str(size) if is_fixed(size) else size.spelled(prefix)


def includes(code: dict[str, Any]) -> list[str]:
    return [
        *["cuda_fp8.h"] * code["has_fp8"],
        "cuda_runtime.h",
        "float.h",
        "math.h",
        "stdint.h",
        "string.h",
        "type_traits",
    ]


@dataclass
class _Pass:
    reductions: list[Node] = field(default_factory=list)
    stores: list[Store] = field(default_factory=list)
    folds: list[Fold] = field(default_factory=list)


class Code:
    """`keeps` says which runs are loaded before all else. With `hides` the compiler must leave those packed.

    The kernel itself fills in those that are `staged` in shared memory.
    """

    def __init__(
        self, body: Body, vector: int, keeps: Callable[[Run], bool], hides: bool = False, staged: Container[Run] = ()
    ) -> None:
        self._staged = staged
        self._body, self._vector, self._hides = body, vector, hides
        self._guard = "if (is_inside) " if body.product else ""
        fields = Names()
        self._kept = {run: fields.new(run.buffer.name) for run in loaded_runs(body, vector) if keeps(run)}
        self._single = {x: fields.new(x.attrs[0].name) for x in body.of_kind("load") if not x.shape}
        compared = [node.args[0] for node in body.of_kind("across") if node.attrs[2:]]
        known = {
            node: self._row_leaf(node) for node in body.nodes if not (node.shape or node.args or node.op == "constant")
        }
        values = [each.value for each in body.results]
        self._scope = Scope(known, Names(), feeding_jumps(values), set(in_order(compared)))

    def context(self) -> dict[str, Any]:
        body, vector = self._body, self._vector
        dtypes = {each.dtype for each in (*body.loaded, *body.written, *body.of_kind("narrow"))}
        ops = {node.op for node in body.nodes}
        tensors = {
            x.name: f"{'const ' * (x not in body.written)}{C_TYPES[x.dtype]}" for x in (*body.loaded, *body.written)
        }
        kept = [f"{working_type(node.dtype)} {name}" for node, name in self._single.items()]
        kept += [
            f"Packed<{C_TYPES[run.buffer.dtype]}, {run.length(vector)}> {name}[kSlots<{run.cols}>]"
            for run, name in self._kept.items()
        ]
        return {
            "vector": vector,
            "buffers": tensors,
            "numbers": [number.name for number in body.numbers],
            "symbols": body.symbols,
            "kept": kept,
            "loads": wrapped_lines(self._loads()),
            "lines": wrapped_lines(self._lines()),
            "hides": self._hides,
            "reduces": "across" in ops,
            "has_fp8": not dtypes.isdisjoint(_FP8),
            "activations": [name for name in ACTIVATIONS if name in ops],
            "helpers": bool(ops.intersection(NEED_ARITHMETIC)) or "across" in ops or bool(body.folds),
            "exponential_sums": any(node.attrs[0] in ("peak", "exp_sum") for node in body.of_kind("across")),
            "folds": [self._fold_context(fold) for fold in body.folds],
            "period": size_text(body.period),
        }

    def field_of(self, run: Run) -> str:
        return self._kept[run]

    def _fold_context(self, fold: Fold) -> dict[str, Any]:
        return {
            "name": fold.name,
            "buffer": fold.buffer.name,
            "place": self._place_of(fold),
            "type": working_type(fold.value.dtype),
            "stored_type": C_TYPES[fold.buffer.dtype],
            "cols": fold.cols,
            "combine": _FUNCTORS[fold.kind],
            "identity": identity_of(fold.kind, fold.value.dtype),
            "is_mean": fold.kind == "mean",
        }

    def _place_of(self, fold: Fold) -> str:
        """In its buffer, of each of its totals."""
        count = fold.period * fold.cols
        which, col = divmod(Index.over("row", count), fold.cols)
        return (which * fold.width + col + fold.first).spelled({"row": count}, {"row": "col"}, "args.")

    def _spelled(self, index: Index, cols: int, col: str = "at.col") -> str:
        return index.spelled(self._body.space.extents(cols), {"col": col}, "args.")

    def _row_leaf(self, node: Node) -> Text:
        if node.op == "load":
            return Text(f"kept.{self._single[node]}")
        if node.op == "number":
            return Text(f"args.{node.attrs[0].name}")
        if node.op == "position":
            return Text(f"int64_t{{{self._spelled(node.attrs[0], 1)}}}")
        size = node.attrs[0]
        return literal(size, node.dtype) if is_fixed(size) else Text(f"static_cast<float>({size_text(size)})")

    def _load(self, run: Run) -> str:
        return f"load<{run.length(self._vector)}>(args.{run.buffer.name} + {self._spelled(run.start, run.cols)})"

    def _element(self, buffer: Node, index: Index, cols: int) -> str:
        return f"args.{buffer.name}[{self._spelled(index, cols, '(at.col + i)')}]"

    def _loads(self) -> list[str]:
        lines = [
            f"kept.{name} = static_cast<{working_type(node.dtype)}>({self._element(node.attrs[0], node.attrs[1], 1)});"
            for node, name in self._single.items()
        ]
        for cols in self._body.widths:
            runs = [(run, name) for run, name in self._kept.items() if run.cols == cols and run not in self._staged]
            lines += (
                _each_place(cols, [f"kept.{name}[at.slot] = {self._load(run)};" for run, name in runs]) if runs else []
            )
        return lines

    def _passes(self) -> dict[tuple[int, int], _Pass]:
        """By the number of reductions that they wait for, and their columns."""
        depths: dict[Node, int] = {}
        passes: dict[tuple[int, int], _Pass] = defaultdict(_Pass)
        for node in self._body.nodes:
            depths[node] = max((depths[arg] for arg in node.args), default=0) + (node.op == "across")
            if node.op == "across":
                passes[depths[node] - 1, node.attrs[1]].reductions.append(node)
        results: list[Store | Fold] = [each for each in self._body.results if each.cols > 1]
        needs = {each: max(depths[x.value] for x in results if x.buffer is each.buffer) for each in results}
        for each in sorted(results, key=needs.__getitem__, reverse=True):
            later = [key for key in passes if key[0] >= needs[each] and key[1] == each.cols]
            chosen = passes[min(later, default=(needs[each], each.cols))]
            chosen.stores.append(each) if isinstance(each, Store) else chosen.folds.append(each)
        return dict(sorted(passes.items()))

    def _lines(self) -> list[str]:
        scope = self._scope
        for _, level in itertools.groupby(self._passes().items(), key=lambda item: item[0][0]):
            totals: dict[str, Node] = {}
            for (_, cols), work in level:
                totals |= self._print_pass(cols, work)
            self._reduce(totals)
        stores = [store for store in self._body.stores if store.cols == 1]
        folds = [fold for fold in self._body.folds if fold.cols == 1]
        texts = scope.spell([*(store.value for store in stores), *(fold.value for fold in folds)])
        for store, text in zip(stores, texts, strict=False):
            condition = f"{'is_inside && ' * bool(self._guard)}is_first_thread(part)"
            scope.lines.append(
                f"if ({condition}) {self._element(store.buffer, store.place, 1)} = {_as_stored(store, text)};"
            )
        for fold, text in zip(folds, texts[len(stores) :], strict=True):
            scope.lines.append(_accumulate(f"totals.{fold.name}", fold.kind, text))
        return scope.lines

    def _print_pass(self, cols: int, work: _Pass) -> dict[str, Node]:
        """Returns the totals that the team must now combine."""
        outer, vector = self._scope, self._vector
        values = [node.args[0] for node in work.reductions]
        values += [*(store.value for store in work.stores), *(fold.value for fold in work.folds)]
        order = in_order(values, outer.known)
        of_row = [
            x for x in dict.fromkeys([*values, *(a for node in order if node.shape for a in node.args)]) if not x.shape
        ]
        outer.spell(of_row, declared=of_row)
        totals = self._start_totals(work.reductions)
        scope = outer.inner()
        before = self._read([node for node in order if node.shape and not node.args], cols, scope)
        after: list[str] = []
        targets = self._targets(work.stores, scope, before, after)
        texts = dict(zip(values, scope.spell(values), strict=True))
        for name, node in totals.items():
            if node.attrs[0] in COMBINERS:
                scope.lines.append(_accumulate(name, node.attrs[0], texts[node.args[0]]))
            else:
                outer.lines += self._foresee(name, node.args[0], cols)
                terms = scope.names.new("terms")
                before.append(f"Vector<float, {vector}> {terms};")
                scope.lines.append(f"{terms}[i] = {texts[node.args[0]].code};")
                after.append(f"{name}.add({terms});")
        for store in work.stores:
            text, target = texts[store.value], targets.get(store)
            scattered = f"{self._guard}{self._element(store.buffer, store.place, cols)} = {_as_stored(store, text)};"
            scope.lines.append(f"{target} = {text.code};" if target else scattered)
        scope.lines += [_accumulate(f"totals.{x.name}[at.slot][i]", x.kind, texts[x.value]) for x in work.folds]
        loop = ["#pragma unroll", f"for (int i = 0; i < {vector}; ++i) {{", *_indented(scope.lines), "}"]
        outer.lines += _each_place(cols, [*before, *loop, *after])
        return totals

    def _start_totals(self, reductions: Sequence[Node]) -> dict[str, Node]:
        scope, totals, exponentials = self._scope, {}, {}
        for node in reductions:
            kind, (operand,) = node.attrs[0], node.args
            if kind in COMBINERS:
                name = scope.names.new(node.name or {"max": "greatest", "min": "least"}.get(kind, kind))
                scope.lines.append(f"{working_type(node.dtype)} {name} = {identity_of(kind, node.dtype)};")
                totals[name], scope.known[node] = node, Text(name)
                continue
            if operand not in exponentials:
                name = exponentials[operand] = scope.names.new("exponentials")
                scope.lines.append(f"ExponentialSum {name};")
                totals[name] = node
            scope.known[node] = Text(f"{exponentials[operand]}.{'peak' if kind == 'peak' else 'sum'}")
        return totals

    def _reduce(self, totals: dict[str, Node]) -> None:
        alike = defaultdict(list)
        for name, node in totals.items():
            alike[_FUNCTORS.get(node.attrs[0], "Sum"), node.dtype, node.attrs[0] in COMBINERS].append(name)
        for (functor, dtype, is_plain), names in alike.items():
            most = _MESSAGE_BYTES // (dtype.itemsize if is_plain else 8)
            groups = (names[first : first + most] for first in range(0, len(names), most))
            self._scope.lines += [f"reduce_across_row({functor}(), {', '.join(group)});" for group in groups]

    def _foresee(self, exponentials: str, operand: Node, cols: int) -> list[str]:
        """Finds a thread's peak first, if the terms are a long kept row. Else ptxas would put its last loads off."""
        found = operand.op == "load" and run_of(operand.attrs[0], operand.attrs[1], cols, self._vector)
        if not (self._hides and found and found[0] in self._kept and found[0].step == 1):
            return []
        return _each_place(cols, [f"{exponentials}.foresee(unpack(fresh(kept.{self._kept[found[0]]}[at.slot])));"])

    def _read(self, leaves: Sequence[Node], cols: int, scope: Scope) -> list[str]:
        """Makes a pass's leaves known, and returns the statements that unpack them."""
        lines, variables = [], {}
        for node in leaves:
            if node.op == "position":
                scope.known[node] = Text(f"int64_t{{{self._spelled(node.attrs[0], cols, '(at.col + i)')}}}")
            elif node.op == "sum":
                step, offset = step_of(node), node.attrs[0].offset
                slot = f"at.slot + {skipped}" if (skipped := offset // (QUAD_COLS * step)) else "at.slot"
                element = f"sums.{'pairs' if step == 2 else 'singles'}[{slot}][{_within_run(step, offset % step)}]"
                scope.known[node] = Text(element)
                if node.name:
                    scope.known[node] = Text(scope.names.new(node.name))
                    scope.lines.append(f"const float {scope.known[node].code} = {element};")
            elif found := run_of(node.attrs[0], node.attrs[1], cols, self._vector):
                run, first = found
                if run not in variables:
                    variables[run] = scope.names.new((node.name if run.step < 2 else "") or run.buffer.name)
                    kept = run in self._kept and f"kept.{self._kept[run]}[at.slot]"
                    packed = f"fresh({kept})" if kept and self._hides else kept or self._load(run)
                    lines.append(f"const auto {variables[run]} = unpack({packed});")
                scope.known[node] = Text(f"{variables[run]}[{_within_run(run.step, first)}]")
            else:
                scope.known[node] = Text(
                    f"static_cast<{working_type(node.dtype)}>({self._element(node.attrs[0], node.attrs[1], cols)})"
                )
        return lines

    def _targets(self, stores: Sequence[Store], scope: Scope, before: list[str], after: list[str]) -> dict[Store, str]:
        """The vector's element for each store that, maybe with others, fills a whole run."""
        sharers: dict[Run, dict[Store, int]] = defaultdict(dict)
        for store in stores:
            if found := run_of(store.buffer, store.place, store.cols, self._vector):
                sharers[found[0]][store] = found[1]
        targets: dict[Store, str] = {}
        for run, places in sharers.items():
            if len(places) >= run.step:
                is_taken = any(store.value.name == run.buffer.name for store in places)
                name = scope.names.new(f"{run.buffer.name}{'_out' * is_taken}")
                before.append(f"Vector<{working_type(run.buffer.dtype)}, {run.length(self._vector)}> {name};")
                after.append(
                    f"{self._guard}store(args.{run.buffer.name} + {self._spelled(run.start, run.cols)}, {name});"
                )
                targets |= {store: f"{name}[{_within_run(run.step, first)}]" for store, first in places.items()}
        return targets


def _within_run(step: int, first: int) -> str:
    return "0" if step == 0 else "i" if step == 1 else f"{step} * i{f' + {first}' * bool(first)}"


def _as_stored(store: Store, text: Text) -> str:
    kind = C_TYPES[store.buffer.dtype]
    return text.code if kind == working_type(store.buffer.dtype) else f"{kind}({text.code})"


def _accumulate(total: str, kind: str, term: Text) -> str:
    function = FUNCTIONS[COMBINERS[kind]]
    if function.binds in range(SUM, PREFIX):
        return f"{total} {function.cuda.split()[1]}= {term.code};"
    return f"{total} = {function.cuda}({total}, {term.code});"


def _each_place(cols: int, lines: Sequence[str]) -> list[str]:
    return [f"for_each_place<{cols}>(part, [&](Place at) {{", *_indented(lines), "});"]


def wrapped_lines(lines: Iterable[str]) -> list[str]:
    def parts(line: str) -> list[str]:
        indent = " " * (len(line) - len(line.lstrip()) + 4)
        return textwrap.wrap(line, WIDTH - 2, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)

    return [part for line in lines for part in parts(line)]


def _indented(lines: Iterable[str]) -> list[str]:
    return [line if line.startswith("#") else f"  {line}" for line in lines]
