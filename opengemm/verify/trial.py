"""Checks a kernel against its operator's reference, on scratch tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from opengemm.spec.layout import Layout
from opengemm.spec.op import Op, Tensors
from opengemm.spec.problem import Call
from opengemm.verify.faults import Fault, Tile, wrong_values

_GUARD_BYTES = 1024
_POISON = 0xFF  # a NaN in every float type that has one
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ELEMENTS_AT_ONCE = 2**24  # bounds the float64 temporaries

Reference = Callable[[Tensors, Tensors], Tensors]  # from the inputs and the outputs, what the outputs should hold
Inputs = Callable[[Call[Any], torch.Generator], Tensors]  # in place of the operator's `random_inputs`


def in_words(faults: Sequence[Fault]) -> str:
    return "; ".join(fault.message for fault in faults)


class Guarded:
    """A tensor whose surroundings, and the gaps between its rows, are poison."""

    def __init__(self, layout: Layout, device: torch.device, values: torch.Tensor | None = None) -> None:
        start = _GUARD_BYTES + layout.misalignment
        self.buffer = torch.full((start + layout.span + _GUARD_BYTES,), _POISON, dtype=torch.uint8, device=device)
        inside = self.buffer[start : start + layout.span]
        self._bits = inside.view(_BITS[layout.dtype.itemsize]).as_strided(layout.shape, layout.strides)
        self._poison = _POISON if self._bits.dtype == torch.uint8 else -1
        self.tensor = self._bits.view(layout.dtype)
        if values is not None:
            # An expanded axis holds one value.
            distinct = tuple(slice(1) if stride == 0 else slice(None) for stride in layout.strides)
            self._bits[distinct] = values.view(self._bits.dtype)[distinct]
        self._original = None if values is None else self.buffer.clone()

    def reset(self) -> None:
        if self._original is None:
            self.buffer.fill_(_POISON)
        else:
            self.buffer.copy_(self._original)

    def is_unchanged(self) -> bool:
        return self._original is not None and torch.equal(self.buffer, self._original)

    def poisoned(self) -> torch.Tensor:
        """The elements that hold poison."""
        return self._bits == self._poison

    def has_intact_surroundings(self) -> bool:
        """Destroys the tensor's values."""
        self._bits.fill_(self._poison)
        return int(self.buffer.min()) == _POISON


def _zeros(op: Op[Any], call: Call[Any], device: torch.device) -> dict[str, torch.Tensor]:
    inputs = {name: layout for name, layout in op.layouts(call).items() if name not in op.outputs}
    return {name: torch.zeros(x.shape, dtype=_BITS[x.dtype.itemsize], device=device) for name, x in inputs.items()}


class Trial:
    """Random inputs for one call, with the right answer."""

    def __init__(
        self,
        op: Op[Any],
        call: Call[Any],
        device: torch.device,
        seed: int = 0,
        reference: Reference | None = None,
        inputs: Inputs | None = None,
    ) -> None:
        is_empty = op.has_empty_outputs(call)  # then there is nothing to compare, and formulas need not cope
        generator = torch.Generator(device).manual_seed(seed)
        values = _zeros(op, call, device) if is_empty else (inputs or op.random_inputs)(call, generator)
        self._guarded = {name: Guarded(layout, device, values.get(name)) for name, layout in op.layouts(call).items()}
        self.tensors = {name: guarded.tensor for name, guarded in self._guarded.items()}
        outputs = {name: tensor for name, tensor in self.tensors.items() if name in op.outputs}
        self._expected, self._slack = (outputs, {}) if is_empty else op.reference_with_slack(call, self.tensors)
        self._tolerances = {name: op.tolerance(call, name) for name in self._expected}
        if reference and not is_empty:
            self._expect(
                reference({name: each for name, each in self.tensors.items() if name in values}, self._expected)
            )

    def fault_of(self, launch: Callable[[Tensors], object]) -> str | None:
        """Runs `launch` on poisoned outputs, and says what it did wrong."""
        return in_words(self.faults_of(launch)) or None

    def faults_of(self, launch: Callable[[Tensors], object], tile: Tile | None = None) -> list[Fault]:
        returned = launch(self.tensors)
        if isinstance(returned, torch.Tensor | tuple):  # from a peer that allocates its results
            results = returned if isinstance(returned, tuple) else (returned,)
            for name, result in zip(self._expected, results, strict=True):
                self.tensors[name].copy_(result)
        return self.faults(tile)

    def faults(self, tile: Tile | None = None) -> list[Fault]:
        """Of a kernel that has run on `tensors`. They are then reset."""
        faults = []
        for name, guarded in self._guarded.items():
            if name in self._expected:
                if mismatch := self._mismatch(name, tile):
                    faults.append(mismatch)
                if not guarded.has_intact_surroundings():
                    faults.append(Fault("wrote_outside", f"it wrote outside {name}", name))
            elif not guarded.is_unchanged():
                faults.append(Fault("changed_input", f"it changed the input {name}", name))
        self.reset()
        return faults

    def reset(self) -> None:
        for guarded in self._guarded.values():
            guarded.reset()

    def _expect(self, results: Tensors) -> None:
        """Other results than the operator's. If they are larger, so are the errors of the same arithmetic."""
        for name, (rtol, atol) in self._tolerances.items():
            ours, theirs = (float(each[name].double().nan_to_num(0, 0, 0).norm()) for each in (self._expected, results))
            self._tolerances[name] = rtol, atol * (theirs / ours if theirs > ours > 0 else 1)
        self._expected = dict(results)

    def _mismatch(self, name: str, tile: Tile | None) -> Fault | None:
        result, expected = torch.atleast_1d(self.tensors[name], self._expected[name])
        if result.numel() == 0:
            return None
        if result.dtype == torch.bool:
            result, expected = result.view(torch.uint8), expected.to(torch.uint8)
        if result.itemsize == 1:  # torch cannot subtract these types; a reference gives packed values as bytes
            result = (result.view(torch.uint8) if expected.dtype == torch.uint8 else result).float()
        rtol, atol = self._tolerances[name]
        rows = max(1, _ELEMENTS_AT_ONCE // result[0].numel())
        pieces = zip(result.split(rows), expected.split(rows), strict=True)
        # Written so that NaN is wrong, and an infinity is right only if it is the same one.
        wrong = ~torch.cat(
            [(got == want) | ((got - want).abs() <= atol + rtol * want.abs().nan_to_num(0, 0)) for got, want in pieces]
        )
        if name in self._slack:  # where it is infinite, f32 may overflow, and any value that was written will do
            slack = self._slack[name]
            wrong &= ~(((result - expected).abs() <= slack) | (slack.isinf() & ~self._guarded[name].poisoned()))
        if wrong.any():  # a NaN is right where one is due, if the kernel wrote it
            wrong &= ~(result.isnan() & expected.isnan() & ~self._guarded[name].poisoned())
        if not wrong.any():
            return None
        return wrong_values(name, wrong, self._guarded[name].poisoned(), result, expected, (rtol, atol), tile)
