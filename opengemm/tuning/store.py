"""Tuned configs on disk: the user's store, and the one that ships with the package."""

import contextlib
import datetime
import functools
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import platformdirs

from opengemm.files.json_files import NotJson, plain_number, read_json, require_readable_json
from opengemm.files.locks import guarded
from opengemm.files.reading import FileTooLarge
from opengemm.files.writing import keep_copy, write_guarded
from opengemm.messages import note, warn_once
from opengemm.spec.fields import from_fields, to_fields, whole_number
from opengemm.spec.gpu import Gpu, typical_gpu
from opengemm.spec.kernel import Config
from opengemm.spec.op import Op
from opengemm.spec.problem import Problem

VERSION = 1
MOST_ENTRIES = 250_000
SHIPPED = Path(__file__).parent.parent / "configs.json"
_FILE_NAME = "tuned_configs.json"
_ENTRY_FIELDS = ("op", "problem", "kernel", "revision", "gpu", "sms", "config", "measured")
_MEASURED_FIELDS = ("us", "date")

Entry = dict[str, Any]
Store = dict[str, Any]  # the version, the entries, and any other fields that the file has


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


def stored_config(op: Op[Any], problem: Problem, gpu: Gpu, timed: bool = True) -> Config | None:
    """The user's before the shipped; in each, this GPU's before another's of the same architecture and SM count.

    For a GPU known only by its architecture, any SM count will do. Without `timed`, those of the user's entries
    that a tuner chose are passed over.
    """
    key, any_count = _key(_identity(op, problem)), gpu == typical_gpu(gpu.arch)
    for path in (user_store(), SHIPPED):
        usable = [entry for entry in _index(path).get(key, []) if any_count or entry.get("sms") == gpu.sms]
        if not timed and path != SHIPPED:
            usable = [entry for entry in usable if "measured" not in entry]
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
    by_slot = {slot_of(entry): entry for entry in new}
    with rewriting(user_store()) as store:
        others = []  # those that this version cannot use are among them
        for old in store["entries"]:
            if (slot := slot_of(old)) in by_slot:
                by_slot[slot] = replacing(old, by_slot[slot])
            else:
                others.append(old)
        store["entries"] = [*others, *by_slot.values()]


def replacing(old: Entry, new: Entry) -> Entry:
    """`new`, with the fields of `old` that are not ours."""
    entry = {**new, **_foreign(old, (*_ENTRY_FIELDS, *new))}
    if isinstance(new.get("measured"), dict):
        entry["measured"] = {**_foreign(old.get("measured"), _MEASURED_FIELDS), **new["measured"]}
    return entry


def _foreign(fields: Any, ours: Sequence[str]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in ours} if isinstance(fields, dict) else {}


@contextlib.contextmanager
def rewriting(path: Path) -> Iterator[Store]:
    """Gives a store to change in place, while other writers wait."""
    path.resolve().parent.mkdir(parents=True, exist_ok=True)
    with guarded(path):
        store: Store = {"version": VERSION, "entries": []}
        try:
            store = _read(path)
        except FileNotFoundError:
            pass
        except _Unreadable:
            note(f"the unreadable config store is kept as {keep_copy(path, 'unreadable')}")
        yield store
        require_room(path, len(store["entries"]))
        head = json.dumps({name: value for name, value in store.items() if name != "entries"}).removesuffix("}")
        lines = ",\n".join(map(json.dumps, store["entries"]))
        write_guarded(path, require_readable_json(path, f'{head}, "entries": [\n{lines}\n]}}\n'.encode()))


def require_room(path: Path, entries: int) -> None:
    if entries > MOST_ENTRIES:
        raise FileTooLarge(f"{entries:,} entries in {path} are beyond the {MOST_ENTRIES:,} that a store may have")


def read_store(path: Path) -> Store:
    try:
        return _read(path)
    except (_Unreadable, _TooNew) as error:
        raise ValueError(f"{path} cannot be read as a config store: {error}") from None


def read_entries(path: Path) -> list[Any]:
    entries: list[Any] = read_store(path)["entries"]
    return entries


