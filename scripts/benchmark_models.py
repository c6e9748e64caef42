#!/usr/bin/env python3
"""Times accelerated transformers models against stock ones by the wall clock, with random weights of real sizes."""

import argparse
import contextlib
import functools
import gc
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import opengemm as og
from opengemm.build.cache import cache_folder
from opengemm.messages import OpenGemmWarning

Figures = dict[str, Any]

_LLAMA = {"model_type": "llama", "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}
_LLAMA |= {"max_position_embeddings": 8192}
MODELS: dict[str, dict[str, Any]] = {
    "Llama-3-8B": _LLAMA | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    "Llama-3.2-1B": _LLAMA
    | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
    "OLMoE-1B-7B": {"model_type": "olmoe", "intermediate_size": 1024, "num_experts": 64, "num_experts_per_tok": 8},
    "BERT-base": {"model_type": "bert"},
}
_TINY = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "vocab_size": 128, "eos_token_id": 2}
_TINY |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts": 4, "num_experts_per_tok": 2}


class Bench:
    def __init__(self, is_tiny: bool, caches: Sequence[str], rounds: int) -> None:
        self.is_tiny, self.caches, self.rounds = is_tiny, caches, rounds
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self._stock_generation: dict[tuple[str, int], tuple[Figures, Tensor]] = {}

    def size(self, real: int) -> int:
        return max(2, real // 128) if self.is_tiny and real > 1 else real

    def model(self, name: str) -> Any:
        """The same weights each time. The models before it must be out of reach, so that their memory is free."""
        gc.collect()
        torch.cuda.empty_cache()
        config = transformers.AutoConfig.for_model(**MODELS[name] | (_TINY if self.is_tiny else {}), pad_token_id=0)
        is_causal = config.model_type != "bert"
        kind: Any = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel
        torch.manual_seed(0)
        with self.device:
            return kind.from_config(config, dtype=torch.bfloat16).eval()

    def batch(self, rows: int, length: int, padding: str | None = None) -> dict[str, Tensor]:
        """Padded rows have from all of the length down to a quarter of it."""
        rows, length = self.size(rows), self.size(length)
        ids = torch.randint(3, 128 if self.is_tiny else 30000, (rows, length), generator=torch.manual_seed(length))
        mask = torch.arange(length) < torch.linspace(length, length / 4 if padding else length, rows)[:, None]
        mask = (mask.flip(1) if padding == "left" else mask).long()
        return {"input_ids": (ids * mask).to(self.device), "attention_mask": mask.to(self.device)}

    def once(self, function: Callable[[], object]) -> float:
        self._wait()
        start = time.perf_counter()
        function()
        self._wait()
        return time.perf_counter() - start

    def seconds(self, function: Callable[[], object], calls: int = 1, warm_ups: int = 1) -> float:
        """The median of the rounds, for one call."""

        def repeated(count: int) -> None:
            for _ in range(count):
                function()

        repeated(warm_ups)
        calls = 1 if self.is_tiny else calls
        return statistics.median(self.once(lambda: repeated(calls)) for _ in range(self.rounds)) / calls

    def _wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def generate(self, name: str, format: str | None, rows: int) -> Figures:
        """128 new tokens after a prompt of 256."""
        inputs, new = self.batch(rows, 256, "left" if rows > 1 else None), self.size(128) + self.is_tiny
        options = {**inputs, "do_sample": False, "max_new_tokens": new, "min_new_tokens": new}
        if (name, rows) not in self._stock_generation:
            stock, times = self.model(name), {}
            for cache in self.caches:  # transformers compiles a step for a static one, and records it the next time
                run = functools.partial(stock.generate, **options, cache_implementation=cache)
                times[f"{cache}_s"] = self.seconds(run, warm_ups=1 + (cache == "static"))
            self._stock_generation[name, rows] = times, _second_logits(stock, inputs)
            del stock, run
            torch.compiler.reset()
        times, wanted = self._stock_generation[name, rows]
        ours = og.nn.accelerate(self.model(name), format)
        seconds = self.seconds(lambda: ours.generate(**options))
        error = _error(_second_logits(ours, inputs), wanted)
        return {"speed_up": min(times.values()) / seconds, "ours_s": seconds, **times, "logits_error": error}

    def train(self, name: str, has_lora: bool) -> Figures:
        """A step of fused AdamW on 4 sequences of 2048 tokens."""
        stock, ours = (self._training(name, has_lora, is_ours) for is_ours in (False, True))
        named = {f"{side}_{key}": x for side, each in (("ours", ours), ("stock", stock)) for key, x in each.items()}
        return {"speed_up": stock["s"] / ours["s"], **named}

    def _training(self, name: str, has_lora: bool, is_ours: bool) -> Figures:
        model, ids, losses = self.model(name), self.batch(4, 2048)["input_ids"], []
        if has_lora:
            import peft

            model = peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
        model.train()
        if is_ours:
            og.nn.accelerate(model)
        optimiser = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-4, fused=True)

        def step() -> None:
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            losses.append(loss.detach())

        if is_cuda := self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        seconds = self.seconds(step, calls=3, warm_ups=2)
        peak = torch.cuda.max_memory_allocated() / 2**30 if is_cuda else None
        return {"s": seconds, "peak_gib": peak, "losses": [losses[0].item(), losses[-1].item()]}

    def encode(self, name: str) -> Figures:
        """64 sequences, padded to 512 tokens."""
        model, inputs, times, states = self.model(name), self.batch(64, 512, "right"), [], []
        for prepare in (lambda x: x, og.nn.accelerate):
            prepare(model)
            with torch.no_grad():
                times.append(self.seconds(lambda: model(**inputs), calls=10, warm_ups=2))
                states.append(model(**inputs).last_hidden_state[inputs["attention_mask"] == 1])
        return {
            "speed_up": times[0] / times[1],
            "ours_s": times[1],
            "stock_s": times[0],
            "error": _error(*states[::-1]),
        }

    def start(self, name: str) -> Figures:
        """A process with an empty cache and store, and a second one after it."""
        command = [sys.executable, __file__, "--first-calls", name, *["--tiny"] * self.is_tiny]
        with tempfile.TemporaryDirectory() as folder:
            places = {"OPENGEMM_CACHE": f"{folder}/cache", "OPENGEMM_CONFIGS": f"{folder}/configs"}
            first, later = (json.loads(subprocess.check_output(command, env=os.environ | places)) for _ in range(2))
            libraries = len(list(Path(folder).glob("cache/*/*.so")))
            shutil.copytree(places["OPENGEMM_CACHE"], cache_folder(), dirs_exist_ok=True)  # the other rows need them
        return {"first_process": first, "later_process": later, "libraries": libraries}

    def first_calls(self, name: str) -> Figures:
        """A wait is how much longer the first call of a size takes than the second."""
        model = self.model(name)

        def call(rows: int, length: int, new: int = 2) -> float:
            inputs = self.batch(rows, length, "left" if rows > 1 else None)
            return self.once(lambda: model.generate(**inputs, max_new_tokens=new, do_sample=False))

        building = self.once(lambda: og.nn.accelerate(model))
        figures: Figures = {"accelerate_s": building, "first_token_s": building + call(1, 32)}
        figures["wait_at_length_s"] = {length: call(1, length) - call(1, length) for length in (100, 700, 3000)}
        figures["wait_at_batch_s"] = {rows: call(rows, 100) - call(rows, 100) for rows in (5,)}
        return figures


