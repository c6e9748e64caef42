"""Makes operators known to torch: the package's own, and those that are declared outside it."""

from opengemm.ops.declared import Operator
from opengemm.ops.registry import OPS, add_operator
from opengemm.pytorch import composites
from opengemm.pytorch.autograd import Gradient, differentiate
from opengemm.pytorch.flops import register_flops
from opengemm.pytorch.gradients import GRADIENTS
from opengemm.pytorch.operator import TorchOperator
from opengemm.pytorch.refusals import refuse_in_place


def register(op: Operator, gradient: Gradient | None = None) -> Operator:
    """Adds an operator of your own to `emit`, `run_kernel`, the command line and `torch.ops.opengemm`, and returns it.

    `opengemm.declare` has what a declaration needs. With no `gradient`, a backward pass through it is an error.
    """
    if not isinstance(op, Operator):
        raise TypeError(f"op must be an opengemm.declare.Operator, got {type(op).__name__}")
    if gradient is not None:
        if not isinstance(gradient, Gradient):
            raise TypeError(f"gradient must be an opengemm.declare.Gradient, got {type(gradient).__name__}")
        if unknown := [name for name in gradient.saves.split() if name not in op.tensor_names]:
            raise ValueError(f"the gradient saves {unknown[0]}, and {op.name} has only {', '.join(op.tensor_names)}")
    add_operator(op)
    op.in_torch = TorchOperator(op, gradient)
    return op


def register_own() -> None:
    for op in OPS.values():
        op.in_torch = TorchOperator(op, GRADIENTS.get(op.name))
    name = "fused_linear_cross_entropy"
    differentiate(composites.FUSED_LOSS, composites.FUSED_RESULTS, GRADIENTS[name])
    refuse_in_place(composites.FUSED_LOSS_IN_PLACE, name, is_differentiable=True)
    refuse_in_place(composites.GRAD_NORM_IN_PLACE, "global_grad_norm", is_differentiable=False)
    register_flops()
