"""Control flow: where lanes that part at a branch will meet again."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass
class Exits:
    """Where an instruction can lead."""

    jumps: list[int] = field(default_factory=list)
    falls_through: bool = True
    traps: bool = False


def rejoins(code: Sequence[Exits]) -> dict[int, int | None]:
    """For each branch, the first instruction that every path from it reaches."""
    leaders = {0, len(code)}
    for pc, exits in enumerate(code):
        if exits.jumps or not exits.falls_through:
            leaders.update(exits.jumps, [pc + 1])
    starts = sorted(leaders)
    block_at = {start: block for block, start in enumerate(starts)}
    lasts = [code[end - 1] for end in starts[1:]]
    successors = [
        [*(block_at[pc] for pc in last.jumps), *([block + 1] if last.falls_through else [])]
        for block, last in enumerate(lasts)
    ]
    post_dominators = _post_dominators(successors, [last.traps for last in lasts])
    start_with = dict(zip(post_dominators, starts, strict=False))
    return {
        end - 1: start_with.get(post_dominators[block] & ~(1 << block))
        for block, (_, end) in enumerate(itertools.pairwise(starts))
        if lasts[block].jumps
    }


def _post_dominators(successors: list[list[int]], traps: list[bool]) -> list[int]:
    """As bit masks of blocks. One that traps keeps the full set, so a watchdog does not hide where its loop ends."""
    everything = (1 << len(successors)) - 1
    found = [everything] * len(successors)
    changed = True
    while changed:
        changed = False
        for block in reversed(range(len(successors))):
            common = everything if successors[block] or traps[block] else 0
            for successor in successors[block]:
                common &= found[successor]
            changed |= found[block] != common | 1 << block
            found[block] = common | 1 << block
    return found
