"""What `bench --against` can time a kernel against."""

import functools
import importlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend

from opengemm.ops.attention import flash_peers
from opengemm.ops.declared import Operator, Values
from opengemm.ops.elementwise import ABS
from opengemm.ops.optimizer import L2_NORM
from opengemm.runtime.plan import build_plan
from opengemm.spec.op import Op
from opengemm.spec.problem import Call
from opengemm.tuning.selection import usual_config
from opengemm.verify.bench import Rival

_FLA = {"gated_delta_rule": "chunk_gated_delta_rule", "kda": "chunk_kda"}


def refuse_unfit(against: str, op: Op[Any] | None) -> None:
    """None stands for a user's function."""
    only = {
        **dict.fromkeys(("bf16", "plain"), ("gemm",)),
        **dict.fromkeys(("cudnn", "flash"), ("flash_attn", "flash_attn_backward")),
        "liger": tuple(LIGER),
        "fla": tuple(_FLA),
    }
    if against in only and (op is None or op.name not in only[against]):
        raise ValueError(f"--against {against} is for {', '.join(only[against])}")
    if against == "compiled" and op and not isinstance(op, Operator):
        raise ValueError(f"--against compiled is not for {op.name}")


def _torch(op: Op[Any], call: Call[Any], device: torch.device) -> Rival:
    return Rival(op, call, op.peer(call))


def _batch_of(call: Call[Any]) -> dict[str, int]:
    return {"batch": call.sizes["batch"]} if "batch" in call.sizes else {}


def _cublas_in_bf16(op: Op[Any], call: Call[Any], device: torch.device) -> Rival:
    out = "f32" if call.problem.out == "f32" else "bf16"
    return _torch(
        op, op.call_for(call.problem.arch, "bf16", op.shape_of(call), out_dtype=out, **_batch_of(call)), device
    )


def _plain_kernel(op: Op[Any], call: Call[Any], device: torch.device) -> Rival:
    """Ours, with only the format, the shape and the result's type."""
    problem = call.problem
    plain = op.call_for(problem.arch, problem.dtype, op.shape_of(call), out_dtype=problem.out, **_batch_of(call))
    return _ours(op, plain, device)


def _ours(op: Op[Any], call: Call[Any], device: torch.device) -> Rival:
    return Rival(op, call, functools.partial(build_plan(op, call, usual_config(op, call.problem, device)).run, call))


def _read(op: Op[Any], call: Call[Any], device: torch.device) -> Rival:
    """Our tuned sum of squares, which does next to nothing but read."""
    return _ours(L2_NORM, L2_NORM.call_for(call.problem.arch, "f32", (1, max(op.bytes_moved(call) // 4, 1))), device)


def _copy(op: Op[Any], call: Call[Any], device: torch.device) -> Rival:
    """Torch's `abs` of f32 values moves bytes as a copy kernel does. In a graph, `copy_` would be a slower memcpy."""
    as_large = ABS.call_for(call.problem.arch, "f32", (1, max(op.bytes_moved(call) // 8, 1)))
    return Rival(ABS, as_large, lambda tensors: torch.abs(tensors["x"], out=tensors["out"]))


def _compiled(op: Operator, call: Call[Any], device: torch.device) -> Rival:
    torch.compiler.reset()  # or, after a few shapes, it would give up and run eagerly
    return Rival(op, call, op.torch_way and op.launcher(torch.compile(op.torch_way, dynamic=False), call))


def _liger_rope(liger: Any, v: Values) -> tuple[torch.Tensor, ...]:
    """It turns in place, and reads only the first half of each row of tables that are a whole head wide."""
    cos, sin = (table[None].repeat(1, 1, 2) for table in (v.cos, v.sin))
    return tuple(x.transpose(1, 2) for x in liger.liger_rope(v.q.transpose(1, 2), v.k.transpose(1, 2), cos, sin))


LIGER: dict[str, Callable[[Any, Values], Any]] = {
    "rms_norm": lambda liger, v: liger.liger_rms_norm(v.x, v.weight, v.eps),
    "rms_norm_residual": lambda liger, v: liger.liger_fused_add_rms_norm(v.x, v.residual, v.weight, v.eps),
    "layer_norm": lambda liger, v: liger.liger_layer_norm(v.x, v.weight, v.bias, v.eps),
    "softmax": lambda liger, v: liger.liger_softmax(v.x),
    "swiglu": lambda liger, v: liger.liger_swiglu(*_as_rows(v.gate, v.up)).view(-1),
    "geglu": lambda liger, v: liger.liger_geglu(*_as_rows(v.gate, v.up)).view(-1),
    "rope": _liger_rope,
}


def _as_rows(*tensors: torch.Tensor) -> list[torch.Tensor]:
    return [each.view(-1, math.gcd(len(each), 4096)) for each in tensors]


def _liger(op: Operator, call: Call[Any], device: torch.device) -> Rival:
    liger = _imported("liger_kernel.transformers.functional", "liger-kernel")
    return Rival(op, call, op.launcher(functools.partial(LIGER[op.name], liger), call))


def _fla(op: Operator, call: Call[Any], device: torch.device) -> Rival:
    model = getattr(_imported("fla.ops", "fla-core"), _FLA[op.name])

    def formula(v: Values) -> Any:
        names = "q k v g beta scale initial_state output_final_state cu_seqlens"
        return model(**{name: getattr(v, name) for name in names.split()})

    return Rival(op, call, op.launcher(formula, call))


def _imported(module: str, package: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise RuntimeError(f"this peer needs `pip install {package}`: {error}") from None


def _attention_back_end(back_end: SDPBackend, op: Operator, call: Call[Any], device: torch.device) -> Rival:
    formula = flash_peers.forward if op.name == "flash_attn" else flash_peers.backward
    return Rival(op, call, op.launcher(functools.partial(formula, back_end=back_end), call))


RIVALS: dict[str, Callable[[Any, Call[Any], torch.device], Rival]] = {
    "torch": _torch,
    "bf16": _cublas_in_bf16,
    "plain": _plain_kernel,
    "copy": _copy,
    "compiled": _compiled,
    "liger": _liger,
    "read": _read,
    "cudnn": functools.partial(_attention_back_end, SDPBackend.CUDNN_ATTENTION),
    "flash": functools.partial(_attention_back_end, SDPBackend.FLASH_ATTENTION),
    "fla": _fla,
}
