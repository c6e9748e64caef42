"""Tuned configs on disk: the user's store, and the one that ships with the package."""

import contextlib
import datetime
import functools
import itertools
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import platformdirs

from opengemm.core.fields import from_fields, to_fields, whole_number
from opengemm.core.gpu import Gpu, typical_gpu
from opengemm.core.op import Config, Op, Problem
from opengemm.files import FileTooLarge, locked, read_limited, require_readable_size, write_atomically
from opengemm.messages import note, warn_once

VERSION = 1
SHIPPED = Path(__file__).parent.parent / "configs.json"
_FILE_NAME = "tuned_configs.json"
_KEY_FIELDS = ("op", "problem", "kernel", "revision")

Entry = dict[str, Any]


class _Unreadable(ValueError):
    """The file is not a store."""


class _TooNew(ValueError):
    """The file is a store that a later opengemm wrote."""


def store_at(place: str) -> Path:
    """`place` is the file, or its folder."""
    path = Path(place).expanduser().absolute()
    is_file = os.path.isfile(path) or (path.suffix == ".json" and not os.path.isdir(path))
    return path if is_file else path / _FILE_NAME


def user_store() -> Path:
    if setting := os.environ.get("OPENGEMM_CONFIGS"):
        return store_at(setting)
    local = Path("opengemm-configs")
    return (local.absolute() if os.path.isdir(local) else platformdirs.user_data_path("opengemm")) / _FILE_NAME


def stored_config(op: Op[Any], problem: Problem, gpu: Gpu) -> Config | None:
    """The user's before the shipped; in each, this GPU's before another's of the same architecture and SM count.

    For a GPU known only by its architecture, any SM count will do.
    """
    key, any_count = _key(_identity(op, problem)), gpu == typical_gpu(gpu.arch)
    for path in (user_store(), SHIPPED):
        usable = [entry for entry in _index(path).get(key, []) if any_count or entry.get("sms") == gpu.sms]
        for entry in sorted(usable, key=lambda entry: (entry.get("gpu") != gpu.name, entry.get("sms") != gpu.sms)):
            try:
                return op.kernel_for(problem).parse_config(problem, entry.get("config"))
            except (TypeError, ValueError) as error:
                warn_once(f"ignoring an entry of {path}: {error}. Correct or delete it, or tune that shape again.")
    return None


def make_entry(op: Op[Any], problem: Problem, gpu: Gpu, config: Config, microseconds: float) -> Entry:
    return {
        **_identity(op, problem),
        "gpu": gpu.name,
        "sms": gpu.sms,
        "config": to_fields(config),
        "measured": {"us": round(microseconds, 2), "date": datetime.date.today().isoformat()},
    }


def store_config(op: Op[Any], problem: Problem, gpu: Gpu, config: Config, microseconds: float) -> None:
    """Adds or replaces one entry of the user's store. Raises OSError or ValueError if that cannot be done."""
    store_entries([make_entry(op, problem, gpu, config, microseconds)])


def store_entries(new: Sequence[Entry]) -> None:
    slots = {slot_of(entry) for entry in new}
    with rewriting(user_store()) as entries:
        # Entries that this version cannot use are carried over as they are.
        entries[:] = [*(old for old in entries if slot_of(old) not in slots), *new]


