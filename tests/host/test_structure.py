"""The package's layers, and what importing it may do."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

from tests.conftest import ROOT

PACKAGE = ROOT / "opengemm"
# In the order of the data: call, Problem, Config, Source, library, Plan, launch; then what is made of those.
GENERAL = ["spec", "expr", "codegen", "build", "sim", "runtime", "estimate", "verify", "tuning", "dispatch"]
LAYERS = ["version", "messages", "environment", "processes", "files", "formats", *GENERAL]
LAYERS += ["ops", "pytorch", "fusion", "declare", "nn", "compat", "workloads", "cli"]
MODULES = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}


def imports_of(path):
    """The package's own modules and folders, by their dotted names."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
            names = [name if name in MODULES or f"{name}.__init__" in MODULES else node.module for name in names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (name for name in names if name.partition(".")[0] == "opengemm")


def test_a_folder_imports_only_from_those_before_it():
    for module, path in MODULES.items():
        layer = module.split(".")[1]
        public = {"opengemm"} if layer == "compat" else set()  # the adapters use what a user would
        for imported in set(imports_of(path)) - public if layer in LAYERS else ():
            assert LAYERS.index(imported.split(".")[1]) <= LAYERS.index(layer), f"{module} imports {imported}"
    assert {module.split(".")[1] for module in MODULES} == {*LAYERS, "__init__", "__main__"}


def test_no_files_import_each_other_in_a_circle():
    graph = {module.removesuffix(".__init__"): set(imports_of(path)) for module, path in MODULES.items()}
    for path in PACKAGE.glob("sim/*/*.h"):
        graph[path.name] = {Path(name).name for name in re.findall(r'#include "(.*)"', path.read_text())}
    graphlib.TopologicalSorter(graph).prepare()  # raises CycleError


def test_the_general_folders_name_no_operator():
    general = [path for folder in GENERAL for path in PACKAGE.glob(f"{folder}/*.py")]
    for path in [*general, *PACKAGE.glob("templates/*.j2")]:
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
from opengemm.dispatch import eager
eager.plan_for = lambda *_: (None, False)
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
