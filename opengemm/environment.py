"""Environment variables that are on or off."""

import os

_OFF = ("0", "false", "off", "no")


def switch(name: str, default: bool) -> bool:
    value = os.environ.get(name, "").strip().lower()
    return value not in _OFF if value else default
