"""The package's layers, and what importing it may do."""

import ast
import re
import subprocess
import sys

from tests.conftest import ROOT

PACKAGE = ROOT / "opengemm"
LAYERS = ["version", "messages", "environment", "files", "build", "sim", "formats", "core", "ops"]
LAYERS += ["pytorch", "nn", "compat", "workloads", "cli"]
# Call, Problem, Config, Source, library, Plan, launch; then what is made of those.
CORE = [
    "gpu",
    "layout",
    "torch_cuda",
    "fields",
    "json_files",
    "entry_names",
    "op",
    "pruning",
    "render",
    "simulation",
    "plan",
    "store",
    "faults",
    "trial",
    "timing",
    "judge",
    "tuner",
    "selection",
    "arguments",
    "dispatch",
    "manifest",
    "emit",
    "emitted",
    "worker",
    "sweep",
    "ranks",
    "farm",
    "merge",
    "knobs",
    "launches",
    "bench",
]


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)


def rank(parts):
    return LAYERS.index(parts[0]), CORE.index(parts[1]) if parts[0] == "core" else 0


def test_imports_go_one_way():
    for path in PACKAGE.rglob("*.py"):
        parts = path.relative_to(PACKAGE).with_suffix("").parts
        if parts not in (("__init__",), ("__main__",), ("core", "__init__")):
            for package, *imported in imports_of(path):
                assert package != "opengemm" or rank(imported) <= rank(parts), f"{path} imports {'.'.join(imported)}"


def test_the_core_names_no_operator():
    for path in [*PACKAGE.glob("core/*.py"), *PACKAGE.glob("build/*.py"), *PACKAGE.glob("templates/*.j2")]:
        assert not re.search(r"(?<!open)gemm|rms_norm", path.read_text(), re.IGNORECASE), path


def test_importing_starts_nothing_writes_nothing_and_leaves_cuda_alone():
    program = """
import os, sys, torch
def watch(event, arguments):
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if writes or event in ("subprocess.Popen", "os.mkdir", "os.fork", "os.posix_spawn"):
        print(event, arguments)
sys.addaudithook(watch)
torch.cuda.is_available = torch.cuda.device_count = torch.cuda._lazy_init = lambda: print("CUDA call")
import opengemm
print("torch.utils.cpp_extension" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-B", "-c", program], stdout=subprocess.PIPE, text=True).stdout == "False\n"


def test_a_first_call_imports_no_more_of_torch():
    """Some of torch's helpers import sympy when first used, which takes seconds."""
    program = """
import sys, torch, opengemm as og
from opengemm.core import dispatch
dispatch._plan_for = lambda *_: (None, False)
x, before = torch.ones(2, 8, 64).bfloat16(), set(sys.modules)
with og.simulator("sm_90a"):
    og.gemm(x[0], x[1]), og.gemm(x, x, c=x[0, :, :8], beta=1), og.grouped_gemm(x[0], x, torch.zeros(3).int())
    og.linear(x, og.prepare_weight(x[0])), og.rms_norm(x, x[0, 0]), og.emit_kernel(x, x, file=False)
print([name for name in sys.modules.keys() - before if name.startswith(("torch", "sympy"))])
"""
    assert subprocess.run([sys.executable, "-c", program], stdout=subprocess.PIPE, text=True).stdout == "[]\n"


def test_the_simulator_is_imported_on_first_use():
    program = "import sys, opengemm as og; print('opengemm.sim' in sys.modules, og.sim.load.__name__, hasattr(og, 'x'))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False load False\n"
