"""A private folder for one build. It and the compilers in it end with the build, however that ends."""

import contextlib
import os
import re
import subprocess
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

from opengemm import processes

_PLAIN_PATH = re.compile(r"[\w./+-]+", re.ASCII)
# A process of its own, so that it outlives even kill -9, which it notices as the end of its input.
_JANITOR = """
read -r outcome
while [ "$outcome" != idle ]; do
  outcome=idle
  for process in /proc/[0-9]*; do
    [ "$process/cwd" -ef "$1" ] && kill -9 "${process#/proc/}" && outcome=busy
  done
done
command -p rm -rf -- "$1"
"""


def is_plain(path: str | os.PathLike[str]) -> bool:
    """Whether a shell, ninja and ptxas all take it as it is."""
    return all(_PLAIN_PATH.fullmatch(each) for each in (os.fspath(path), os.path.realpath(path)))


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    folder = _plain_temporary_folder() / f"opengemm-{uuid.uuid4().hex}"
    with processes.forks_held_back():
        janitor = subprocess.Popen(
            ["/bin/sh", "-c", _JANITOR, "opengemm-janitor", folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
    with janitor:
        outcome, owner = b"busy\n", os.getpid()
        try:
            folder.mkdir(0o700)
            yield folder
            outcome = b"idle\n"
        finally:
            if os.getpid() == owner:  # not a forked child, for the folder is still its parent's
                janitor.communicate(outcome)


def _plain_temporary_folder() -> Path:
    """nvcc gives a shell the real path of the folder that it works in."""
    for place in map(os.path.realpath, (tempfile.gettempdir(), "/tmp", "/var/tmp", "/dev/shm")):
        if is_plain(place) and os.access(place, os.W_OK):
            return Path(place)
    raise OSError("set TMPDIR to a writable folder whose path has only letters, digits and . _ + -")
