"""What a checkpoint's config says of its codes, and which of its kinds we cannot run."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from opengemm.formats.quantization import SCALE_BLOCK
from opengemm.nn.checkpoints.saving import METHOD

Config = Mapping[str, Any]


class Method(NamedTuple):
    """Only what the tensors do not show by themselves."""

    name: str
    group_sizes: tuple[int, ...] = ()  # a layer's tensors tell which of these is its own
    zeros_are_less_one: bool = False
    has_fp8_inputs: bool = False


def refusal(kind: str) -> NotImplementedError:
    return NotImplementedError(f"opengemm cannot run {kind}; docs/checkpoints.md lists the checkpoints that it can")


def method_of(config: Config) -> Method:
    """`config` is a `quantization_config`."""
    name = config.get("quant_method") or ("bitsandbytes" if any("load_in_" in key for key in config) else None)
    if name is None:
        raise ValueError(f"the checkpoint's quantization_config has no quant_method, only {', '.join(config)}")
    if name not in _METHODS:
        raise refusal(f"a checkpoint of {name}")
    return _METHODS[name](config)


def _four_bit_groups(name: str, config: Config, bits: str, group: str) -> tuple[int, ...]:
    if config.get(bits, 4) != 4:
        raise refusal(f"{config[bits]}-bit {name}")
    exceptions = (config.get("dynamic") or {}).values()
    return tuple(size for each in (config, *exceptions) if each and (size := each.get(group) or 0) > 0)


def _gptq(config: Config) -> Method:
    layout = "marlin" if config.get("is_marlin_format") else config.get("checkpoint_format") or config.get("format")
    if layout not in (None, "gptq", "gptq_v2"):
        raise refusal(f"GPTQ in the {layout} layout")
    if config.get("pack_dtype", "int32") != "int32":
        raise refusal(f"GPTQ packed in {config['pack_dtype']}")
    for extra in ("adapter", "rotation"):
        if config.get(extra):
            raise refusal(f"GPTQ with its {extra}")
    return Method("gptq", _four_bit_groups("GPTQ", config, "bits", "group_size"), layout != "gptq_v2")


def _awq(config: Config) -> Method:
    layout = str(config.get("version") or config.get("format") or "gemm").lower()
    if layout != "gemm" or config.get("backend") == "llm-awq":
        raise refusal(f"AWQ in the {layout if layout != 'gemm' else 'llm-awq'} layout")
    names = ("w_bit", "q_group_size") if "w_bit" in config else ("bits", "group_size")
    return Method("awq", _four_bit_groups("AWQ", config, *names))


def _compressed_tensors(config: Config) -> Method:
    if (sparsity := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise refusal(f"compressed-tensors in {sparsity}")
    for scheme in ((config.get("transform_config") or {}).get("config_groups") or {}).values():
        # The others were folded into the weights.
        if any(not each["location"].startswith("weight") for each in scheme.get("apply", ())):
            raise refusal(f"compressed-tensors with {scheme.get('type')} transforms of the activations")
    sizes, has_fp8_inputs = [], False
    for scheme in (config.get("config_groups") or {}).values():
        if not isinstance(scheme, Mapping) or not (weights := scheme.get("weights")):
            continue
        layout = scheme.get("format") or config.get("format") or "dense"
        kind = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}"
        if layout not in (*_LAYOUTS.get(kind, ()), "mixed-precision"):
            raise refusal(f"compressed-tensors of {kind} in {layout}")
        _require_square_blocks(weights.get("block_structure"))
        sizes.append(weights.get("group_size") or 0)
        has_fp8_inputs |= kind == "float8" and bool(scheme.get("input_activations"))
    return Method("compressed-tensors", tuple(size for size in sizes if size > 0), has_fp8_inputs=has_fp8_inputs)


def _fp8(config: Config) -> Method:
    _require_square_blocks(config.get("weight_block_size"))
    if config.get("expert_dtype", "fp8") != "fp8":
        raise refusal(f"fp8 with {config['expert_dtype']} experts")
    return Method("fp8", has_fp8_inputs=True)


def _modelopt(config: Config) -> Method:
    algorithm = config.get("quantization", config).get("quant_algo")
    if algorithm not in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "W4A16_NVFP4", "MIXED_PRECISION"):
        raise refusal(f"ModelOpt's {algorithm}")
    return Method("modelopt", has_fp8_inputs=True)


def _require_square_blocks(sizes: Any) -> None:
    if sizes and list(sizes) != [SCALE_BLOCK, SCALE_BLOCK]:
        raise refusal(f"blocks of {'x'.join(map(str, sizes))}")


_LAYOUTS = {
    "int4": ("pack-quantized",),
    "float8": ("float-quantized", "naive-quantized"),
    "float4": ("nvfp4-pack-quantized", "mxfp4-pack-quantized"),
}
_METHODS: dict[str, Callable[[Config], Method]] = {
    "gptq": _gptq,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "mxfp4": lambda _: Method("mxfp4"),
    "modelopt": _modelopt,
    METHOD: lambda _: Method(METHOD),
}
