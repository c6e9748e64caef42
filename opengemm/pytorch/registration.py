"""Puts every operator into `torch.ops.opengemm`, with its fake implementation, its gradient and its count of FLOPs."""

from opengemm.ops.registry import OPS
from opengemm.pytorch import composites
from opengemm.pytorch.autograd import differentiate, eager_function
from opengemm.pytorch.diversion import EAGER_FUNCTIONS
from opengemm.pytorch.flops import register_flops
from opengemm.pytorch.gradients import GRADIENTS
from opengemm.pytorch.implementations import Implementation
from opengemm.pytorch.library import define
from opengemm.pytorch.refusals import refuse_in_place
from opengemm.pytorch.schemas import SCHEMAS


def register_all() -> None:
    for name, schemas in SCHEMAS.items():
        if schemas.has_functional:
            functional = Implementation(OPS[name], in_place=False)
            operator = define(schemas.functional(), functional.real, functional.fake)
            differentiate(operator, schemas.results, GRADIENTS.get(name))
            if name in GRADIENTS:
                EAGER_FUNCTIONS[name] = eager_function(operator, functional.real, schemas.results, GRADIENTS[name])
        in_place = Implementation(OPS[name], in_place=True)
        operator = define(schemas.in_place(), in_place.real, in_place.fake)
        refuse_in_place(operator, name if schemas.has_functional else f"{name}_", name in GRADIENTS)

    name = "fused_linear_cross_entropy"
    differentiate(composites.FUSED_LOSS, composites.FUSED_RESULTS, GRADIENTS[name])
    refuse_in_place(composites.FUSED_LOSS_IN_PLACE, name, is_differentiable=True)
    refuse_in_place(composites.GRAD_NORM_IN_PLACE, "global_grad_norm", is_differentiable=False)
    register_flops()
