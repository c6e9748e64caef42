"""From the tensors that each library stores for a matrix to its `Codes`. No value is rounded."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from opengemm.formats.quantization import SCALE_BLOCK
from opengemm.nn.checkpoints.codes import Codes
from opengemm.nn.checkpoints.methods import Method, refusal

Tensors = Mapping[str, Tensor]  # by what follows the weight's name in their keys

_FP8_FORMATS = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble of a word that holds each of its eight columns
_ONE_IN_EACH_NIBBLE = 0x11111111


def read(tensors: Tensors, method: Method, k: int) -> Codes:
    """`k` is the number of the matrix's inputs."""
    for needed, optional, reader in _READERS:
        if needed <= tensors.keys() <= needed | optional:
            return reader(tensors, method, k)
    names = ", ".join(f"weight{part}" if part[:1] in "_" else part for part in tensors)
    raise refusal(f"a layer of {method.name} that has {names}")


def _gptq_or_awq(tensors: Tensors, method: Method, k: int) -> Codes:
    words, zeros = tensors["qweight"], tensors["qzeros"]
    rows = tensors["scales"].shape[-1]
    if method.name == "awq":
        _require_words("AWQ", words, (k, rows), 1)
        codes, zeros = (_nibbles(each).unflatten(1, (-1, 8))[..., _AWQ_PLACES].flatten(1).T for each in (words, zeros))
    elif method.name == "gptq":
        _require_words("GPTQ", words, (k, rows), 0)
        # Whole words are added to, since a zero of 0 borrowed from its neighbour.
        codes, zeros = _nibbles(words.T), _nibbles(zeros + _ONE_IN_EACH_NIBBLE * method.zeros_are_less_one).T
    else:
        raise refusal(f"a layer of {method.name} that has qweight")
    return _int4(codes[:rows, :k], tensors["scales"].T, zeros[:rows], tensors.get("g_idx"), method)


def _packed(tensors: Tensors, method: Method, k: int) -> Codes:
    """Of compressed-tensors."""
    packed, scales = tensors["_packed"], tensors["_scale"]
    if packed.dtype == torch.uint8 and "_global_scale" in tensors:
        return _nvfp4(packed, scales, 1 / tensors["_global_scale"].float())
    if packed.dtype == torch.uint8:
        return Codes("mxfp4", packed, scales)
    rows, zeros = len(packed), tensors.get("_zero_point")
    _require_words("compressed-tensors", packed, (rows, k), 1)
    if zeros is not None:
        zeros = _nibbles(zeros.T).T[:rows] if zeros.dtype == torch.int32 else (zeros + 8).byte()
    if scales.numel() == 1:
        scales, zeros = scales.expand(rows, 1), None if zeros is None else zeros.expand(rows, 1)
    return _int4(_nibbles(packed)[:, :k], scales, zeros, tensors.get("_g_idx"), method)


def _modelopt_nvfp4(tensors: Tensors, method: Method, k: int) -> Codes:
    return _nvfp4(tensors[""], tensors["_scale"], tensors["_scale_2"].float())


def _mxfp4(tensors: Tensors, method: Method, k: int) -> Codes:
    return Codes("mxfp4", tensors["_blocks"].flatten(1), tensors["_scales"])


def _fp8(tensors: Tensors, method: Method, k: int) -> Codes:
    weight, given = tensors[""], tensors["_scale" if "_scale" in tensors else "_scale_inv"]  # both multiply
    if weight.dtype not in _FP8_FORMATS:
        raise refusal(f"a layer of {method.name} whose scaled weight is {weight.dtype}")
    if "_zero_point" in tensors and tensors["_zero_point"].float().any():
        raise refusal("fp8 with zero points")
    factors = (given.view(torch.float8_e8m0fnu) if given.dtype == torch.uint8 else given).float()
    codes, format = weight.view(torch.uint8), _FP8_FORMATS[weight.dtype]
    if factors.numel() == 1 or factors.shape in ((len(weight),), (len(weight), 1)):
        format = "fp8_frozen" if method.has_fp8_inputs and format == "e4m3" else format
        return Codes(format, codes, factors=factors.reshape(-1, 1).expand(len(weight), 1).contiguous())
    if format != "e4m3" or factors.shape != tuple(-(-size // SCALE_BLOCK) for size in weight.shape):
        raise refusal(f"{list(weight.shape)} codes of {format} with {list(factors.shape)} scales")
    return Codes("fp8_frozen", codes, factors=factors, group_size=SCALE_BLOCK)


def _nvfp4(codes: Tensor, scales: Tensor, factor: Tensor) -> Codes:
    if factor.numel() != 1:
        raise refusal(f"nvfp4 with {list(factor.shape)} global scales")
    return Codes("nvfp4", codes, scales, factors=factor.reshape(1, 1).expand(len(codes), 1))


def _int4(codes: Tensor, scales: Tensor, zeros: Tensor | None, groups: Tensor | None, method: Method) -> Codes:
    """`codes` has a byte for each, and `groups` the group of each column."""
    k, count, order = codes.shape[1], scales.shape[-1], None
    sizes = [size for size in method.group_sizes if -(-k // size) == count] or [k // count] * (k % count == 0)
    if not sizes or k % 2:
        raise refusal(f"{count} groups in a row of {k} int4 codes")
    if groups is not None and not (groups == -1).all():  # which marks one that is not in use
        ascending, places = groups.sort(stable=True)
        columns = torch.arange(k, device=groups.device)
        if not torch.equal(ascending.long(), columns // sizes[0]):
            raise refusal(f"a g_idx that does not put {sizes[0]} columns in each group")
        if not torch.equal(places, columns):
            codes, order = codes[:, places], tuple(places.tolist())
    return Codes("int4", codes[:, 0::2] | codes[:, 1::2] << 4, scales, zeros, group_size=min(sizes[0], k), order=order)


def _require_words(name: str, words: Tensor, shape: tuple[int, int], packed_axis: int) -> None:
    expected = [-(-size // 8) if axis == packed_axis else size for axis, size in enumerate(shape)]
    if words.dtype != torch.int32 or list(words.shape) != expected:
        raise refusal(
            f"{name} codes that are {list(words.shape)} of {words.dtype}, where 4 bits take {expected} of int32"
        )


def _nibbles(words: Tensor) -> Tensor:
    """A byte for each, along the rows and from the lowest."""
    halves = words.flatten().view(torch.uint8).view(len(words), -1)
    return torch.stack([halves & 15, halves >> 4], 2).flatten(1)


# The tensors that a reader needs, and those that it may have too.
_READERS: list[tuple[set[str], set[str], Callable[[Tensors, Method, int], Codes]]] = [
    ({"qweight", "qzeros", "scales"}, {"g_idx"}, _gptq_or_awq),
    ({"_packed", "_scale"}, {"_shape", "_zero_point", "_g_idx", "_global_scale"}, _packed),
    ({"", "_scale", "_scale_2"}, set(), _modelopt_nvfp4),
    ({"_blocks", "_scales"}, set(), _mxfp4),
    ({"", "_scale"}, {"_zero_point"}, _fp8),
    ({"", "_scale_inv"}, set(), _fp8),
]
