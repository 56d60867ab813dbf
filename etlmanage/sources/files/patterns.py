"""Matching a pattern against folders, in the same way on every store.

Python's `glob` and fsspec's both take a folder that they cannot list for an empty one.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Protocol

from etlmanage.errors import SourceError, UsageError
from etlmanage.model.frozen import frozen
from etlmanage.sources.files.facts import FileInfo

Entries = list[tuple[str, FileInfo | None]]
"""The names in a folder, each with its facts if they came with the listing."""


class Store(Protocol):
    """What matching needs of a `FileStore`."""

    wildcard: re.Pattern[str]

    def entries(self, folder: str, stem: str, *, deep: bool) -> Entries: ...
    def stat(self, path: str) -> FileInfo | None: ...
    def has_folder(self, folder: str) -> bool: ...
    def name_matches(self, name: str, part: str) -> bool: ...
    def locate(self, path: str) -> str: ...
    def listing_errors(self, folder: str) -> AbstractContextManager[None]: ...


class MissingFolder(Exception):
    """A folder that the pattern names without wildcards is not there."""

    def __init__(self, folder: str) -> None:
        self.folder = folder


@frozen
class _Folder:
    """A folder that the walk has reached, and how it got there."""

    path: str
    """Empty, or with a final slash."""
    must_exist: bool = True
    """No wildcard led here."""
    is_behind_link: bool = False
    ancestors: frozenset[object] = frozenset()
    """The identities of the folders on the way, to which a link may lead back."""

    def enter(self, name: str, subfolder: FileInfo, *, by_name: bool = False) -> _Folder:
        """Go into a subfolder, which the pattern has named or a wildcard has matched."""
        ancestors = self.ancestors
        if subfolder.identity is not None:
            ancestors = ancestors | {subfolder.identity}
        return _Folder(
            path=f"{self.path}{name}/",
            must_exist=self.must_exist and by_name,
            is_behind_link=self.is_behind_link or subfolder.is_link,
            ancestors=ancestors,
        )

    def as_match(self, file: FileInfo) -> FileInfo:
        """A file of this folder, marked as a link if the folder lies behind one."""
        return replace(file, is_link=True) if self.is_behind_link else file


def fixed_folder(store: Store, pattern: str) -> str:
    """The pattern up to the last slash before any wildcard."""
    last_slash = _before_wildcard(store, pattern).rfind("/")
    return pattern[: last_slash + 1]


def matches(store: Store, pattern: str) -> Iterator[FileInfo]:
    """The files that match the pattern, in any order, and perhaps more than once."""
    folder = fixed_folder(store, pattern)
    parts = pattern.removeprefix(folder).split("/")
    return _walk(store, _Folder(path=folder), parts)


def _before_wildcard(store: Store, text: str) -> str:
    wildcard = store.wildcard.search(text)
    return text[: wildcard.start()] if wildcard else text


def _walk(
    store: Store, folder: _Folder, parts: list[str], entries: Entries | None = None
) -> Iterator[FileInfo]:
    """The files that match the remaining parts of the pattern, from this folder on.

    `entries` are the folder's, if it has been listed already.
    """
    part, *rest = parts
    if part == "**":
        yield from _walk_at_any_depth(store, folder, rest or ["*"])
        return
    if entries is None and store.wildcard.search(part):
        entries = _entries(store, folder, _before_wildcard(store, part), deep="**" in rest)
    if entries is not None:
        for name, info in _matching(store, folder, part, entries):
            if info.is_folder and rest:
                yield from _walk(store, folder.enter(name, info, by_name=name == part), rest)
            elif not info.is_folder and not rest:
                yield folder.as_match(info)
    elif rest:
        yield from _walk(store, replace(folder, path=f"{folder.path}{part}/"), rest)
    elif file := _named_file(store, folder, part):
        yield file


def _walk_at_any_depth(store: Store, folder: _Folder, parts: list[str]) -> Iterator[FileInfo]:
    """The files that match the parts after a `**`, in this folder or any below it."""
    entries: Entries = []
    for name, info in _entries(store, folder, "", deep=True):
        if info is None and store.name_matches(name, "*"):  # which a hidden name does not
            info = _stat(store, folder, name)
        entries.append((name, info))
    yield from _walk(store, replace(folder, must_exist=False), parts, entries)
    for name, info in entries:
        if info and info.is_folder and info.identity not in folder.ancestors:
            yield from _walk_at_any_depth(store, folder.enter(name, info), parts)


def _named_file(store: Store, folder: _Folder, name: str) -> FileInfo | None:
    """The file for a last part without wildcards, if it is there."""
    info = _stat(store, folder, name)
    if info and not info.is_folder:
        return folder.as_match(info)
    if not folder.must_exist:
        return None
    if info:
        shown = store.locate(folder.path + name).rstrip("/")
        raise UsageError(f"{shown} is a folder. Say which of its files to load: {shown}/*.csv")
    with store.listing_errors(folder.path):
        if not store.has_folder(folder.path):
            raise MissingFolder(folder.path)
    return None


def _matching(
    store: Store, folder: _Folder, part: str, entries: Entries
) -> Iterator[tuple[str, FileInfo]]:
    """The entries whose names match one part of the pattern, each with its facts."""
    chosen = _with_matching_names(store, entries, part)
    # Brackets stand for themselves where names have them, as in `export [2025]`.
    if "[" in part and (literal := _with_matching_names(store, entries, part.replace("[", "[[]"))):
        literal_names = [name for name, _ in literal]
        if other_names := {name for name, _ in chosen} - set(literal_names):
            raise SourceError(
                f"In {store.locate(folder.path)}, {part!r} may mean {literal_names[0]!r} or "
                f"{min(other_names)!r}. Write [[] for a bracket that is part of a name, or rename "
                "one of the two."
            )
        chosen = literal
    for name, listed_info in chosen:
        if info := listed_info or _stat(store, folder, name):
            yield name, info


def _with_matching_names(store: Store, entries: Entries, part: str) -> Entries:
    return [(name, info) for name, info in entries if store.name_matches(name, part)]


def _entries(store: Store, folder: _Folder, stem: str, *, deep: bool) -> Entries:
    with store.listing_errors(folder.path):
        try:
            return store.entries(folder.path, stem, deep=deep)
        except (FileNotFoundError, NotADirectoryError):
            if folder.must_exist:
                raise MissingFolder(folder.path) from None
            return []


def _stat(store: Store, folder: _Folder, name: str) -> FileInfo | None:
    with store.listing_errors(folder.path):
        return store.stat(folder.path + name)
