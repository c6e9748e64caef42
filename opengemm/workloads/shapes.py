"""One shape, as people write it."""

import re
from collections.abc import Sequence
from decimal import Decimal

from opengemm.workloads.suites import Shape

_SEPARATORS = re.compile(r"""[\s,;|x*\N{MULTIPLICATION SIGN}()\[\]"']+""", re.IGNORECASE)
# 4.000 may be four thousand, and 096 part of it.
_WHOLE_NUMBER = re.compile(r"(?!\d{1,3}\.000$)(0|[1-9]\d{0,17})(\.0*)?", re.ASCII)
_SCIENTIFIC = re.compile(r"\d\.?(?P<decimals>\d{0,30})e\+?(?P<power>\d\d?)", re.ASCII | re.IGNORECASE)


def parse_shape(text: str, names: Sequence[str]) -> Shape:
    """Takes `4096 4096 4096`, `4096x4096x4096` and `(4096, 4096, 4096)`."""
    sizes = [_size(word) for word in words_of(text)]
    gaps = set(re.findall(r"(?<=\d)[^\d.]+(?=\d)", re.sub(r"e\+", "", text, flags=re.IGNORECASE)))
    has_comma_in_number = "," in gaps and len(gaps) > 1 and re.search(r"\d,(\d{3}|0+)(?!\d)", text)
    if len(sizes) != len(names) or None in sizes or has_comma_in_number:
        raise ValueError(
            f"expected {len(names)} whole numbers ({' '.join(names).upper()}) with all their digits and no thousands "
            f"separators, got {text.strip()[:200]!r}"
        )
    return tuple(size for size in sizes if size is not None)


def words_of(text: str) -> list[str]:
    return [word for word in _SEPARATORS.split(text) if word]


def _size(word: str) -> int | None:
    if match := _WHOLE_NUMBER.fullmatch(word):
        return int(match[1])
    # numpy writes 4.096000e+03. A spreadsheet's 1.28E+05 has lost digits.
    if (match := _SCIENTIFIC.fullmatch(word)) and int(match["power"]) <= min(len(match["decimals"]), 17):
        return None if Decimal(word) % 1 else int(Decimal(word))
    return None
