"""Matching a pattern against folders, in the same way on every store.

Python's `glob` and fsspec's both take a folder that they cannot list for an empty one.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Protocol

from etlmanage.errors import SourceError, UsageError
from etlmanage.sources.files.facts import Listed

Entries = list[tuple[str, Listed | None]]
"""The names in a folder, each with its facts if they came with the listing."""


class Store(Protocol):
    """What matching needs of a `FileSystem`."""

    wildcard: re.Pattern[str]

    def entries(self, folder: str, stem: str, *, deep: bool) -> Entries: ...
    def stat(self, path: str) -> Listed | None: ...
    def has_folder(self, folder: str) -> bool: ...
    def fits(self, name: str, part: str) -> bool: ...
    def locate(self, path: str) -> str: ...
    def listing(self, folder: str) -> AbstractContextManager[None]: ...


class MissingFolder(Exception):
    """A folder that the pattern names without wildcards is not there."""

    def __init__(self, folder: str) -> None:
        self.folder = folder


@dataclass(frozen=True)
class _Folder:
    path: str
    """Empty, or with a final slash."""
    is_named: bool = True
    """No wildcard led here, so it has to exist."""
    is_linked: bool = False
    above: frozenset[object] = frozenset()
    """The identities of the folders on the way, to which a link may lead back."""

    def enter(self, name: str, found: Listed, *, by_name: bool = False) -> _Folder:
        return _Folder(
            f"{self.path}{name}/",
            self.is_named and by_name,
            self.is_linked or found.is_link,
            self.above | ({found.identity} - {None}),
        )


def fixed_folder(system: Store, pattern: str) -> str:
    """The pattern up to the last slash before any wildcard."""
    return pattern[: _before_wildcard(system, pattern).rfind("/") + 1]


def matches(system: Store, pattern: str) -> Iterator[Listed]:
    folder = fixed_folder(system, pattern)
    return _walk(system, _Folder(folder), pattern[len(folder) :].split("/"))


def _before_wildcard(system: Store, text: str) -> str:
    first = system.wildcard.search(text)
    return text[: first.start()] if first else text


def _walk(
    system: Store, folder: _Folder, parts: list[str], entries: Entries | None = None
) -> Iterator[Listed]:
    part, rest = parts[0], parts[1:]
    if part == "**":
        yield from _descend(system, folder, rest or ["*"])
    elif entries is not None or system.wildcard.search(part):
        if entries is None:
            entries = _entries(system, folder, _before_wildcard(system, part), deep="**" in rest)
        for name, found, by_name in _matching(system, folder, part, entries):
            if found.is_folder and rest:
                yield from _walk(system, folder.enter(name, found, by_name=by_name), rest)
            elif not found.is_folder and not rest:
                yield replace(found, is_link=True) if folder.is_linked else found
    elif rest:
        yield from _walk(system, replace(folder, path=f"{folder.path}{part}/"), rest)
    else:
        yield from _one_file(system, folder, part)


def _descend(system: Store, folder: _Folder, rest: list[str]) -> Iterator[Listed]:
    entries = [
        (name, (found or _stat(system, folder, name)) if system.fits(name, "*") else found)
        for name, found in _entries(system, folder, "", deep=True)
    ]
    yield from _walk(system, replace(folder, is_named=False), rest, entries)
    for name, found in entries:
        if found and found.is_folder and found.identity not in folder.above:
            yield from _descend(system, folder.enter(name, found), rest)


def _one_file(system: Store, folder: _Folder, name: str) -> Iterator[Listed]:
    found = _stat(system, folder, name)
    if found and not found.is_folder:
        yield replace(found, is_link=True) if folder.is_linked else found
    elif found and folder.is_named:
        shown = system.locate(folder.path + name).rstrip("/")
        raise UsageError(f"{shown} is a folder. Say which of its files to load: {shown}/*.csv")
    elif folder.is_named:
        with system.listing(folder.path):
            if not system.has_folder(folder.path):
                raise MissingFolder(folder.path)


def _matching(
    system: Store, folder: _Folder, part: str, entries: Entries
) -> Iterator[tuple[str, Listed, bool]]:
    """Brackets stand for themselves where names have them, as in `export [2025]`."""
    chosen = [entry for entry in entries if system.fits(entry[0], part)]
    plain = part.replace("[", "[[]")
    if "[" in part and (literal := [entry for entry in entries if system.fits(entry[0], plain)]):
        if others := {name for name, _ in chosen} - {name for name, _ in literal}:
            raise SourceError(
                f"In {system.locate(folder.path)}, {part!r} may mean {literal[0][0]!r} or "
                f"{min(others)!r}. Write [[] for a bracket that is part of a name, or rename one "
                "of the two."
            )
        chosen = literal
    for name, known in chosen:
        if found := known or _stat(system, folder, name):
            yield name, found, name == part


def _entries(system: Store, folder: _Folder, stem: str, *, deep: bool) -> Entries:
    with system.listing(folder.path):
        try:
            return system.entries(folder.path, stem, deep=deep)
        except (FileNotFoundError, NotADirectoryError):
            if folder.is_named:
                raise MissingFolder(folder.path) from None
            return []  # a wildcard led here, so it need not exist


def _stat(system: Store, folder: _Folder, name: str) -> Listed | None:
    with system.listing(folder.path):
        return system.stat(folder.path + name)