@contextlib.contextmanager
def rewriting(path: Path) -> Iterator[list[Any]]:
    """Gives a store's entries to change in place, while other writers wait."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with locked(path.with_name(f".{path.stem}.lock")):
        try:
            entries = _read(path)
        except FileNotFoundError:
            entries = []
        except _Unreadable:
            _set_aside(path)
            entries = []
        yield entries
        lines = ",\n".join(json.dumps(each) for each in entries)
        data = f'{{"version": {VERSION}, "entries": [\n{lines}\n]}}\n'.encode()
        write_atomically(path, require_readable_size(path, data))


def read_entries(path: Path) -> list[Any]:
    try:
        return _read(path)
    except (_Unreadable, _TooNew) as error:
        raise ValueError(f"{path} cannot be read as a config store: {error}") from None


def slot_of(entry: Any) -> str | None:
    """A store has one entry for each problem and GPU model."""
    return _key(entry) and repr((_key(entry), entry.get("gpu"), entry.get("sms")))


def parse_entry(entry: Any, ops: Mapping[str, Op[Any]]) -> tuple[Op[Any], Problem, Config] | None:
    """None if it is for an operator, kernel or revision that this opengemm lacks. Raises ValueError if it is wrong."""
    if _key(entry) is None:
        raise ValueError("it has no problem")
    op = ops.get(str(entry.get("op")))
    if op is None or (entry.get("kernel"), entry.get("revision")) not in [(k.name, k.revision) for k in op.kernels]:
        return None
    try:
        problem = from_fields(op.problem_type, entry["problem"], "problem")
        config = op.kernel_for(problem).parse_config(problem, entry.get("config"))
        whole_number("sms", entry.get("sms"))
        found = _identity(op, op.in_buckets(problem))
    except (TypeError, NotImplementedError) as error:
        raise ValueError(str(error)) from None
    if _key(entry) != _key(found):
        raise ValueError(f"no call has its problem, which should read {json.dumps(found['problem'])}")
    return op, problem, config


def _identity(op: Op[Any], problem: Problem) -> dict[str, Any]:
    kernel = op.kernel_for(problem)
    return dict(zip(_KEY_FIELDS, (op.name, to_fields(problem), kernel.name, kernel.revision), strict=True))


def _key(entry: Any) -> str | None:
    if not isinstance(entry, dict) or not isinstance(entry.get("problem"), dict):
        return None
    return repr([sorted(entry[name].items()) if name == "problem" else entry.get(name) for name in _KEY_FIELDS])


def _read(path: Path) -> list[Any]:
    data = read_limited(path)
    try:
        # Given bytes, json copes with a byte-order mark and UTF-16.
        document = json.loads(data, parse_float=_number)
    except json.JSONDecodeError as error:
        raise _Unreadable(f"line {error.lineno} is not JSON ({error.msg})") from None
    except (ValueError, RecursionError):
        raise _Unreadable("it is not JSON text") from None
    version = document.get("version") if isinstance(document, dict) else None
    if type(version) is int and version > VERSION:
        raise _TooNew(f"it has format version {version}, and this opengemm reads up to {VERSION}")
    if version != VERSION or not isinstance(document.get("entries"), list):
        raise _Unreadable(f'line 1 should open with {{"version": {VERSION}, "entries": [')
    return list(document["entries"])


def _number(text: str) -> int | float:
    """Some tools write 4096 as 4096.0, and it must still match."""
    value = float(text)
    return int(value) if value.is_integer() else value


def _index(path: Path) -> Mapping[str | None, list[Any]]:
    try:
        status = path.stat()
        return _index_of_revision(path, status.st_ino, status.st_mtime_ns, status.st_size)
    except (FileNotFoundError, NotADirectoryError):
        pass
    except _Unreadable as error:
        warn_once(
            f"the config store {path} is unreadable: {error}. Correct it to use its entries; "
            "otherwise it is set aside, whole, when the next config is stored."
        )
    except (_TooNew, FileTooLarge, OSError) as error:
        warn_once(f"cannot use the config store {path}: {error}. Set OPENGEMM_CONFIGS to another folder.")
    return {}


@functools.lru_cache(maxsize=4)
def _index_of_revision(path: Path, *revision: int) -> Mapping[str | None, list[Any]]:
    index: dict[str | None, list[Any]] = {}
    for entry in _read(path):
        index.setdefault(_key(entry), []).append(entry)
    if None in index:
        warn_once(f"ignoring {len(index[None])} entries of {path} that have no problem. Correct or delete them.")
    return index


def _set_aside(path: Path) -> None:
    names = (path.with_name(f"{path.name}.unreadable-{number}") for number in itertools.count(1))
    aside = next(name for name in names if not name.exists())
    write_atomically(aside, path.read_bytes())
    note(f"the unreadable config store is kept as {aside}")
