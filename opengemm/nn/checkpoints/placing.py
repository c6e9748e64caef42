"""Gives a model's modules a checkpoint's codes, one weight at a time."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from opengemm.nn.checkpoints import readers
from opengemm.nn.checkpoints.codes import encoding_named, one_under_another, stacked
from opengemm.nn.checkpoints.files import Files
from opengemm.nn.checkpoints.methods import Method, refusal
from opengemm.nn.checkpoints.names import Sources
from opengemm.nn.encoding import Encoding, Parts, input_type_for
from opengemm.nn.linear import as_text
from opengemm.nn.stacks import hold_codes
from opengemm.nn.swapping import become_linear


class Place:
    """A parameter that codes replace. Until they do, transformers does not see it, and so gives it no memory."""

    def __init__(self, model: Any, name: str, sources: Sources) -> None:
        self.name, self._sources = name, sources
        self._path, _, self._attribute = name.rpartition(".")
        self.module: Any = model.get_submodule(self._path)
        self.floats: Parameter = self.module._parameters[self._attribute]
        self.is_linear = self.is_transposed = self.is_tied = False
        self.activation: Any = None  # if it is a stack that `og.moe` can run

    def hide(self) -> None:
        del self.module._parameters[self._attribute]
        vars(self.module)[self._attribute] = self.floats  # which the model's own initialisation may ask for

    def fill(self, files: Files, method: Method, device: torch.device) -> None:
        del vars(self.module)[self._attribute]
        self.module._parameters = {self._attribute: self.floats, **self.module._parameters}
        try:
            encoding, parts = self._read(files, method, device)
        except (NotImplementedError, TypeError, ValueError) as error:
            raise type(error)(f"{self.name}: {error}") from error
        if self.is_linear:
            become_linear(self.module, self._path, *encoding[:3])
            self.module._hold_codes(encoding._replace(is_tied=self.is_tied), parts)
        elif self.activation:
            hold_codes(self.module, self._path, self.activation, self._attribute, encoding, parts)
        else:
            setattr(self.module, self._attribute, Parameter(encoding.decode(*parts).to(self.floats.dtype), False))

    def _read(self, files: Files, method: Method, device: torch.device) -> tuple[Encoding, Parts]:
        if self.floats.ndim not in (2, 3):
            raise refusal(f"codes for a weight of {list(self.floats.shape)}")
        shape = tuple((self.floats.mT if self.is_transposed else self.floats).shape)
        input_type = input_type_for(self.floats.dtype)
        matrices = [[files.tensors_of(weight, device) for weight in row] for row in self._sources]
        first = matrices[0][0]
        if "_format" in first:
            return _as_saved(first, encoding_named(as_text(first["_format"]), shape, input_type, self.is_transposed))
        if max(each.ndim for each in first.values()) > 2:  # the file has the whole stack
            if self.is_transposed and "_blocks" not in first:
                raise refusal(f"{method.name} codes for a stack of transposed experts")
            count = max(len(each) for each in first.values() if each.ndim)
            matrices = [[{part: x[index] if x.ndim else x for part, x in first.items()}] for index in range(count)]
        rows = [[readers.read(each, method, shape[-1]) for each in row] for row in matrices]
        codes = stacked([one_under_another(row) for row in rows]) if len(shape) == 3 else rows[0][0]
        encoding, parts = codes.prepared(input_type, self.is_transposed)
        if encoding.shape != shape:
            raise ValueError(
                f"the checkpoint's codes are for {list(encoding.shape)}, and its config says {list(shape)}"
            )
        return encoding, parts


@functools.cache
def _bytes_of(encoding: Encoding) -> tuple[tuple[int, ...], torch.dtype]:
    one = encoding._replace(shape=encoding.shape[-2:])
    codes = one.encode(torch.empty(one.weight_shape, device="meta"))[0]
    return (*encoding.shape[:-2], *codes.shape), codes.dtype


def _as_saved(tensors: dict[str, Tensor], encoding: Encoding) -> tuple[Encoding, Parts]:
    """Of our own state dict."""
    codes, scales, order = tensors[""], tensors.get("_scales"), tensors.get("_order")
    codes = codes.squeeze(-1) if codes.ndim > len(encoding.shape) else codes
    expected, dtype = _bytes_of(encoding)
    if (codes.shape, codes.dtype) != (expected, dtype):
        raise ValueError(
            f"the checkpoint's codes are {list(codes.shape)} of {codes.dtype}, and its config asks for "
            f"{list(expected)} of {dtype}"
        )
    parts = codes.clone(), None if scales is None else scales.clone(), tensors["_factors"].clone()  # off the file
    return encoding._replace(order=None if order is None else tuple(order.tolist())), parts
