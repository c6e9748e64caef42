"""The `opengemm` command. It exits with 0 on success, 1 if a kernel failed, and 2 on bad input or a missing tool."""

import argparse
import contextlib
import io
import sys
import traceback
from collections.abc import Sequence
from typing import NoReturn

from opengemm.cli import (
    bench,
    build,
    cache,
    check,
    doctor,
    emit,
    estimate,
    imports,
    listing,
    merge,
    plot,
    report,
    tune,
    warm,
)
from opengemm.cli.answer import Answer, UsageError, as_json, failure
from opengemm.version import VERSION

_COMMANDS = {
    "list": listing,
    "emit": emit,
    "build": build,
    "check": check,
    "estimate": estimate,
    "bench": bench,
    "tune": tune,
    "merge": merge,
    "warm": warm,
    "plot": plot,
    "report": report,
    "doctor": doctor,
    "cache": cache,
}


class _RaisingParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    # Looked for by hand, since a line that cannot be parsed is answered in JSON too.
    wants_json = any(len(word) > 2 and "--json".startswith(word) for word in words)
    command = next((word for word in words if word in _COMMANDS), None)
    answer: Answer | None
    try:
        arguments = _parser(_RaisingParser if wants_json else argparse.ArgumentParser).parse_args(words)
        with contextlib.redirect_stdout(io.StringIO()) if wants_json else contextlib.nullcontext():
            for name in arguments.imports:
                imports.load(name)
            answer = _COMMANDS[arguments.command].run(arguments)
    except (Exception, KeyboardInterrupt) as error:
        answer = failure(error)
        if answer.fields["error"]["kind"] == "internal":
            traceback.print_exc()
        elif not wants_json:
            print(f"opengemm {command}: {answer.fields['error']['message']}", file=sys.stderr)
    if answer is None:  # another rank answers
        return 0
    if wants_json:
        print(as_json(command, answer), flush=True)
    return answer.exit_code


def _parser(kind: type[argparse.ArgumentParser]) -> argparse.ArgumentParser:
    parser = kind(prog="opengemm", description="Generate, check, tune and time CUDA kernels.")
    parser.add_argument("--version", action="version", version=VERSION)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.add_arguments(command := commands.add_parser(name, help=module.__doc__, description=module.__doc__))
        imports.add_import_flag(command)
    for each in (parser, *commands.choices.values()):
        each.add_argument("--json", action="store_true", help="print one JSON object, also for errors")
    return parser
