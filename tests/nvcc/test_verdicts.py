"""`opengemm check FILE` says CORRECT only of a file that is right at its own size."""

import itertools
import runpy
from pathlib import Path

import pytest
import torch

from opengemm.build.toolchain import ToolchainError
from opengemm.cli import check, main
from tests.commands import ask
from tests.conftest import ROOT
from tests.released import FOLDER

HOPPER = "--arch sm_90a --shape 320 64 128 --config block_m=64,block_n=32,stages=2,multipliers=1"
BLACKWELL = "--arch sm_100a --shape 512 240 128 --config block_m=128,block_n=240,stages=7,cluster_m=2,pair=true"
ATTENTION = "--op flash_attn --shape 40 40 2 1 32 1"
GROUPED = "--arch sm_90a --op grouped_gemm --shape 400 64 64 8"
PAGED = "--arch sm_80 --op paged_attn_decode --shape 4 24 16 8 2 64 96"
FIXED_ENTRY = "void* out, cudaStream_t stream) {\n"
KERNEL = "  wait_for_previous_kernel();\n"


@pytest.fixture(autouse=True)
def no_gpu(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def emit(flags, old="", new=""):
    """Edits the last place that holds `old`, and gives the line at which `new` ends."""
    assert main(["emit", *flags.split(), "--file", "k"]) == 0
    head, found, tail = Path("k.cu").read_text().rpartition(old or "\n")
    assert found
    Path("k.cu").write_text(head + (new or found) + tail)
    return (head + new.rstrip()).count("\n") + 1


def checked(capfd, *flags):
    answer = ask(capfd, "check k.cu", *flags)
    return answer["exit_code"], answer["results"][0]


def test_both_entries_run_and_a_users_reference_takes_the_place_of_ours(capfd):
    emit(HOPPER)
    exit_code, result = checked(capfd)
    assert (exit_code, result["checked_shape"]) == (0, [320, 64, 128])
    assert [(run["entry"], run["shape"][0], run["status"]) for run in result["runs"]] == [
        ("mm_bf16_320_64_128", 320, "ok"),
        ("mm_bf16_320_64_128_general", 333, "ok"),
        ("mm_bf16_320_64_128_general", 2317, "ok"),
        ("mm_bf16_320_64_128_general", 1, "ok"),
        ("mm_bf16_320_64_128_general", 0, "ok"),
    ]
    emit(HOPPER, "{to_output(first), to_output(second)}", "{1000 * first, 1000 * second}")
    Path("mine.py").write_text("def scaled(a, b):\n    return 1000 * a @ b.T\n\n\ndef wide(a, b):\n    return a\n")
    assert checked(capfd)[0] == 1
    assert checked(capfd, "--reference mine.py:scaled")[0] == 0
    error = ask(capfd, "check k.cu --reference mine.py:wide")["error"]
    assert error["kind"] == "bad_input" and "must return out [320, 64]; got [320, 128]" in error["message"]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "old, new, statuses, unwritten",
    [
        (FIXED_ENTRY, f"{FIXED_ENTRY}  return 0;\n", ["incorrect"], 320 * 64),
        ("  Arguments arguments", "  if (m > 128) m = 128;\n  Arguments arguments", ["incorrect"], 192 * 64),
        ("  Arguments arguments", "  m -= m % 64;\n  Arguments arguments", ["ok", "incorrect"], 13 * 64),
    ],
    ids=["the fixed entry returns", "the launcher drops rows", "only whole tiles"],
)
def test_rows_that_an_entry_leaves_out_are_found(capfd, old, new, statuses, unwritten):
    emit(HOPPER, old, new)
    exit_code, result = checked(capfd)
    assert (exit_code, [run["status"] for run in result["runs"]]) == (1, statuses)
    assert result["faults"][0]["where"]["unwritten"] == unwritten


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "flags, old, new, rows",
    [
        (BLACKWELL, "x, tile.row, x_slice", "x, tile.row - half * kTileRows, x_slice", [[128, 255], [384, 511]]),
        (BLACKWELL, "store(d, tile", "if (warp != 3) store(d, tile", [[96, 127], [224, 255], [352, 383], [480, 511]]),
        (HOPPER, " + in_band % height;", ";", [[64, 319]]),
    ],
    ids=["a pair's second CTA loads the first one's rows", "an epilogue warp is idle", "a band has only its first row"],
)
def test_a_fault_beyond_the_first_rows_is_found_with_its_place(capfd, flags, old, new, rows):
    emit(flags, old, new)
    exit_code, result = checked(capfd)
    assert (exit_code, result["faults"][0]["where"]["ranges"][0]) == (1, rows)


