"""Merges config stores. For each problem and GPU model, the entry with the shortest time wins."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from opengemm.spec.op import Op
from opengemm.tuning.store import Entry, parse_entry, read_store, replacing, require_room, rewriting, slot_of


class Merged(NamedTuple):
    entries: int  # that the target now has
    added: int
    replaced: int
    not_faster: int
    unusable: int  # of its entries: another version's, or misspelt
    invalid: list[str]  # why each of these was left out


class _Judged(NamedTuple):
    entry: Any
    flaw: str | None
    is_usable: bool  # by this version


def merge_stores(sources: Sequence[Path], target: Path, ops: Mapping[str, Op[Any]]) -> Merged:
    """The target's own entries compete too, and win ties. If any file is not a store, nothing is written."""
    # Judging takes far longer than reading, so whatever would stop the merge is looked for first.
    slots: set[str | None] = set()
    for path in [*sources, *([target] if target.exists() and target.stat().st_size else [])]:
        slots.update(map(slot_of, read_store(path)["entries"]))
        require_room(target, len(slots - {None}))
    counts: Counter[str] = Counter()
    invalid = []
    with rewriting(target) as store:
        kept = [_judged(entry, ops) for entry in store["entries"]]
        places = {slot_of(entry): place for place, entry in enumerate(store["entries"])}
        # Its owner chose such an entry, and nothing shows that another is faster.
        untimed = {place for place, each in enumerate(kept) if not each.flaw and "measured" not in each.entry}
        for source in sources:
            offered = read_store(source)
            store.update({name: value for name, value in offered.items() if name not in store})
            for number, entry in enumerate(offered["entries"], 1):
                if (new := _judged(entry, ops)).flaw:
                    invalid.append(f"{source}, entry {number}: {new.flaw}")
                elif (place := places.setdefault(slot_of(entry), len(kept))) == len(kept):
                    kept.append(new)
                    counts["added"] += 1
                elif place not in untimed and (kept[place].flaw or _time(entry) < _time(kept[place].entry)):
                    kept[place] = new._replace(entry=replacing(kept[place].entry, entry))
                    counts["replaced"] += 1
                else:
                    kept[place] = kept[place]._replace(entry=replacing(entry, kept[place].entry))
                    counts["not_faster"] += 1
        store["entries"] = [each.entry for each in kept]
    unusable = sum(not each.is_usable for each in kept)
    return Merged(len(kept), counts["added"], counts["replaced"], counts["not_faster"], unusable, invalid)


def flaw_of(entry: Any, ops: Mapping[str, Op[Any]]) -> str | None:
    """Another version's entry cannot be judged, and has none."""
    return _judged(entry, ops).flaw


def _judged(entry: Any, ops: Mapping[str, Op[Any]]) -> _Judged:
    try:
        parsed = parse_entry(entry, ops)
    except ValueError as error:
        return _Judged(entry, str(error), False)
    if "measured" in entry and _time(entry) == math.inf:
        return _Judged(entry, f'"measured" should be like {{"us": 12.5}}, got {entry["measured"]!r}', False)
    return _Judged(entry, None, parsed is not None or _is_traced(entry))


def _is_traced(entry: Entry) -> bool:
    """It has only the fingerprint of a fused function or of attention's mods, so only their own call can judge it."""
    return "steps" in entry["problem"] or "mods" in entry["problem"]


def _time(entry: Entry) -> float:
    """Infinite for an entry that was never timed."""
    measured = entry.get("measured")
    time: Any = measured.get("us") if isinstance(measured, dict) else None
    return float(time) if type(time) in (int, float) and 0 < time < 1e18 else math.inf
