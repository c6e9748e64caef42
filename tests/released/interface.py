"""What the user docs show, as subjects with their facts. As a program, it adds the new facts to interface.txt."""

import argparse
import dataclasses
import inspect
import itertools
import re
import zlib

import torch

import opengemm as og
from opengemm import cli, sim
from opengemm.compat import kernel_craft, kernel_set, pto_kernels
from opengemm.dispatch.emit import emit_pair
from opengemm.formats.weights import WEIGHT_FORMATS
from opengemm.ops.registry import OPS
from opengemm.spec.gpu import typical_gpu
from opengemm.workloads.suites import SUITES
from opengemm.workloads.warming import WarmKernel
from tests.conftest import ROOT
from tests.declared_cases import PLAIN
from tests.released import FOLDER

PINNED = FOLDER / "interface.txt"
OF_THE_CODE = ("architecture", "kernels", "glossary")
USER_DOCS = [ROOT / "README.md", *(page for page in (ROOT / "docs").glob("*.md") if page.stem not in OF_THE_CODE)]
SHOWN = {word for page in USER_DOCS for word in re.findall(r"\w+", page.read_text())}
# These classes have many members whose names the other pages use for other things.
DECLARING = {*re.findall(r"`(\w+)[`=]", (ROOT / "docs" / "extending.md").read_text()), "may_be", "saves"}
FORMAT_MEMBERS = "name impl bits block torch_dtype torch_dtype_b sf_dtype out_dtype"
PRODUCTS = [
    *(("gemm", dtype, (16, 64, 128), {}) for dtype in og.DTYPES),
    ("gemm", "bf16", (16, 64, 67), {}),
    ("gemm", "bf16", (16, 64, 128), {"alpha": 2.0, "beta": 1.0, "bias": True, "activation": "gelu", "batch": 2}),
    ("gemm", "bf16", (16, 64, 128), {"layout": "tn", "column_major": True}),
    ("gemm", "e4m3", (16, 64, 128), {"scales": "block"}),
    ("gemm", "bf16xint4", (16, 64, 128), {}),
    ("grouped_gemm", "bf16", (16, 64, 128, 4), {}),
    ("gemm_dynamic_k", "bf16", (16, 64, 128), {}),
    ("gemm_dynamic_k", "bf16", (16, 64, 128), {"groups": 4}),
]


def public_objects(module):
    def is_its_own(name, value):
        return not name.startswith("_") and getattr(value, "__module__", None) == module.__name__

    names = getattr(module, "__all__", None) or [
        name for name, value in vars(module).items() if is_its_own(name, value)
    ]
    for name in names:
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from public_objects(value)
        else:
            yield f"{module.__name__}.{name}", value


def signature_facts(name, function):
    """A new parameter with a default, after the others, changes none of them."""
    parameters = inspect.signature(function).parameters.values()
    required = [each.name for each in parameters if each.default is each.empty and "VAR" not in each.kind.name]
    yield name, f"needs {len(required)}"
    for place, each in enumerate(parameters):
        where = {each.KEYWORD_ONLY: "", each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, f"{place}:")
        yield name, f"{where}{each.name}{'' if each.default is each.empty else f'={each.default!r}'}"


def python_facts():
    ours = [each for module in (og, sim) for each in public_objects(module) if each[0].rpartition(".")[2] in SHOWN]
    # An adapter promises its original's names, whether or not our docs spell them out.
    adapted = [each for module in (kernel_set, kernel_craft, pto_kernels) for each in public_objects(module)]
    for name, value in [*ours, *adapted, ("warm's", WarmKernel), ("simulator's", sim.Settings)]:
        yield name, "exists"
        if inspect.isfunction(value) or name.startswith("opengemm.nn."):
            yield from signature_facts(name, value)
        elif inspect.isclass(value):
            fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
            members = (member for member in (*vars(value), *fields) if not member.startswith("_"))
            shown = DECLARING if ".declare." in name else SHOWN
            yield from ((name, f".{member}") for member in members if member in shown or ".compat." in name)
            yield from ((name, f"is a {base.__name__}") for base in (RuntimeError, Warning) if issubclass(value, base))
    for entry in og.DTYPES.values():
        yield (
            f"format {entry.name}",
            f"{[getattr(entry, name) for name in FORMAT_MEMBERS.split()]} {entry.k_values(entry.k_extent(96))}",
        )


def command_facts():
    (commands,) = (each for each in cli._parser(argparse.ArgumentParser)._actions if isinstance(each.choices, dict))
    for name, parser in commands.choices.items():
        for action in parser._actions:
            for flag in action.option_strings or [""]:
                spellings = (f"{flag} {choice}".strip() for choice in ["", *(action.choices or ())])
                yield from ((f"command {name}", each) for each in spellings if each)
    yield from (("suites", name) for name in SUITES)
    sources = "".join(path.read_text() for path in (ROOT / "opengemm").rglob("*.py"))
    yield from (("variables", name) for name in re.findall(r'"(OPENGEMM_\w+)"', sources))


def with_default(field):
    """Stores and heads leave defaults out, so a changed one would change what they mean."""
    return field.name if field.default is dataclasses.MISSING else f"{field.name}={field.default}"


def kernel_facts():
    calls = [(OPS[op], OPS[op].call_for("sm_90a", dtype, shape, **more)) for op, dtype, shape, more in PRODUCTS]
    for op, call in [*calls, *((case.op, case.call()) for case in PLAIN)]:
        _, header = emit_pair(op, call, typical_gpu("sm_90a"), False)
        yield from (
            (name, " ".join(rest.split()))
            for name, rest in re.findall(r"^((?:int|size_t) \w+)(.*?);", header, re.M | re.S)
        )
    for op in OPS.values():
        yield from ((f"problem of {op.name}", with_default(field)) for field in dataclasses.fields(op.problem_type))
        for kernel in op.kernels:
            yield f"kernels of {op.name}", kernel.name  # a store's entries name them
            yield from (
                (f"knobs of {kernel.name}", with_default(field)) for field in dataclasses.fields(kernel.config_type)
            )


def weight_facts():
    """State dicts hold these bytes."""
    floats = (torch.arange(3 * 256).view(3, 256) * 37 % 101 - 50) / 64
    for name, options in [*((name, {}) for name in WEIGHT_FORMATS), ("int4", {"zero_points": True})]:
        for dtype in ("bf16", "f16"):
            weight = og.prepare_weight(floats, name, dtype=dtype, **options)
            parts = (each.reshape(-1) for each in (weight.data, weight.scales, weight.factors) if each is not None)
            yield f"weight {weight.format}", f"{[zlib.crc32(each.view(torch.uint8).numpy()) for each in parts]}"


def facts():
    return {*python_facts(), *command_facts(), *kernel_facts(), *weight_facts()}


def pinned():
    lines = (line.split(" | ") for line in PINNED.read_text().splitlines())
    return {(subject, fact) for subject, *each in lines for fact in each}


if __name__ == "__main__":
    subjects = itertools.groupby(sorted(pinned() | facts()), lambda pair: pair[0])
    PINNED.write_text("".join(" | ".join([name, *(fact for _, fact in pairs)]) + "\n" for name, pairs in subjects))
