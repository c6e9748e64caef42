"""The `weight` of a layer that keeps codes: a tensor of the values that they stand for."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from opengemm.nn.encoding import Encoding, Parts, overwrite

aten = torch.ops.aten

# These do not depend on the old values, so rounding their results loses no update.
_FILLS = (aten.normal_, aten.uniform_, aten.fill_, aten.zero_)
_NEED_FLOATS_IN_MEMORY = {
    Tensor.data.__set__: "assigning to .data",  # type: ignore[attr-defined]
    Tensor.data_ptr: "data_ptr",
    Tensor.storage: "storage",
    Tensor.untyped_storage: "untyped_storage",
    Tensor.__dlpack__: "DLPack",
    Tensor.share_memory_: "share_memory_",
    Tensor.apply_: "apply_",
}
_ASK_FOR_GRADIENT = (Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]


def refusal(operation: str, layer: str, format: str) -> RuntimeError:
    return RuntimeError(
        f"opengemm refuses {operation} on the weight of {layer}, which holds {format} codes and not floats. To change "
        "or train it, as merging an adapter does, call og.nn.dequantize(model) first, and swap_modules again after. "
        "New values for all of it can go through load_state_dict or weight.copy_."
    )


class QuantizedTensor(Tensor):
    """Has the shape and dtype of the float weight, and shares the layer's codes.

    An operation that reads it gets the decoded values, and gives a plain tensor. A view is of this class too, so that
    a write through it is seen. A write that replaces every value is quantised into the codes, and others are refused.
    """

    codes: Tensor
    scales: Tensor | None
    factors: Tensor
    encoding: Encoding
    layer: str
    is_view: bool
    is_chunk = False

    @staticmethod
    def __new__(
        cls: type["QuantizedTensor"],
        parts: Parts,
        encoding: tuple[Any, ...],  # plain, since a compiled graph holds it
        dtype: torch.dtype,
        layer: str,
        view: tuple[Any, Any, Any] | None = None,  # size, strides and offset within the weight
    ) -> "QuantizedTensor":
        encoding = Encoding(*encoding)
        size, strides, offset = view or (encoding.weight_shape, None, None)
        self: Any = Tensor._make_wrapper_subclass(cls, size, strides, offset, dtype=dtype, device=parts[0].device)
        self.codes, self.scales, self.factors = parts
        self.encoding, self.layer, self.is_view = encoding, layer, view is not None
        return self

    @property
    def parts(self) -> Parts:
        return self.codes, self.scales, self.factors

    def _decoded(self, dtype: torch.dtype) -> Tensor:
        values = self.encoding.decode(*self.parts).to(dtype)
        return values.as_strided(self.shape, self.stride(), self.storage_offset()) if self.is_view else values

    def _refusal(self, operation: str) -> RuntimeError:
        return refusal(operation, self.layer, self.encoding.format)

    def _viewed(self, operator: Any, *arguments: Any, **named: Any) -> Any:
        def like(view: Tensor) -> Tensor:
            if view.dtype != self.dtype:
                raise self._refusal(f"a view as {view.dtype}")
            geometry = view.shape, view.stride(), view.storage_offset()
            result = QuantizedTensor(self.parts, self.encoding, self.dtype, self.layer, geometry)
            result.is_chunk = not isinstance(views, Tensor)
            return result

        whole = torch.empty(self.encoding.weight_shape, dtype=self.dtype, device="meta")
        views = operator(whole.as_strided(self.shape, self.stride(), self.storage_offset()), *arguments, **named)
        with torch.inference_mode(self.is_inference()):  # a view must be of its base's kind
            return tree_map_only(Tensor, like, views)

    def _replace(self, operator: Any, *arguments: Any, **named: Any) -> Tensor:
        # Merging an adapter ends in `weight.data.copy_`, and rounding that would drop most of the adapter.
        is_copy = operator is aten.copy_.default and not self.is_view
        is_whole = self.shape == self.encoding.weight_shape and self.is_contiguous()
        if not is_copy and not (operator.overloadpacket in _FILLS and is_whole):
            raise self._refusal(operator.overloadpacket.__name__ + " through .data or a view" * self.is_view)
        if self.encoding.is_tied:
            raise self._refusal(f"{operator.overloadpacket.__name__}, which would not reach the floats that are tied,")
        source = arguments[0] if is_copy else None
        if isinstance(source, QuantizedTensor) and source.encoding == self.encoding and not source.is_view:
            parts = source.parts  # rounding its values again would move them
        else:
            floats = torch.empty(self.shape, dtype=torch.float32, device=self.device)
            parts = self.encoding.encode(operator(floats, *arguments, **named))
        overwrite(self.parts, parts)
        return self

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, arguments: Any = (), named: Any = None) -> Any:  # type: ignore[override]
        named, first = named or {}, arguments[0] if arguments else None
        if operator is aten.dequantize.self:
            return first._decoded(torch.float32)  # type: ignore[union-attr]
        # In inference mode, such operators as `reshape` arrive whole, and may or may not give a view.
        if (result := operator.decompose(*arguments, **named)) is not NotImplemented:
            return result
        for written in _written(operator, arguments, named):
            if written is first:
                return written._replace(operator, *arguments[1:], **named)
            raise written._refusal(operator.overloadpacket.__name__)
        if operator.is_view and isinstance(first, cls):
            return first._viewed(operator, *arguments[1:], **named)
        arguments, named = tree_map_only(cls, lambda each: each._decoded(each.dtype), (arguments, named))
        return operator(*arguments, **named)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, arguments: Any = (), named: Any = None
    ) -> Any:
        """For what never reaches the dispatcher. Having it also keeps torch's layers off their fused paths."""
        named = named or {}
        with torch._C.DisableTorchFunctionSubclass():
            if not torch.compiler.is_compiling() and arguments and isinstance(self := arguments[0], cls):
                if function in _NEED_FLOATS_IN_MEMORY:
                    raise self._refusal(_NEED_FLOATS_IN_MEMORY[function])
                if function in _ASK_FOR_GRADIENT and all((*arguments[1:], *named.values())):
                    raise self._refusal("requires_grad")
                if function is Tensor.contiguous and self.is_chunk:
                    return self.clone()  # `distribute_tensor` scatters these, from memory and with no dispatch
            return function(*arguments, **named)

    def tolist(self) -> Any:
        return self.clone().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.clone().numpy(force=force)
        array.flags.writeable = False  # numpy's users expect a write to reach the tensor
        return array

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification) if self.ndim == 0 else format(repr(self), specification)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantizedTensor({self.encoding.format}, size={list(self.shape)}, dtype={self.dtype})"

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        names = ["codes", "factors"] if self.scales is None else ["codes", "scales", "factors"]
        return names, (tuple(self.encoding), self.dtype, self.layer, self.storage_offset() if self.is_view else None)

    def _stable_hash_for_caching(self) -> str:
        return repr((self.shape, self.stride(), self.device, self.__tensor_flatten__()))

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], context: Any, size: Any, strides: Any) -> "QuantizedTensor":
        encoding, dtype, layer, offset = context
        parts = inner["codes"], inner.get("scales"), inner["factors"]
        return QuantizedTensor(parts, encoding, dtype, layer, None if offset is None else (size, strides, offset))


def written_by(operator: Any, arguments: Any, named: dict[str, Any]) -> Iterator[Any]:
    for place, argument in enumerate(operator._schema.arguments):
        # Collectives do not declare what they write.
        if operator.namespace == "c10d" or (argument.alias_info and argument.alias_info.is_write):
            value = arguments[place] if place < len(arguments) else named.get(argument.name)
            yield from tree_leaves(value)


def _written(operator: Any, arguments: Any, named: dict[str, Any]) -> Iterator[QuantizedTensor]:
    return (each for each in written_by(operator, arguments, named) if isinstance(each, QuantizedTensor))
