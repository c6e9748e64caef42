"""Prints the table of docs/fp8-training.md: a pretrained model's loss as it is fine-tuned, in bf16 and in fp8 recipes.

Operands are rounded as each recipe has it, and multiplied by torch in f32, so no GPU is needed.
"""

import argparse
import statistics
import types
from typing import Any

import torch
import transformers
from measure_quality import python_documentation
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from opengemm.formats.quantization import spread_blocks
from opengemm.ops.quantization import quantized

MODEL, SEQUENCE, BATCH, HELD_OUT = "distilbert/distilgpt2", 128, 2, 16
# What a factor covers in a product's first operand, and in its second. "blocks" is format="fp8_training".
RECIPES = {"bf16": None, "blocks": ("1x128", "128x128"), "rows": ("row", "row"), "tensors": ("tensor", "tensor")}


def rounded(x: Tensor, per: str) -> Tensor:
    codes, scales = quantized(x, per, "e4m3")
    return codes.float() * (spread_blocks(scales, 1 if per == "1x128" else 128, *x.shape) if "x" in per else scales)


def product(a: Tensor, b: Tensor, recipe: str) -> Tensor:
    a, b = a.bfloat16().float(), b.bfloat16().float()
    if pers := RECIPES[recipe]:
        a, b = map(rounded, (a, b), pers)
    return (a @ b.T).bfloat16().float()


class Products(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, recipe: str) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.recipe = recipe
        return product(x, weight, recipe)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight = ctx.saved_tensors
        return product(grad, weight.T, ctx.recipe), product(grad.T, x.T, ctx.recipe), None


def model_in(recipe: str | None) -> Any:
    def forward(layer: Conv1D, x: Tensor) -> Tensor:
        return Products.apply(x.flatten(0, 1), layer.weight.T, recipe).unflatten(0, x.shape[:2]) + layer.bias

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()  # with no dropout
    model.get_input_embeddings().requires_grad_(False)
    for layer in model.modules():
        if recipe and isinstance(layer, Conv1D):
            layer.forward = types.MethodType(forward, layer)
    return model


def gradient(model: Any, batch: Tensor) -> Tensor:
    weights = [layer.weight for layer in model.modules() if isinstance(layer, Conv1D)]
    return torch.cat([each.flatten() for each in torch.autograd.grad(model(batch, labels=batch).loss, weights)])


def losses(model: Any, batches: Tensor) -> list[float]:
    optimizer, found = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True), []
    for batch in batches:
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        found.append(loss.item())
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--steps", type=int, default=200)
    arguments = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokens = tokenizer(" ".join(python_documentation().split()), return_tensors="pt", verbose=False).input_ids[0]
    windows = tokens.unfold(0, SEQUENCE, SEQUENCE)
    windows = windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]
    if len(windows) < HELD_OUT + arguments.steps * BATCH:
        raise SystemExit(f"the text is long enough for {(len(windows) - HELD_OUT) // BATCH} steps")
    held_out, batches = windows[:HELD_OUT], windows[HELD_OUT:][: arguments.steps * BATCH].view(-1, BATCH, SEQUENCE)
    true = gradient(model_in(None), batches[0])

    print("| Recipe | Error of the first gradient | Mean loss in each quarter of the steps | Held-out loss after |")
    for recipe in arguments.recipes:
        model = model_in(recipe)
        error = (gradient(model, batches[0]) - true).norm() / true.norm()
        quarters = torch.tensor(losses(model, batches)).chunk(4)
        with torch.no_grad():
            after = statistics.mean(model(each, labels=each).loss.item() for each in held_out.split(BATCH))
        means = ", ".join(f"{each.mean():.3f}" for each in quarters)
        print(f"| {recipe} | {error:.1%} | {means} | {after:.3f} |", flush=True)


if __name__ == "__main__":
    main()
