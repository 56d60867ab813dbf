"""Cutting a long sequence into short lists."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar

T = TypeVar("T")


def batches(items: Iterable[T], size: int = 500) -> Iterator[list[T]]:
    """Cut the items into lists, by default short enough for an IN clause on every server."""
    rest = iter(items)
    while batch := list(islice(rest, size)):
        yield batch
