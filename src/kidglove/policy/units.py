"""Sizes and durations as people write them."""

from __future__ import annotations

_SIZE_PREFIXES = {"P": 1 << 50, "T": 1 << 40, "G": 1 << 30, "M": 1 << 20, "K": 1 << 10}
_BYTES_IN = {"": 1, "b": 1} | {
    prefix.lower() + suffix: size for prefix, size in _SIZE_PREFIXES.items() for suffix in ("", "b", "i", "ib")
}
_MILLISECONDS_IN = {
    name: length
    for names, length in (
        ("ms", 1),
        ("s sec secs second seconds", 1000),
        ("m min mins minute minutes", 60_000),
        ("h hr hrs hour hours", 3_600_000),
        ("d day days", 86_400_000),
    )
    for name in names.split()
}
_LARGEST = 2**63 - 1
_LONGEST_TEXT = 64
_NUMERALS = "0123456789."
_LETTERS = "abcdefghijklmnopqrstuvwxyz"


def parse_size(value: object) -> int:
    """Return bytes. Every unit is binary: 1K, 1KB and 1KiB are all 1024."""
    size: float = -1
    if isinstance(value, str):
        match _terms(value):
            case [(digits, scale, unit)] if unit in _BYTES_IN:
                whole_bytes, part = divmod(digits * _BYTES_IN[unit], scale)
                if not part or _BYTES_IN[unit] > 1:
                    size = whole_bytes
    elif isinstance(value, int | float) and not isinstance(value, bool) and value % 1 == 0:
        size = value
    if not 0 <= size <= _LARGEST:
        raise ValueError("expected a size such as 512M or 1.5G, or a whole number of bytes")
    return int(size)


def parse_duration(value: object) -> float:
    """Return seconds."""
    seconds: float = -1
    if isinstance(value, str):
        match _terms(value):
            case [(digits, scale, "")]:
                seconds = digits / scale
            case terms if terms and all(unit in _MILLISECONDS_IN for _, _, unit in terms):
                seconds = sum(digits * _MILLISECONDS_IN[unit] / scale for digits, scale, unit in terms) / 1000
    elif isinstance(value, int | float) and not isinstance(value, bool):
        seconds = value
    if not 0 <= seconds <= _LARGEST:  # also true of nan
        raise ValueError("expected a duration such as 30s, 10m or 1h30m, or a number of seconds")
    return float(seconds)


def format_size(size: int) -> str:
    for prefix, unit in _SIZE_PREFIXES.items():
        if size >= unit:
            return _decimal(size / unit, places=2) + prefix
    return f"{size}B"


def format_duration(seconds: float) -> str:
    milliseconds = round(seconds * 1000)
    if 0 < milliseconds < 1000:
        return f"{milliseconds}ms"
    text = ""
    for unit in "dhm":
        count, milliseconds = divmod(milliseconds, _MILLISECONDS_IN[unit])
        text += f"{count}{unit}" if count else ""
    if milliseconds or not text:
        text += _decimal(milliseconds / 1000, places=3) + "s"
    return text


def _terms(text: str) -> list[tuple[int, int, str]]:
    """Split "1.5h 2m" into [(15, 10, "h"), (2, 1, "m")]: exact fractions with units. Empty if malformed."""
    if len(text) > _LONGEST_TEXT:
        return []
    terms = []
    rest = text.strip().lower()
    while rest:
        number, rest = _take(rest, _NUMERALS)
        unit, rest = _take(rest, _LETTERS)
        whole, _, fraction = number.partition(".")
        if not (whole + fraction).isdigit():
            return []
        terms.append((int(whole + fraction), 10 ** len(fraction), unit))
    return terms


def _take(text: str, alphabet: str) -> tuple[str, str]:
    rest = text.lstrip(alphabet)
    return text[: len(text) - len(rest)], rest.lstrip()


def _decimal(number: float, places: int) -> str:
    return f"{number:.{places}f}".rstrip("0").rstrip(".")