def _second_logits(model: Any, inputs: dict[str, Tensor]) -> Tensor:
    """Of a decode step, after a first token that is the same for any model."""
    options = {"max_new_tokens": 2, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    return model.generate(**inputs, **options, sequence_bias=[[[5], 1e4]]).logits[1]


def _error(got: Tensor, wanted: Tensor) -> float:
    return float((got.float() - wanted.float()).norm() / wanted.float().norm())


ROWS: dict[str, Callable[[Bench], Figures]] = {
    "start": lambda bench: bench.start("Llama-3-8B"),
    "8b": lambda bench: bench.generate("Llama-3-8B", None, 1),
    **{
        f"8b-{format}": functools.partial(Bench.generate, name="Llama-3-8B", format=format, rows=1)
        for format in ("int4", "nvfp4", "mxfp4", "e4m3")
    },
    "8b-batch": lambda bench: bench.generate("Llama-3-8B", None, 16),
    "1b": lambda bench: bench.generate("Llama-3.2-1B", None, 1),
    "experts": lambda bench: bench.generate("OLMoE-1B-7B", None, 1),
    "fine-tune": lambda bench: bench.train("Llama-3.2-1B", has_lora=False),
    "lora": lambda bench: bench.train("Llama-3.2-1B", has_lora=True),
    "encoder": lambda bench: bench.encode("BERT-base"),
}


def measured(row: str, bench: Bench) -> Figures:
    """One row's failure does not cost the others."""
    start = time.perf_counter()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", OpenGemmWarning)
        try:
            figures = ROWS[row](bench)
        except Exception as error:
            traceback.print_exc()
            figures = {"failure": f"{type(error).__name__}: {error}"}
    said = [str(each.message) for each in caught if each.category is OpenGemmWarning]
    return {**figures, "warnings": said, "took_s": time.perf_counter() - start}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"of {', '.join(ROWS)} (default: all)")
    parser.add_argument(
        "--caches",
        nargs="+",
        choices=["dynamic", "static"],
        default=["dynamic", "static"],
        help="of the stock model, of which the faster counts; for a static one, torch compiles each model and batch",
    )
    parser.add_argument("--rounds", type=int, default=3, help="timings, of which the median counts")
    parser.add_argument("--output", type=Path, help="a JSON file, which is written again after each row")
    parser.add_argument("--tiny", action="store_true", help="only try the script out, with no GPU in the simulator")
    parser.add_argument("--first-calls", choices=MODELS, help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    if unknown := [row for row in options.rows if row not in ROWS]:
        parser.error(f"there is no row {unknown[0]}; there are {', '.join(ROWS)}")
    has_gpu, bench = torch.cuda.is_available(), Bench(options.tiny, options.caches, options.rounds)
    if not has_gpu and not options.tiny:
        parser.error("there is no GPU; --tiny tries the script out in the simulator")
    results: Figures = {"gpu": torch.cuda.get_device_name() if has_gpu else None, "cores": len(os.sched_getaffinity(0))}
    results |= {"torch": torch.__version__, "transformers": transformers.__version__, "tiny": options.tiny, "rows": {}}
    with contextlib.nullcontext() if has_gpu else og.simulator("sm_90a"):
        if options.first_calls:
            print(json.dumps(bench.first_calls(options.first_calls)))
            return 0
        for row in options.rows or ROWS:
            results["rows"][row] = measured(row, bench)
            print(json.dumps({row: results["rows"][row]}), flush=True)
            if options.output:
                options.output.write_text(json.dumps(results, indent=1) + "\n")
    return int(any("failure" in each for each in results["rows"].values()))


if __name__ == "__main__":
    sys.exit(main())
