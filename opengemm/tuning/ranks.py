"""How the ranks of a `torchrun` job share out tasks: through torch.distributed's key-value store.

A collective would hang when a rank is lost, and make the quick wait for the slow. Here a rank claims one task at a
time, and keeps the claim only while its heart beats. The store may outlive a restart, and so do the results in it.
"""

import contextlib
import datetime
import itertools
import json
import os
import threading
import time
import uuid
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch.distributed

from opengemm.messages import note

LEASE_SECONDS = 60.0  # a rank that is silent for this long is taken for lost
POLL_SECONDS = 0.25
_CONNECT_TIME = datetime.timedelta(minutes=10)
_LEFT = "left"

_boards = itertools.count()


class Rank(NamedTuple):
    number: int
    total: int
    local_number: int  # on this machine
    local_total: int


def current_rank() -> Rank | None:
    """None unless a launcher started this process as one of several."""
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    texts = [os.environ.get(name, default) for name, default in zip(names, ("0", "1", "0", "1"), strict=True)]
    if "RANK" not in os.environ or "MASTER_ADDR" not in os.environ:
        return None
    if not all(text.isdecimal() for text in texts) or int(texts[0]) >= int(texts[1]):
        raise ValueError(f"{', '.join(names)} should be as torchrun sets them, and are {', '.join(texts)}")
    rank = Rank(*map(int, texts))
    return rank if rank.total > 1 else None


class Board:
    """Who is working on which task, and the results so far."""

    def __init__(self, rank: Rank) -> None:
        if not torch.distributed.is_available():
            raise RuntimeError("this torch was built without torch.distributed, so run without torchrun")
        if rank.number == 0:
            note(f"sharing the work among {rank.total} ranks, which meet at {os.environ['MASTER_ADDR']}")
        store, _, _ = next(torch.distributed.rendezvous("env://", timeout=_CONNECT_TIME))
        self._store = torch.distributed.PrefixStore(f"opengemm/{next(_boards)}", store)
        self._rank, self._name = rank, f"{rank.number}:{uuid.uuid4().hex}"  # a restarted rank has another name
        self._last_beats: dict[int, tuple[str | None, float]] = {}

    def agree(self, work: str) -> str:
        """What the first rank to come said that the work is."""
        return self._store.compare_set("work", "", work).decode()

    @contextlib.contextmanager
    def attending(self) -> Iterator[None]:
        """Starts once every rank has come or is lost. Rank 0 may be the store's host, so it leaves last."""
        stop = threading.Event()

        def beat() -> None:
            with contextlib.suppress(RuntimeError):  # the main thread meets the same lost store, and says so
                for count in itertools.count():
                    self._store.set(f"beat/{self._rank.number}", f"{self._name} {count}")
                    if stop.wait(min(LEASE_SECONDS / 10, 1)):
                        return self._store.set(f"beat/{self._rank.number}", f"{self._name} {_LEFT}")

        heart = threading.Thread(target=beat, name="opengemm-heartbeat", daemon=True)
        heart.start()
        others = [number for number in range(self._rank.total) if number != self._rank.number]
        try:
            while [number for number in others if not self._is_gone(number) and self._get(f"beat/{number}") is None]:
                time.sleep(POLL_SECONDS)
            yield
            while self._rank.number == 0 and [number for number in others if not self._is_gone(number)]:
                time.sleep(POLL_SECONDS)
        finally:
            stop.set()
            heart.join(LEASE_SECONDS)

    def claim(self, task: int) -> bool:
        """Takes it if nobody has, or if its holder is lost."""
        key = f"claim/{task}"
        holder = self._store.compare_set(key, "", self._name).decode()
        if holder != self._name:
            number = int(holder.partition(":")[0])
            beat = self._get(f"beat/{number}")
            if (beat and beat.split()[0] != holder) or self._is_gone(number):
                holder = self._store.compare_set(key, holder, self._name).decode()
        return holder == self._name

    def publish(self, task: int, result: Any) -> None:
        """The first result stands, so that all ranks see the same one."""
        self._store.compare_set(f"result/{task}", "", json.dumps(result))

    def result(self, task: int) -> Any:
        return json.loads(self._get(f"result/{task}") or "null")

    def _is_gone(self, number: int) -> bool:
        """Judged by this machine's clock alone."""
        beat, now = self._get(f"beat/{number}"), time.monotonic()
        if number not in self._last_beats or self._last_beats[number][0] != beat:
            self._last_beats[number] = beat, now
        return (beat or "").endswith(_LEFT) or now - self._last_beats[number][1] > LEASE_SECONDS

    def _get(self, key: str) -> str | None:
        return self._store.get(key).decode() if self._store.check([key]) else None
