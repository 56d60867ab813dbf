"""Hashes of rows: making them in Python, keeping them in files, and comparing two lists of them."""

from __future__ import annotations

import heapq
import marshal
import mmap
from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from hashlib import blake2b
from itertools import chain, pairwise
from typing import Any

from typing_extensions import Self

from etlmanage.model.batches import batches
from etlmanage.servers.snapshots import Totals, name_number
from etlmanage.system.temporary import SpoolFile
from etlmanage.values import documents
from etlmanage.values.exact import as_python_value
from etlmanage.values.rows.feeds import Columns
from etlmanage.values.rules import Unfit
from etlmanage.values.shortcuts import kinds_in
from etlmanage.values.spelling import scalar_text

_HASH_BYTES = 8
_SPOOL_MEMORY = 2**22
_BLOCK = 30_000
"""How many hashes are read or compared at a time."""
_RUN = 400_000
"""How many hashes are sorted in memory."""
_PLAIN_KINDS = {bool, int, float, str, bytes}
_MARSHAL_VERSION = 2
"""The last in which equal values give equal bytes, whether or not they are one object."""


# Making them, for a server that cannot.


def hashes_of(names: Sequence[str], columns: Columns) -> list[int]:
    """Hash each row, over the names and values of its columns that are not NULL."""
    in_order = sorted(range(len(names)), key=names.__getitem__)
    numbers = [name_number(names[place]) for place in in_order]
    all_names = sum(numbers)
    hashes = []
    for row in zip(*(_plain_values(columns[place]) for place in in_order), strict=True):
        if None in row:
            pairs = zip(numbers, row, strict=True)
            given_names = sum([number for number, value in pairs if value is not None])
            hashed = (given_names, tuple([value for value in row if value is not None]))
        else:
            hashed = (all_names, row)
        digest = blake2b(marshal.dumps(hashed, _MARSHAL_VERSION), digest_size=_HASH_BYTES).digest()
        hashes.append(int.from_bytes(digest, "big", signed=True))
    return hashes


def _plain_values(values: Sequence[Any]) -> Sequence[Any]:
    return values if kinds_in(values) <= _PLAIN_KINDS else list(map(_plain_value, values))


def _plain_value(value: Any) -> Any:
    """Give a value of another kind as its kind's name and a text that leaves nothing out."""
    if value is None or type(value) in _PLAIN_KINDS:
        return value
    value = as_python_value(value)
    try:
        is_nested = isinstance(value, (Mapping, list, tuple))
        text = documents.dump(value) if is_nested else scalar_text(value)
    except Unfit:
        text = repr(value)
    return type(value).__name__, str.__str__(text)


# Keeping them.


class HashFile:
    """Hashes in rising order, which take memory only while they are few."""

    def __init__(self, blocks: Iterable[Sequence[int]] = (), memory: int = _SPOOL_MEMORY) -> None:
        self._until_closed = ExitStack()
        self._file = self._until_closed.enter_context(SpoolFile(memory))
        self.totals = Totals()
        try:
            for block in blocks:
                self.extend(block)
        except BaseException:
            self._until_closed.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._until_closed.close()

    def extend(self, hashes: Sequence[int]) -> None:
        """Add hashes that are in order, and not below those so far."""
        self._file.seek(len(self) * _HASH_BYTES)
        self._file.write(array("q", hashes))
        rows, hash_sum = self.totals
        self.totals = Totals(rows=rows + len(hashes), hash_sum=hash_sum + sum(hashes))

    def __len__(self) -> int:
        return self.totals.rows

    def __getitem__(self, place: int) -> int:
        return self._read(place, 1)[0]

    def __iter__(self) -> Iterator[int]:
        return self._from_to(0, len(self))

    def between(self, low: int, high: int) -> Iterator[int]:
        """The hashes with `low <= hash < high`."""
        return self._from_to(bisect_left(self, low), bisect_left(self, high))

    def __contains__(self, hash: Any) -> bool:
        """Look a hash up. From then on, none may be added."""
        if not len(self):
            return False
        place = bisect_left(self._mapped, hash)
        return place < len(self) and self._mapped[place] == hash

    @cached_property
    def _mapped(self) -> Sequence[int]:
        file_number = self._file.fileno()  # which moves it from memory into a file
        self._file.flush()
        keep = self._until_closed.enter_context
        mapped = keep(mmap.mmap(file_number, 0, access=mmap.ACCESS_READ))
        return keep(keep(memoryview(mapped)).cast("q"))

    def _from_to(self, start: int, stop: int) -> Iterator[int]:
        starts = range(start, stop, _BLOCK)
        return chain.from_iterable(self._read(at, min(_BLOCK, stop - at)) for at in starts)

    def _read(self, place: int, count: int) -> array[int]:
        self._file.seek(place * _HASH_BYTES)
        return array("q", self._file.read(count * _HASH_BYTES))


class HashSorter(ExitStack):
    """Sorts any number of hashes. Its files last until the end of its `with` block."""

    def __init__(self) -> None:
        super().__init__()
        self._unsorted: list[int] = []
        self._runs: list[HashFile] = []

    def add(self, hashes: Iterable[int]) -> None:
        self._unsorted.extend(hashes)
        if len(self._unsorted) >= _RUN:
            self._end_run()

    def sorted(self) -> HashFile:
        self._end_run()
        if len(self._runs) == 1:
            return self._runs[0]
        return self.enter_context(HashFile(batches(heapq.merge(*self._runs), _BLOCK)))

    def _end_run(self) -> None:
        self._unsorted.sort()
        self._runs.append(self.enter_context(HashFile([self._unsorted], memory=1)))
        self._unsorted = []


# Comparing them.


class Difference(ExitStack):
    """What makes a copy equal to its original. Its files last until the end of its `with` block.

    Equal rows cannot be told apart, so where their number differs, all of them are replaced.
    """

    def __init__(self, original: HashFile, copy: HashFile) -> None:
        super().__init__()
        self.new = self.enter_context(HashFile())
        """The hashes whose rows are to be inserted, each once."""
        self.gone = self.enter_context(HashFile())
        """The hashes whose rows are to be deleted, each once."""
        self.rows_kept = len(copy)
        for low, high in _ranges(max(len(original), len(copy))):
            wanted = Counter(original.between(low, high))
            present = Counter(copy.between(low, high))
            differing = sorted({hash for hash, _ in wanted.items() ^ present.items()})
            self.new.extend([hash for hash in differing if hash in wanted])
            self.gone.extend([hash for hash in differing if hash in present])
            self.rows_kept -= sum(present[hash] for hash in differing)


def _ranges(hashes: int) -> Iterator[tuple[int, int]]:
    """Cut all 64-bit integers into ranges, each with about a block of so many hashes."""
    count = hashes // _BLOCK + 1
    return pairwise(2**64 * number // count - 2**63 for number in range(count + 1))
