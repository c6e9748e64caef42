"""What is particular to transformers. It is imported only for a model of that library."""

from torch.nn import Module

from opengemm.nn.hugging_face import attention, experts, generation, loss
from opengemm.nn.report import Report


def take_all(model: Module, report: Report) -> None:
    attention.take(model, report)
    experts.take(model, report)
    loss.take(report)
    generation.take(report)
