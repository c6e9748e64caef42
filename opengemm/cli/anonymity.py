"""Takes paths, and the names of the user and the machine, out of results that are to be sent to others."""

import contextlib
import getpass
import re
import socket
import sys
from pathlib import Path
from tempfile import gettempdir
from typing import Any

from opengemm.build.cache import cache_folder
from opengemm.tuning.store import user_store

# From the first word with a slash to the last in the same phrase, since the names of folders may hold spaces.
_PATH = re.compile(r"""(?<![^\s'":(),])[^\s'":(),/]*/(?:[^'":\n]*/)?[^\s'":(),]*""")
_MESSAGES = ("failures", "candidates")
_MESSAGES_OF_ROWS = ("note", "faults")


def anonymous_results(document: dict[str, Any]) -> dict[str, Any]:
    """Changes the fields that hold messages, a compiler's among them, and the rows that are named after a file."""
    folders, names = _any_of(_folders()), _any_of(_names())

    def clean(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: clean(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [clean(each) for each in value]
        if not isinstance(value, str):
            return value
        text = _PATH.sub("<path>", re.sub(folders, "/", value))
        return re.sub(rf"(?<![^\W_])(?:{names})(?:\.[\w-]+)*(?![^\W_])", "<name>", text, flags=re.IGNORECASE)

    def with_clean(fields: dict[str, Any], messages: tuple[str, ...]) -> dict[str, Any]:
        return {key: clean(value) if key in messages else value for key, value in fields.items()}

    rows = [with_clean(row, (*_MESSAGES_OF_ROWS, *["problem"] * ("/" in row["problem"]))) for row in document["rows"]]
    return with_clean(document, _MESSAGES) | {"rows": rows}


def _folders() -> set[str]:
    """Those that messages may name, whose own names may hold anything."""
    known = [Path.home(), Path.cwd(), cache_folder(), user_store().parent, Path(gettempdir()), Path(sys.prefix)]
    return {str(spelling) for folder in known for spelling in (folder, folder.resolve())}


def _names() -> set[str]:
    host = socket.gethostname()
    names = {host, host.partition(".")[0], Path.home().name}
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        names.add(getpass.getuser())
    return names - {""}


def _any_of(texts: set[str]) -> str:
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True)))
