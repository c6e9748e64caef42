"""What an operator of your own is declared with. `og.register` takes the result."""

from opengemm.dispatch.routing import Knobs, run
from opengemm.ops.declared import (
    BUCKETED,
    FLAG,
    FLOATS,
    INDICES,
    Choice,
    Draw,
    Input,
    MapKernel,
    Operator,
    Output,
    PlainKernel,
    Real,
    RowKernel,
    Updated,
    Values,
    Whole,
    require,
)
from opengemm.pytorch.autograd import Gradient

__all__ = [
    "BUCKETED",
    "FLAG",
    "FLOATS",
    "INDICES",
    "Choice",
    "Draw",
    "Gradient",
    "Input",
    "Knobs",
    "MapKernel",
    "Operator",
    "Output",
    "PlainKernel",
    "Real",
    "RowKernel",
    "Updated",
    "Values",
    "Whole",
    "require",
    "run",
]
