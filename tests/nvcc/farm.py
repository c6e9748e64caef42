"""`python -m tests.nvcc.farm torchrun RESTARTS ...` runs two ranks of `opengemm tune ...` with a scripted judge."""

import importlib
import os
import signal
import socket
import sys
import time
from pathlib import Path

import torch
import torch.distributed.run

from opengemm.cli import main, requests, tune
from opengemm.ops.registry import OPS
from opengemm.spec.gpu import typical_gpu
from tests.toy import Add

COUNTS, LOSSES = [8, 16, 32, 64, 128], 2


def loopback_store():
    """Left to itself, a TCPStore would listen on every interface. Later ones of this process share this server."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    return torch.distributed.TCPStore(
        "127.0.0.1", port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
    )


def wait_until(is_so):
    while not is_so():
        time.sleep(0.05)


def winners_in(journal):
    return journal.read_text().count('"measured"')


class LoggingJudge:
    """Kills its rank at the last problem, the first times that it comes to it."""

    def __init__(self, op, problem, device):
        self.count, self.log = problem.count, Path(os.environ["JUDGE_LOG"])
        self.ranks = int(os.environ["JUDGE_RANKS"])

    def examine(self, config):
        with open(self.log, "a") as log:
            print(self.count, os.environ["RANK"], file=log)
        # Neither rank may do everything while the other is still starting.
        wait_until(lambda: len({line.split()[1] for line in self.log.read_text().splitlines()}) >= self.ranks)
        times_examined = [line.split()[0] for line in self.log.read_text().splitlines()].count(str(self.count))
        if self.count == COUNTS[-1] and times_examined <= LOSSES:
            wait_until(lambda: max(map(winners_in, self.log.parent.glob("*/*/.sweep-*"))) == len(COUNTS) - 1)
            os.kill(os.getppid(), signal.SIGKILL)  # the rank whose worker this is
            time.sleep(60)
        return 1.0

    def playoff(self, configs):
        return [float(self.count)]


def run_two_ranks(restarts, *program):
    store = loopback_store()
    flags = f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {store.port} --max-restarts {restarts}"
    torch.distributed.run.main([*flags.split(), *program])


if __name__ == "__main__":
    role, *words = sys.argv[1:]
    if role == "torchrun":
        run_two_ranks(words[0], "-m", "tests.nvcc.farm", "rank", *words[1:])
    else:
        # As if each had a machine of its own, with no shared disk.
        os.environ["OPENGEMM_CONFIGS"] += f"/{os.environ['RANK']}"
        OPS["add"], Add.dtypes = Add(), ("f32",)
        tune.GpuJudge = importlib.import_module(__spec__.name).LoggingJudge  # under a name that a worker can import
        requests.required_gpu = lambda *_: (torch.device("cpu"), typical_gpu("sm_90a"))
        sys.exit(main(["tune", "--op", "add", *words]))
