"""Named points around every commit, at which the crash tests kill the process."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

hooks: list[Callable[[str], None]] = []
"""Each is called with the name of a point as it is passed. Only tests add one."""


@contextmanager
def around(commit: str) -> Iterator[None]:
    """Pass the points "before NAME" and "after NAME". A name begins with "ledger" or "target"."""
    for hook in hooks:
        hook(f"before {commit}")
    yield
    for hook in hooks:
        hook(f"after {commit}")
