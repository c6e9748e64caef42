"""Loads the Python files in which users declare and register their own operators."""

import argparse
import importlib
import sys
from pathlib import Path


def add_import_flag(parser: argparse.ArgumentParser) -> None:
    about = "a Python file or a module that calls og.register; may be repeated"
    parser.add_argument("--import", dest="imports", action="append", default=[], metavar="FILE", help=about)


def load(name: str) -> None:
    """As a module, since the processes that check and time a kernel import its operator by that name."""
    path = Path(name).expanduser().resolve() if name.endswith(".py") else None
    if path is not None:
        if not path.is_file():
            raise FileNotFoundError(f"--import names {name}, which is not a file")
        sys.path.insert(0, str(path.parent))  # as when Python runs the file
    try:
        module = importlib.import_module(path.stem if path else name)
    except (Exception, SystemExit) as error:
        raise ValueError(f"--import {name} raised {error!r}") from None
    if path is not None and Path(getattr(module, "__file__", None) or "").resolve() != path:
        raise ValueError(f"--import {name}: Python has another module named {path.stem}; rename the file")
