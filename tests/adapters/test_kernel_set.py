"""kernel-set's functions and calling conventions."""

import inspect

import pytest
import torch

from opengemm.compat import kernel_set as ks
from tests.adapters.kernel_set_uses import USES
from tests.cases import name_of
from tests.sampling import sampled

MODULES = "activation attention elementwise embedding gemm loss moe norm optimizer quant rope sampling"


def functions_of(module):
    return {
        name: each
        for name, each in vars(module).items()
        if inspect.isfunction(each) and each.__module__ == module.__name__ and name[0] != "_"
    }


@pytest.mark.parametrize("use", sampled(USES), ids=name_of)
def test_with_tensors_and_with_addresses(device, use):
    use.check(use.run(ks, device))
    use.check(use.run(ks, device, as_addresses=True))


def test_every_function_has_a_use():
    offered = {f"{module}.{name}" for module in MODULES.split() for name in functions_of(getattr(ks, module))}
    elsewhere = {name for name in offered if "gemm" in name} | {"optimizer.global_grad_norm"}
    assert offered - elsewhere == {use.function for use in USES}


def test_global_grad_norm(device):
    grads, norm = (
        [torch.full((9,), 1.0, device=device), torch.full((2, 2), -2.0, device=device)],
        torch.ones(1, device=device),
    )
    assert ks.optimizer.global_grad_norm(norm, grads).item() == 5
    ks.optimizer.global_grad_norm(norm, [grad.data_ptr() for grad in grads], [4, 3], ks.DType.F32)
    assert norm.item() == 4
    with pytest.raises(ValueError, match="sizes must be given"):
        ks.optimizer.global_grad_norm(norm, [grads[0].data_ptr()])


def test_sizes_may_cover_part_of_a_tensor_or_none_of_it(device):
    x, out = torch.tensor([torch.nan, -1, 2, 3], device=device), torch.full((4,), 7.0, device=device)
    assert ks.activation.relu(out, x, n=3).tolist() == [0, 0, 2, 7]
    assert ks.elementwise.add(0, 0, 0, n=0, dtype=ks.DType.F32) == 0
    assert ks.elementwise.add(out[:0], x[:0], x[:0]).numel() == 0


def test_a_target_that_is_no_column_has_a_logit_of_zero(device):
    logits, losses = torch.ones(1, 8, device=device), torch.zeros(1, device=device)
    ks.loss.cross_entropy(losses, logits, logits, torch.tensor([8], device=device), 1, 8)
    torch.testing.assert_close(losses.cpu(), torch.tensor([8.0]).log() + 1)
    torch.testing.assert_close(logits.cpu(), torch.full((1, 8), 1 / 8))


def test_errors_have_kernel_sets_types(device):
    x, out = torch.ones(4, 8, device=device), torch.zeros(4, 8, device=device)
    for kind, message, call in (
        (ValueError, "not contiguous", lambda: ks.elementwise.add(out, x, x.T)),
        (ValueError, "n must be given", lambda: ks.activation.silu(out.data_ptr(), x.data_ptr())),
        (ValueError, "rows must be given", lambda: ks.norm.rms_norm(out, x[0], x[0])),
        (TypeError, "x must be a tensor, an address", lambda: ks.elementwise.scale(out, [1.0], 2)),
        (TypeError, "stream must be", lambda: ks.activation.silu(out, x, stream="mine")),
        (ks.KernelSetError, "INVALID_ARGUMENT: input is a null", lambda: ks.activation.silu(out, 0)),
        (ks.KernelSetError, "INVALID_ARGUMENT: input has 32", lambda: ks.sampling.softmax(out, x, 5, 8)),
        (ks.KernelSetError, "INVALID_ARGUMENT: eps", lambda: ks.norm.rms_norm(out, x, x[0], eps=-1)),
        (ks.KernelSetError, "UNSUPPORTED_DTYPE", lambda: ks.elementwise.add(out, x, x.half())),
        (ks.KernelSetError, "UNSUPPORTED_DTYPE", lambda: ks.sampling.argmax(out, x, 4, 8)),
        (ks.KernelSetError, "PER_TENSOR or PER_TOKEN", lambda: ks.quant.quantize_int8(out, out, x, 4, 8, mode=2)),
    ):
        with pytest.raises(kind, match=message):
            call()
    assert not out.any()


def test_a_cpu_tensor_is_refused_outside_the_simulator():
    with pytest.raises(ValueError, match=r"out is on cpu; use out\.cuda\(\)"):
        ks.activation.relu(torch.ones(4), torch.ones(4))


def test_a_program_with_no_tensors_on_the_device(device):
    runtime, host = ks.runtime, torch.arange(8.0)
    x, y = runtime.malloc_device(32), runtime.malloc_device(32)
    with ks.Stream() as stream:
        runtime.memcpy(x, host.data_ptr(), 32, ks.MemcpyKind.HOST_TO_DEVICE, stream)
        runtime.memset_device(y, 0, 32, stream.handle)
        ks.elementwise.scale(y, x, 2.0, n=6, dtype=ks.DType.F32, stream=stream)
        runtime.memcpy(host.data_ptr(), y, 32, ks.MemcpyKind.DEVICE_TO_HOST, stream)
        stream.synchronize()
        handle = int(stream)
    assert host.tolist() == [0, 2, 4, 6, 8, 10, 0, 0]
    with pytest.raises(ks.KernelSetError, match="dst has fewer than 33 bytes"):
        runtime.memset_device(y, 0, 33)
    runtime.free_device(x), runtime.free_device(y)
    with pytest.raises(ks.KernelSetError, match="no live address"):
        runtime.free_device(x)
    with pytest.raises(ks.KernelSetError, match="no live stream"):
        runtime.stream_destroy(handle)


def test_queries(device):
    properties = ks.get_device_properties(ks.get_device())
    assert (properties.compute_capability, properties.supports_fp8) == (
        ("9.0", True) if device.type == "cuda" else ("8.0", False)
    )
    assert [ks.dtype_size_bits(kind) for kind in (ks.DType.BF16, ks.DType.I4, 99)] == [16, 4, 0]
    assert [ks.dtype_name(kind) for kind in (ks.DType.F8E4M3, 99)] == ["f8e4m3", "unknown"]
    assert ks.ks_to_torch_dtype(ks.dtype_to_ks(torch.int8)) == torch.int8
    with pytest.raises(ks.KernelSetError, match="there is no device"):
        ks.set_device(ks.device_count())