def slot_of(entry: Any) -> str | None:
    """A store has one entry for each problem and GPU model."""
    key = _key(entry)
    return key and f"{key} {entry.get('gpu')!r} {plain_number(entry.get('sms'))!r}"


def parse_entry(entry: Any, ops: Mapping[str, Op[Any]]) -> tuple[Op[Any], Problem, Config] | None:
    """None if it is for an operator, kernel or revision that this opengemm lacks, or no longer uses for its problem.
    Raises ValueError if it is wrong."""
    if (key := _key(entry)) is None:
        raise ValueError("it has no problem")
    # A name in another case, or with spaces or stops round it, is misspelt rather than another version's.
    op_name, kernel_name = (str(entry.get(name)).strip(" .").lower() for name in ("op", "kernel"))
    op = ops.get(op_name)
    if op is None or (kernel_name, entry.get("revision")) not in [(k.name.lower(), k.revision) for k in op.kernels]:
        return None
    try:
        problem = from_fields(op.problem_type, entry["problem"], "problem")
        if op.has_outgrown(problem, kernel_name):
            return None
        config = op.kernel_for(problem).parse_config(problem, entry.get("config"))
        whole_number("sms", entry.get("sms"))
        found = _identity(op, op.in_buckets(problem))
    except (TypeError, NotImplementedError) as error:
        raise ValueError(str(error)) from None
    if key != _key(found):
        wrong = next((name for name in ("op", "kernel") if entry[name] != found[name]), "problem")
        raise ValueError(f"no call has its {wrong}, which should read {json.dumps(found[wrong])}")
    return op, problem, config


def _identity(op: Op[Any], problem: Problem) -> dict[str, Any]:
    kernel = op.kernel_for(problem)
    return {"op": op.name, "problem": to_fields(problem), "kernel": kernel.name, "revision": kernel.revision}


def _key(entry: Any) -> str | None:
    if not isinstance(entry, dict) or not isinstance(entry.get("problem"), dict):
        return None
    problem = [(name, plain_number(value)) for name, value in sorted(entry["problem"].items())]
    return repr((entry.get("op"), problem, entry.get("kernel"), plain_number(entry.get("revision"))))


def _read(path: Path) -> Store:
    try:
        store: Store = read_json(path)
    except NotJson as error:
        raise _Unreadable(str(error)) from None
    version = plain_number(store.get("version")) if isinstance(store, dict) else None
    if type(version) is int and version > VERSION:
        raise _TooNew(f"it has format version {version}, and this opengemm reads up to {VERSION}")
    if version != VERSION or not isinstance(store.get("entries"), list):
        raise _Unreadable(f'line 1 should open with {{"version": {VERSION}, "entries": [')
    require_room(path, len(store["entries"]))
    return store


def _index(path: Path) -> Mapping[str | None, list[Any]]:
    try:
        status = path.stat()
        return _index_of_revision(path, status.st_ino, status.st_mtime_ns, status.st_size)
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        _warn_unusable(path, error)
    return {}


@functools.lru_cache(maxsize=2)
def _index_of_revision(path: Path, *revision: int) -> Mapping[str | None, list[Any]]:
    """Empty for a file that cannot be used, so that it is not read again for each problem."""
    index: dict[str | None, list[Any]] = {}
    try:
        for entry in _read(path)["entries"]:
            index.setdefault(_key(entry), []).append(entry)
    except _Unreadable as error:
        warn_once(
            f"the config store {path} is unreadable: {error}. Correct it to use its entries; "
            "otherwise it is set aside, whole, when the next config is stored."
        )
    except (_TooNew, FileTooLarge) as error:
        _warn_unusable(path, error)
    if None in index:
        warn_once(f"ignoring {len(index[None])} entries of {path} that have no problem. Correct or delete them.")
    return index


def _warn_unusable(path: Path, error: Exception) -> None:
    warn_once(f"cannot use the config store {path}: {error}. Set OPENGEMM_CONFIGS to another folder.")
