"""A process for code that may hang or crash, such as a kernel that nobody has run yet."""

import contextlib
import ctypes
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any

import torch

from opengemm import processes

SETUP_SECONDS = 300  # starting torch, compiling, drawing inputs and computing the reference
_PR_SET_PDEATHSIG, _STDERR = 1, 2
# Not multiprocessing's spawn, which would run the caller's script again.
_PROGRAM = f"import sys; sys.path[:] = sys.argv[3:]; from {__name__} import serve; serve(*sys.argv[1:3])"


class WorkerLost(RuntimeError):
    """The worker gave no answer, and has been ended."""


class WorkerHung(WorkerLost):
    """It ran out of time."""


class WorkerCrashed(WorkerLost):
    def __init__(self, exit_code: int | None) -> None:
        super().__init__("it crashed its process")
        self.cause = signal.strsignal(-exit_code) if exit_code and exit_code < 0 else f"exit code {exit_code}"


class WorkerKilled(WorkerCrashed):
    """By SIGKILL, which is how the system ends a process when memory runs out."""


class WorkerRaised(WorkerLost):
    def __init__(self, error: Exception) -> None:
        super().__init__(f"{type(error).__name__}: {error}")
        self.error = error


class Worker:
    """Holds one object in a process of its own, and calls its methods."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def is_running(self) -> bool:
        return self._process is not None

    def hold(self, make: Callable[..., object], *arguments: Any) -> None:
        """Replaces the object, in a new process if the last was lost."""
        if self._process is None:
            with processes.forks_held_back():
                self._pipe, far_end = Pipe()
                with far_end:
                    self._process = self._start(far_end.fileno())
        self._exchange(make, arguments, SETUP_SECONDS)

    def ask(self, method: str, *arguments: Any, seconds: float | None) -> Any:
        return self._exchange(method, arguments, seconds)

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._pipe.close()
        self._process = None

    def _start(self, descriptor: int) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-c", _PROGRAM, str(descriptor), str(self._device), *map(str, sys.path)]
        # What a kernel prints must not land in this process's JSON.
        return subprocess.Popen(command, stdout=_STDERR, pass_fds=[descriptor])

    def _exchange(self, request: object, arguments: tuple[Any, ...], seconds: float | None) -> Any:
        process, loss = self._process, WorkerLost("it is not running")
        if process is not None:
            try:
                self._pipe.send((request, arguments))
                if self._pipe.poll(seconds):
                    error, answer = self._pipe.recv()
                    if error is None:
                        return answer
                    loss = WorkerRaised(error)
                else:
                    loss = WorkerHung(f"it hung for {seconds:g} s")
            except (EOFError, OSError):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(5)
                loss = (WorkerKilled if process.returncode == -signal.SIGKILL else WorkerCrashed)(process.returncode)
        self.close()  # after a fault, the CUDA context is unusable
        raise loss


def serve(descriptor: str, device_name: str) -> None:
    pipe, device = Connection(int(descriptor)), torch.device(device_name)
    os.set_inheritable(pipe.fileno(), False)  # or a compiler that outlives a crash would hide it
    # A worker stuck in a kernel must not outlive a killed parent. Ctrl-C is the parent's to handle.
    libc = ctypes.CDLL(None)
    libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    held = None
    with contextlib.suppress(EOFError):
        while True:
            request, arguments = pipe.recv()
            reply: tuple[Exception | None, Any] = None, None
            try:
                if isinstance(request, str):
                    reply = None, getattr(held, request)(*arguments)
                else:
                    held = None  # frees the last one's tensors first
                    held = request(*arguments)
            except Exception as error:
                reply = _sendable(error), None
            libc.fflush(None)  # the process ends by being killed
            pipe.send(reply)


def _sendable(error: Exception) -> Exception:
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
    return error
