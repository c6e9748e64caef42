"""Loading a file, calling it, and the stand-in CUDA runtime."""

import ctypes
import multiprocessing
import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from opengemm import sim
from opengemm.build.compiler import BuildError
from opengemm.build.toolchain import find_toolchain
from opengemm.sim.host import build
from opengemm.sim.host.grid import Grid
from opengemm.sim.host.library import load_source
from tests.probes.formats import aligned
from tests.sim.faults import Kernel

KERNEL = Kernel("host.cu", "sm_100a")
GIVEN = np.arange(200, dtype=np.float32)


def fresh(**settings):
    return load_source(KERNEL.source, sim.Settings(**settings))


def address_of(array):
    return ctypes.c_void_p(array.ctypes.data)


def test_functions_are_found_as_in_ctypes():
    library = fresh()
    assert library["sm_count"]() == library.sm_count() == 4
    assert getattr(library, "absent", None) is None
    with pytest.raises(AttributeError, match="exports no function absent"):
        library["absent"]
    library.scale_on_device.argtypes, library.scale_on_device.restype = [ctypes.c_float], ctypes.c_float
    assert library.scale_on_device(1.25) == 2.5
    library.cudaGetErrorString.restype = ctypes.c_char_p
    assert library.cudaGetErrorString(1) == b"invalid argument"


@pytest.mark.parametrize("pointer", [None, ctypes.c_void_p, ctypes.POINTER(ctypes.c_float)])
def test_tensors_and_arrays_are_pointers(pointer):
    scale, out = fresh().scale, torch.zeros(200)
    scale.argtypes = pointer and [pointer, pointer, ctypes.c_int]
    assert scale(GIVEN, out, 200) == 0
    assert out.tolist() == (2 * GIVEN).tolist()


def test_a_view_is_bounded_by_its_own_extent():
    whole = torch.zeros(200)
    with pytest.raises(sim.SimulationError, match="offset 400 of argument 2 of scale, which has 400 bytes"):
        KERNEL.load().scale(GIVEN, whole[50:150], 101)
    assert not whole[150:].any()


def test_views_may_overlap():
    data = GIVEN.copy()
    assert KERNEL.load().scale(data[:150], data[100:], 50) == 0
    assert data[100:150].tolist() == (2 * GIVEN[:50]).tolist()


def test_arrays_that_a_kernel_cannot_use_are_refused():
    with pytest.raises(ValueError, match="argument 2 of scale is on meta"):
        KERNEL.load().scale(GIVEN, torch.empty(200, device="meta"), 200)
    with pytest.raises(sim.SimulationError, match="read-only"):
        KERNEL.load().scale(GIVEN, np.frombuffer(bytes(800), np.float32), 200)


def test_raw_addresses_are_legal_only_while_named_and_only_in_that_thread():
    library, out = KERNEL.load(), np.zeros(200, np.float32)

    def call():
        return library.scale(address_of(GIVEN), address_of(out), 200)

    with library.buffers({"x": (GIVEN.ctypes.data, 800), "y": (out.ctypes.data, 800)}):
        assert call() == 0 and out[199] == 398
        with ThreadPoolExecutor() as pool, pytest.raises(sim.SimulationError, match="in no buffer"):
            pool.submit(call).result()
    with pytest.raises(sim.SimulationError, match="in no buffer"):
        call()


@pytest.mark.parametrize("address", [8, 2**47, 2**64 - 4])
def test_a_wild_address_is_a_fault_and_the_library_lives_on(address):
    out = np.zeros(200, np.float32)
    with pytest.raises(sim.SimulationError, match="out-of-bounds"):
        KERNEL.load().scale(ctypes.c_void_p(address), out, 200)
    assert KERNEL.load().scale(GIVEN, out, 200) == 0


def test_bad_buffers_are_refused():
    with pytest.raises(ValueError, match="poison names"), KERNEL.load().buffers({"a": (64, 4)}, poison=["b"]):
        pass
    with pytest.raises(ValueError, match="cannot have 4 bytes at address 0x0"), KERNEL.load().buffers({"a": (0, 4)}):
        pass


