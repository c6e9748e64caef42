"""Environment variables that are on or off."""

import os

_ON, _OFF = ("1", "true", "on", "yes"), ("0", "false", "off", "no")


def switch(name: str, default: bool) -> bool:
    value = os.environ.get(name, "").strip().lower()
    if value and value not in (*_ON, *_OFF):
        raise ValueError(f"{name} is {os.environ[name]!r}, and must be 1 or 0")
    return value in _ON if value else default
