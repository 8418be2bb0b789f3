"""Numbers and names, worded for people."""

import itertools
import sys
from collections.abc import Sequence


def format_bytes(size: float) -> str:
    """A byte count for people: '1.5 MiB'."""
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if abs(size) < 1024 or unit == "TiB":
            break
        size /= 1024
    return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"


def format_ranges(numbers: Sequence[int]) -> str:
    """Ascending numbers in brief: '0-30', '0-2,6', '3,7..47' for a regular step."""
    if not numbers:
        return "none"
    first = numbers[0]
    last = numbers[-1]
    if last - first == len(numbers) - 1:
        return f"{first}-{last}" if last > first else str(first)
    if len(numbers) > 3 and list(numbers) == list(range(first, last + 1, numbers[1] - first)):
        return f"{first},{numbers[1]}..{last}"
    runs = [[first]]
    for before, number in itertools.pairwise(numbers):
        if number != before + 1:
            runs.append([])
        runs[-1].append(number)
    return ",".join(map(format_ranges, runs))


def printable(text: str, most: int = sys.maxsize) -> str:
    """At most `most` letters on one line, with control characters and lone surrogates spelt out."""
    if not text.isprintable():
        text = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text[:most])
    return text if len(text) <= most else text[: most - 1] + "\N{HORIZONTAL ELLIPSIS}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
