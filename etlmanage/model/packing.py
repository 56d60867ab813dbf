"""Stores rising ids, each with some numbers, as a short text.

A series of evenly spaced ids with the same numbers is one line: its length, the step from id to
id, and the numbers. The lines are compressed.
"""

from __future__ import annotations

import base64
import io
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby


def pack(entries: Iterable[tuple[int, Sequence[int]]]) -> str:
    compressor = zlib.compressobj()
    packed = bytearray()
    for (step, numbers), series in groupby(_with_steps(entries)):
        length = sum(1 for _ in series)
        line = b" ".join(b"%d" % number for number in (length, step, *numbers))
        packed += compressor.compress(line + b"\n")
    packed += compressor.flush()
    return base64.b64encode(packed).decode()


def unpack(text: str) -> Iterator[tuple[int, tuple[int, ...]]]:
    lines = io.BytesIO(zlib.decompress(base64.b64decode(text)))
    id = 0
    for line in lines:
        length, step, *rest = map(int, line.split())
        numbers = tuple(rest)
        for _ in range(length):
            id += step
            yield id, numbers


def _with_steps(
    entries: Iterable[tuple[int, Sequence[int]]],
) -> Iterator[tuple[int, Sequence[int]]]:
    """Replace each id with its distance from the id before."""
    previous_id = 0
    for id, numbers in entries:
        yield id - previous_id, numbers
        previous_id = id
