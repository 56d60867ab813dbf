"""Rising ids, each with some numbers, as a short text. Evenly spaced, alike ones cost nothing."""

from __future__ import annotations

import base64
import io
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby


def pack(entries: Iterable[tuple[int, Sequence[int]]]) -> str:
    """Compressed lines, each with the length of a run, the step between its ids, and numbers."""
    compressor, packed = zlib.compressobj(), bytearray()
    for (step, numbers), run in groupby(_steps(entries)):
        line = (sum(1 for _ in run), step, *numbers)
        packed += compressor.compress(b" ".join(b"%d" % number for number in line) + b"\n")
    return base64.b64encode(packed + compressor.flush()).decode()


def unpack(text: str) -> Iterator[tuple[int, tuple[int, ...]]]:
    id = 0
    for line in io.BytesIO(zlib.decompress(base64.b64decode(text))):
        length, step, *rest = map(int, line.split())
        numbers = tuple(rest)
        for _ in range(length):
            id += step
            yield id, numbers


def _steps(entries: Iterable[tuple[int, Sequence[int]]]) -> Iterator[tuple[int, Sequence[int]]]:
    before = 0
    for id, numbers in entries:
        yield id - before, numbers
        before = id
