"""Merge config stores from other machines. For each problem and GPU model, the faster entry wins."""

import argparse

from opengemm.cli.answer import Answer
from opengemm.ops.registry import OPS
from opengemm.tuning.merge import merge_stores
from opengemm.tuning.store import store_at, user_store


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("stores", nargs="+", metavar="STORE", help="a tuned_configs.json, or its folder")
    parser.add_argument("--output", help="the store to merge them into (default: the user store)")


def run(arguments: argparse.Namespace) -> Answer:
    target = store_at(arguments.output) if arguments.output else user_store()
    merged = merge_stores([store_at(place) for place in arguments.stores], target, OPS)
    for reason in merged.invalid:
        print(f"Left out {reason}")
    print(
        f"{target} holds {merged.entries} configs: {merged.added} added, {merged.replaced} replaced by faster ones; "
        f"{merged.not_faster} were no faster"
    )
    if merged.unusable:
        print(f"{merged.unusable} of them are kept but not used: they are misspelt, or for another version")
    return Answer(0, {"store": target, **merged._asdict()})
