"""Torch's operators as nodes. Those that have no rule here are first decomposed by torch."""

from opengemm.fusion.aten import indexing, pointwise, pooling, products, reductions, views
from opengemm.fusion.aten.rules import RULES, Lowerer
from opengemm.fusion.aten.views import DECOMPOSITIONS, VIEWS, View

__all__ = [
    "DECOMPOSITIONS",
    "RULES",
    "VIEWS",
    "Lowerer",
    "View",
    "indexing",
    "pointwise",
    "pooling",
    "products",
    "reductions",
    "views",
]
