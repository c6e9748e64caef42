"""Several kernels from one run of the compiler."""

from unittest import mock

from opengemm.build import bundles
from opengemm.codegen.render import jit_source
from opengemm.ops.registry import find_op
from opengemm.runtime.plan import build_plan


def test_each_kernel_of_a_bundle_has_its_own_entry_and_needs_no_further_build(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENGEMM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(bundles, "compile_directly", compiler := mock.Mock(wraps=bundles.compile_directly))
    kernels = []
    for name, knobs in (
        ("softmax", {"row_threads": 256, "ctas": 2}),  # whose macros differ from the next one's
        ("softmax", {"row_threads": 32}),
        ("rms_norm_backward", {"row_threads": 128, "teams": 8}),
    ):
        op = find_op(name)
        call = op.call_for("sm_90a", "bf16", (64, 4096))
        kernels.append((op, call, op.kernel_for(call.problem).parse_config(call.problem, knobs)))
    sources = [jit_source(*each) for each in kernels]
    bundles.build_bundle(sources)

    monkeypatch.setenv("OPENGEMM_FROZEN", "1")
    plans = [build_plan(*each) for each in kernels]
    assert compiler.call_count == 1 and [plan.name for plan in plans] == list(map(bundles.bundled_entry, sources))
    assert [plan.workspace_bytes is not None for plan in plans] == [False, False, True]
