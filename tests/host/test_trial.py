"""The check that guards the tuner must itself be able to fail."""

import pytest
import torch

from opengemm.ops.edge_cases import edge_calls
from opengemm.ops.gemm.op import GEMM
from opengemm.ops.registry import OPS
from opengemm.verify.trial import Trial

CALL = GEMM.call_for("sm_90a", "bf16", (20, 24, 64))


def multiply(tensors, rows=slice(None)):
    tensors["out"][rows] = (tensors["a"].float() @ tensors["b"].float().T)[rows]


def overrun(tensors):
    multiply(tensors)
    tensors["out"].as_strided((1,), (1,), tensors["out"].storage_offset() + 20 * 24).zero_()


def change_input(tensors):
    multiply(tensors)
    tensors["b"][3, 3] += 1


def miss_by_a_little(tensors):
    multiply(tensors)
    tensors["out"][7, 9] += 0.05


@pytest.mark.parametrize(
    "flawed, message",
    [
        (
            lambda tensors: multiply(tensors, slice(15)),
            "120 of 480 elements of out are wrong; the first, [15, 0], is nan",
        ),
        (miss_by_a_little, "1 of 480 elements of out are wrong; the first, [7, 9]"),
        (overrun, "it wrote outside out"),
        (change_input, "it changed the input b"),
    ],
)
def test_a_flaw_is_caught_after_a_right_run_and_spoils_no_later_one(flawed, message):
    trial = Trial(GEMM, CALL, torch.device("cpu"))
    assert trial.fault_of(multiply) is None
    assert message in trial.fault_of(flawed)
    assert trial.fault_of(multiply) is None


def test_wrong_elements_are_placed_by_rows_columns_and_tiles():
    def spoil(tensors):
        multiply(tensors, slice(19))
        tensors["out"][19, :16] = (tensors["a"][19].float() @ tensors["b"].float().T)[:16]
        tensors["out"][3::8, 17:19] += 1

    (fault,) = Trial(GEMM, CALL, torch.device("cpu")).faults_of(spoil, tile=(8, 16))
    assert (fault.where["count"], fault.where["ranges"]) == (12, [[[3, 3], [11, 11], [19, 19]], [[16, 23]]])
    assert fault.where["tiles"]["indices"] == [[0, 1], [1, 1], [2, 1]]
    assert "rows 3, 11, 19 and columns 16-23. That is 3 of the 6 tiles of 8x16" in fault.message
    assert "within a tile, rows 3 and columns 0-7" in fault.message


def test_elements_that_were_left_out_are_told_from_wrong_ones():
    (fault,) = Trial(GEMM, CALL, torch.device("cpu")).faults_of(lambda tensors: multiply(tensors, slice(15)))
    assert fault.message.endswith("rows 15-19 and all columns. 120 of them were never written")


@pytest.mark.parametrize("k", [64, 4096])
@pytest.mark.parametrize("out, narrow", [("f32", torch.float16), ("f16", torch.bfloat16), ("bf16", None)])
def test_the_tolerance_takes_sums_that_are_truncated_and_none_that_were_narrowed(k, out, narrow):
    def as_tensor_cores_do(tensors, kept=torch.float32):
        total = torch.zeros(64, 64)
        for a, b in zip(tensors["a"].double().split(16, 1), tensors["b"].double().split(16, 1), strict=True):
            exact = total + a @ b.T
            total = (exact.view(torch.int64) & -(2**29)).view(torch.float64).to(kept)
        return total

    trial = Trial(GEMM, GEMM.call_for("sm_90a", "bf16", (64, 64, k), out_dtype=out), torch.device("cpu"))
    assert trial.fault_of(as_tensor_cores_do) is None
    assert "is allowed" in trial.fault_of(lambda tensors: as_tensor_cores_do(tensors, torch.float16))
    if narrow:
        assert "is allowed" in trial.fault_of(lambda tensors: as_tensor_cores_do(tensors).to(narrow))


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_every_operator_has_a_second_size_for_its_general_entry(op):
    shape = tuple(op.sizes.values()) if hasattr(op, "sizes") else (4096, 256, 256, 4)[: len(op.size_names)]
    call = op.call_for("sm_90a", "bf16" if "bf16" in op.dtypes else op.dtypes[0], shape)
    other = edge_calls(op, call)[0]
    assert other.problem == call.problem and other.sizes != call.sizes and op.has_work(other)
    assert sum(layout.numel for layout in op.layouts(other).values()) < 2**25


def test_a_nan_that_is_due_must_be_written():
    trial = Trial(GEMM, CALL, torch.device("cpu"), reference=lambda _, outputs: {"out": outputs["out"] * torch.nan})
    assert trial.fault_of(lambda tensors: tensors["out"].fill_(torch.nan)) is None
    assert "are wrong" in trial.fault_of(lambda tensors: tensors["out"].fill_(0))
    assert "never written" in trial.fault_of(lambda tensors: None)