@pytest.mark.exhaustive
def test_a_fault_in_a_last_band_that_is_not_full_is_found(capfd):
    emit(HOPPER, "down() - band * kBandPatches", "down() + band * kBandPatches")
    exit_code, result = checked(capfd)
    assert (exit_code, [run["status"] for run in result["runs"]]) == (1, ["ok", "ok", "incorrect"])


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "flags, old, new",
    [
        (HOPPER, "if (m < 0", "if (m <= 0"),
        (HOPPER, "if (m == 0", "if (m <= 1"),
        (GROUPED, "patches_before += ", "patches_before = "),
        (GROUPED, "rows.fill(0, grouping.offsets[0]", "rows.fill(1, grouping.offsets[0]"),
        (GROUPED, "rows[i + 1] <= grouping.rows.count", "rows[i + 1] - 1 <= grouping.rows.count"),
        (PAGED, "pages[i] < args.blocks", "pages[0] < args.blocks"),
        (PAGED, "step < kStages - 1; ++step) loader", "step < kStages + 1; ++step) loader"),
    ],
    ids=["no rows", "one row", "many groups", "rows in no group", "bad offsets", "a bad page", "a long sequence"],
)
def test_faults_that_the_files_own_call_does_not_reach_are_found(capfd, flags, old, new):
    emit(flags, old, new)
    exit_code, result = checked(capfd)
    assert (exit_code, result["runs"][0]["status"]) == (1, "ok")


@pytest.mark.exhaustive
@pytest.mark.parametrize("flags", [GROUPED, f"{GROUPED} --out-dtype bf16", f"{GROUPED} --dtype s8", PAGED])
def test_unedited_files_pass_those_runs(capfd, flags):
    emit(flags)
    assert checked(capfd)[0] == 0


@pytest.mark.exhaustive
def test_a_sequence_that_reads_the_first_ones_query_is_found(capfd):
    emit("--arch sm_80 --op paged_attn_decode --shape 8 64 16 8 2 128 512", "args.q[seq]", "args.q[0]")
    exit_code, result = checked(capfd)
    assert (exit_code, result["faults"][0]["where"]["ranges"][0]) == (1, [[1, 7]])


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "flags, old, new, statuses",
    [
        (f"{ATTENTION} --set causal=true", "sum == 0 ? 0 :", "sum == 0 ? NAN :", ["ok", "ok", "incorrect"]),
        ("--op rms_norm --shape 19 264", "{out_row_stride}", "{x_row_stride}", ["ok", "incorrect"]),
        ("--op rms_norm --shape 19 264", "args.eps", "0.0f", ["ok", "incorrect"]),
    ],
    ids=["queries that see no key", "another tensor's stride", "a row of zeros"],
)
def test_code_that_only_special_inputs_reach_is_checked(capfd, flags, old, new, statuses):
    emit(f"--arch sm_80 {flags}", old, new)
    exit_code, result = checked(capfd, "--seed 0")
    assert (exit_code, [run["status"] for run in result["runs"]]) == (1, statuses)


def test_a_result_that_passed_through_f16_is_found_with_its_error(capfd):
    emit(HOPPER, "to_output(first)", "through_f16(first)")
    helper = """__device__ float through_f16(float x) {
        asm("{ .reg .b16 h; cvt.rn.f16.f32 h, %0; cvt.f32.f16 %0, h; }" : "+f"(x));
        return x; }\nnamespace {"""
    Path("k.cu").write_text(Path("k.cu").read_text().replace("namespace {", helper, 1))
    exit_code, result = checked(capfd)
    first = result["faults"][0]["where"]["first"]
    assert exit_code == 1 and float(first["allowed"]) < float(first["error"]) < 0.01
    assert f"an error of {first['error']} where {first['allowed']} is allowed" in result["message"]


@pytest.mark.exhaustive
def test_a_loop_that_never_ends_is_a_fault_with_its_line_and_a_slow_run_is_no_verdict(capfd):
    line = emit(HOPPER, KERNEL, f"{KERNEL}  for (volatile unsigned odd = 1; odd != 0; odd = odd + 2) {{}}\n")
    exit_code, result = checked(capfd)
    assert (exit_code, result["faults"][0]["kind"]) == (1, "simulator")
    assert "endless-loop" in result["message"] and f"k.cu:{line}" in result["message"]
    exit_code, result = checked(capfd, "--timeout 0.5")
    assert (exit_code, result["status"]) == (2, "skipped") and "raise --timeout" in result["message"]


@pytest.mark.exhaustive
def test_a_file_too_large_for_the_time_is_not_called_correct(capfd):
    emit(HOPPER.replace("320", "30000000"))
    exit_code, result = checked(capfd)
    assert (exit_code, [run["status"] for run in result["runs"]]) == (2, ["skipped", *["ok"] * 4])
    assert "--timeout " in result["message"] and result["checked_shape"] is None


def test_one_skipped_call_spoils_the_answer_and_a_broken_toolchain_is_no_verdict(capfd, monkeypatch):
    assert ask(capfd, f"check {HOPPER} --shape 30000000 64 128")["exit_code"] == 2

    def fail(*_):
        raise ToolchainError("nvcc was killed")

    monkeypatch.setattr(check, "build_plan", fail)
    answer = ask(capfd, f"check {HOPPER}")
    assert (answer["exit_code"], answer["error"]["kind"]) == (2, "toolchain")


@pytest.mark.exhaustive
def test_some_mutants_are_caught():
    """Of a file that never changes, since some edits of another one might be harmless."""
    verdicts = runpy.run_path(ROOT / "scripts" / "mutate.py")["verdicts"](FOLDER / "0.1.0" / "norm.cu", seed=0)
    found = {str(mutant): verdict for mutant, verdict in itertools.islice(verdicts, 3)}
    assert len(found) == 3 and not {"survived", "unchecked"} & set(found.values()), found