@pytest.mark.parametrize("own_memory", [False, True])
@pytest.mark.parametrize(("written", "clears"), [(200, 0), (199, 1), (199, 0)])
def test_a_workspace_starts_out_as_poison(own_memory, written, clears):
    library, out, workspace = KERNEL.load(), np.zeros(200, np.float32), np.zeros(200, np.float32)
    arguments = (GIVEN, out, 200, written, None if own_memory else address_of(workspace), clears, 0)
    with library.buffers({"workspace": (workspace.ctypes.data, 800)}, poison=["workspace"]):
        if written < 200 and not clears:
            name = "a cudaMalloc buffer" if own_memory else "workspace"
            with pytest.raises(sim.SimulationError, match=f"poison.* {name} that nothing wrote, read at host.cu"):
                library.scale_twice(*arguments)
        else:
            assert library.scale_twice(*arguments) == 0
            assert out.tolist() == [4 * i * (i < written) for i in range(200)]


def test_freed_memory_is_out_of_bounds():
    with pytest.raises(sim.SimulationError, match="out-of-bounds"):
        KERNEL.load().scale_twice(GIVEN, np.zeros(200, np.float32), 200, 200, None, 0, 1)


def test_each_load_has_its_own_state_and_none_compiles_again(monkeypatch):
    first, out = fresh(sms=3), np.zeros(1, np.float32)
    monkeypatch.setattr(build, "run_nvcc", lambda *arguments: pytest.fail("compiled again"))
    second = fresh(sms=None, seed=5, completion="late")
    assert (first.sm_count(), second.sm_count()) == (3, 148)
    assert first.set_offset(ctypes.c_float(7)) == 0
    assert first.scale(GIVEN, out, 1) == 0 and out[0] == 7
    assert second.scale(GIVEN, out, 1) == 0 and out[0] == 0


def test_the_real_runtime_in_the_same_process_is_not_called():
    real = ctypes.CDLL(str(find_toolchain("sm_100a").runtime), mode=os.RTLD_GLOBAL)
    library = fresh(sms=7)
    assert library.sm_count() == 7
    assert ctypes.cast(ctypes.CDLL(None).cudaGetDevice, ctypes.c_void_p).value == (
        ctypes.cast(real.cudaGetDevice, ctypes.c_void_p).value
    )


def test_the_seed_decides_the_schedule():
    def order(seed):
        out = np.zeros(16, np.int32)
        assert fresh(seed=seed).record_order(np.zeros(1, np.uint32), out) == 0
        return out.tolist()

    assert order(1) == order(1) != order(2)
    assert sorted(order(1)) == list(range(16))


def test_queries():
    answers = np.zeros(5, np.int32)
    assert fresh(sms=6).ask(answers, 40_000, 2) == 0
    assert answers.tolist() == [100, 1, 256, 5, 15]
    assert fresh().ask(answers, 0, 16) == 912  # cudaErrorInvalidClusterSize: asking is no fault


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((0, 32, 1, 0, 0, 0), r"the grid is \(0, 1, 1\)"),
        ((1, 288, 1, 0, 0, 0), "takes 1 to 256 threads"),
        ((3, 32, 2, 0, 0, 0), "not a multiple of the cluster"),
        ((16, 32, 16, 0, 0, 0), "a cluster of 16 CTAs"),
        ((1, 32, 1, 49153, 0, 0), "49153 bytes of dynamic shared memory exceed"),
        ((1, 32, 1, 0, 232449, 0), "exceed the 232448"),
    ],
)
def test_an_illegal_launch_is_raised_although_the_launcher_exits_on_errors(arguments, words):
    with pytest.raises(sim.SimulationError, match=f"launch: .*{words}"):
        fresh().launch(*arguments)


def test_the_largest_legal_launch():
    assert fresh().launch(16, 256, 16, 232448, 232448, 1) == 0


