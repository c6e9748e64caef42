"""Prints the table of docs/weights.md: perplexity and size of pretrained models in each format.

The codes are decoded and multiplied by torch, so no GPU is needed.
"""

import argparse
import contextlib
import copy
import io
import pydoc_data.topics
from pathlib import Path
from typing import Any

import torch
import transformers

import opengemm as og

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2")
ROWS: dict[str, dict[str, Any]] = {
    "int4": {"format": "int4"},
    "int4_g64": {"format": "int4", "group_size": 64},
    "int4_g32": {"format": "int4", "group_size": 32},
    "int4_nearest": {"format": "int4"},
    **{name: {"format": name} for name in ("nvfp4", "mxfp4", "e4m3", "e5m2")},
}
WINDOW = 1024


def python_documentation() -> str:
    return "\n".join(text for _, text in sorted(pydoc_data.topics.topics.items()))


def windows_of(text: str, tokenizer: Any, count: int) -> torch.Tensor:
    tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
    if len(tokens) < count * WINDOW:
        raise SystemExit(f"a text has {len(tokens)} tokens, and {count} windows need {count * WINDOW}")
    return tokens[: count * WINDOW].view(count, 1, WINDOW)


def perplexity(model: Any, windows: torch.Tensor) -> float:
    return torch.stack([model(each, labels=each).loss for each in windows.to(model.device)]).mean().exp().item()


def megabytes(model: torch.nn.Module) -> float:
    """With the floats in 16 bits."""
    return (2 * sum(each.numel() for each in model.parameters()) + sum(each.nbytes for each in model.buffers())) / 1e6


def rounded(original: Any, row: str) -> tuple[Any, float]:
    """A stock model with the values of the codes, and the size of the model that holds those."""
    with contextlib.redirect_stderr(io.StringIO()):  # which would get a report for each row
        coded = og.nn.accelerate(copy.deepcopy(original), **ROWS[row])
    if row == "int4_nearest":
        coded.load_state_dict(original.state_dict())
    floats = copy.deepcopy(original)
    for name, parameter in floats.named_parameters():
        path, _, attribute = name.rpartition(".")
        parameter.copy_(getattr(coded.get_submodule(path), attribute))
    return floats, megabytes(coded)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--rows", nargs="+", default=list(ROWS), choices=ROWS)
    parser.add_argument("--texts", nargs="*", type=Path, default=[], help="beside Python's documentation")
    parser.add_argument("--windows", type=int, default=2, help=f"of {WINDOW} tokens, from the start of each text")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    texts = [python_documentation(), *(path.read_text(encoding="utf-8") for path in arguments.texts)]
    for name in arguments.models:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=arguments.dtype).to(arguments.device)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        windows = [windows_of(text, tokenizer, arguments.windows) for text in texts]
        before = [perplexity(model, each) for each in windows]
        print(f"{name}: perplexity {', '.join(f'{each:.2f}' for each in before)}; {megabytes(model):.0f} MB")
        for row in arguments.rows:
            floats, size = rounded(model, row)
            ratios = (perplexity(floats, each) / own for each, own in zip(windows, before, strict=True))
            print(f"  {row:13} times {', '.join(f'{each:.3f}' for each in ratios)}; {size:.0f} MB", flush=True)
            del floats  # before the next copy is made


if __name__ == "__main__":
    main()
