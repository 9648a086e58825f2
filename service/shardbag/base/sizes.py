"""Byte counts as people write them."""

import re

_UNITS = {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}
_PREFIXES = " kmgt"


def format_bytes(count: float) -> str:
    unit = next((name for name, size in reversed(_UNITS.items()) if count >= size), "B")
    return f"{count:.0f} B" if unit == "B" else f"{count / _UNITS[unit]:.1f} {unit}"


def parse_bytes(text: str) -> int:
    """Read `80GiB`, Kubernetes' `80Gi`, the decimal `80GB`, or a plain number of bytes."""
    # Not pydantic.ByteSize, which refuses "80Gi" and reads "1,5GB" as 1 byte (pydantic 2.14).
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", text.lower())
    if not match:
        raise ValueError(f"{text!r} is not a size; write it like 512MiB or 80GiB")
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** _PREFIXES.index(prefix or " "))