def make_map(data_type=9, sizes=(256, 8), strides=(512,), box=(64, 8), swizzle=3, offset=0, fill=0):
    arrays = np.array(sizes, np.uint64), np.array([*strides, 0], np.uint64), np.array(box, np.uint32)
    return KERNEL.load().make_map(data_type, len(sizes), aligned(GIVEN), offset, *arrays, swizzle, fill)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"offset": 8}, "address .* multiple of 16"),
        ({"strides": (520,)}, "each stride"),
        ({"strides": (2**40,)}, "each stride"),
        ({"sizes": (256, 0)}, "each size"),
        ({"box": (64, 257)}, "each side"),
        ({"box": (4, 8), "swizzle": 0}, "multiple of 16 bytes, not 8"),
        ({"box": (128, 8)}, "more than the swizzle's 128"),
        ({"sizes": (8,) * 6, "strides": (16,) * 5, "box": (8,) * 6}, "rank"),
        ({"data_type": 1, "fill": 1}, "no NaN"),
        ({"data_type": 16}, "no data type 16"),
        ({"data_type": 15, "box": (128, 8), "sizes": (192, 8)}, "multiple of 128"),
        ({"data_type": 15}, "inner box of 128"),
        ({"data_type": 14, "box": (128, 8), "offset": 16}, "multiple of 32"),
        ({"data_type": 13, "sizes": (255, 8)}, "even inner size"),
    ],
)
def test_an_illegal_tensor_map(changes, words):
    assert make_map() == 0
    with pytest.raises(sim.SimulationError, match=f"descriptor: cuTensorMapEncodeTiled would fail: .*{words}"):
        make_map(**changes)


def test_an_unknown_call_is_named():
    with pytest.raises(sim.UnsupportedError, match="cudaGraphCreate") as caught:
        KERNEL.load().make_graph()
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_load_takes_flags_and_sees_edits_in_include_folders(tmp_path):
    path, folder, out = KERNEL.source.write_to(tmp_path), tmp_path / "with space", np.zeros(2, np.float32)
    folder.mkdir()
    for factor in (3, 5):
        (folder / "factor.h").write_text(f"#define FACTOR {factor}\n")
        library = sim.load(path, "sm_90a", flags=["-include", "factor.h"], include=[folder], sms=2)
        assert library.scale(GIVEN, out, 2) == 0
        assert (out[1], library.sm_count()) == (factor, 2)


def test_bad_input_to_load(tmp_path):
    path = tmp_path / "broken.cu"
    path.write_text("not a program\n")
    for error, words, arch, options in [
        (ValueError, "runs sm_80, .* not 'sm_75'", "sm_75", {}),
        (ValueError, "completion must be", "sm_90a", {"completion": "soon"}),
        (ValueError, "sms must be", "sm_90a", {"sms": 0}),
        (ValueError, "work_limit must be", "sm_90a", {"work_limit": 0}),
        (ValueError, "seed must be", "sm_90a", {"seed": None}),
        (TypeError, "speed", "sm_90a", {"speed": 2}),
        (TypeError, "must each be a list", "sm_90a", {"flags": "-O1"}),
        (ValueError, "does not exist", "sm_90a", {"include": [tmp_path / "absent"]}),
        (BuildError, "broken.cu", "sm_90a", {}),
    ]:
        with pytest.raises(error, match=words):
            sim.load(path, arch, **options)
    with pytest.raises(FileNotFoundError):
        sim.load(tmp_path / "absent.cu", "sm_90a")


def test_load_is_strict(tmp_path):
    path = tmp_path / "early.cu"
    path.write_text("""
        __global__ void write(int* out) { *out = 1; }
        extern "C" int overlapping(int* out) {
          cudaLaunchAttribute overlap{cudaLaunchAttributeProgrammaticStreamSerialization};
          overlap.val.programmaticStreamSerializationAllowed = 1;
          const cudaLaunchConfig_t config{1, 1, 0, nullptr, &overlap, 1};
          return cudaLaunchKernelEx(&config, write, out);
        }""")
    out = np.zeros(1, np.int32)
    with pytest.raises(sim.SimulationError, match="before griddepcontrol"):
        sim.load(path, "sm_90a").overlapping(out)
    assert sim.load(path, "sm_90a", strict=False).overlapping(out) == 0 and out[0] == 1


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_while_another_thread_simulates_can_simulate(monkeypatch):
    library, out, parent = fresh(), np.zeros(200, np.float32), os.getpid()
    inside, forked, run = threading.Event(), threading.Event(), Grid.run

    def run_after_the_fork(*arguments):
        if os.getpid() == parent:
            inside.set()
            forked.wait()
        run(*arguments)

    monkeypatch.setattr(Grid, "run", run_after_the_fork)
    with ThreadPoolExecutor() as pool:
        call = pool.submit(library.scale, GIVEN, out, 200)
        inside.wait()
        child = multiprocessing.get_context("fork").Process(
            target=lambda: os._exit(library.scale(GIVEN, out, 200) or int(out[199] != 398)), daemon=True
        )
        child.start()
        forked.set()
        child.join(60)
        assert child.exitcode == 0 and call.result() == 0
