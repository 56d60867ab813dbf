"""The stores that fsspec lists, such as S3 and HTTP. SFTP and FTP have their own files."""

from __future__ import annotations

import os
import re
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import datetime, timezone
from email.utils import parsedate_to_datetime
from functools import partial
from typing import IO, Any

from dateutil.parser import isoparse

from etlmanage.errors import SourceError, UsageError
from etlmanage.secrets.error_text import describe
from etlmanage.secrets.masking import mask
from etlmanage.sources.files.facts import Listed, Stamp, age_of
from etlmanage.sources.files.patterns import Entries
from etlmanage.sources.files.stores.base import FileSystem
from etlmanage.sources.files.stores.urls import (
    URL,
    links_of,
    protocols_of,
    without_password,
    without_server,
)

_BUCKETS = {"s3", "s3a", "gs", "gcs", "abfs", "abfss", "az", "oss"}
"""Stores in which a folder exists only while it holds something."""
_QUESTION_MARK = "\ue000"
"""Stands in for the wildcard while fsspec parses a URL, or it would be cut off as a query."""


def _seconds(moment: object) -> float | None:
    if isinstance(moment, str):
        for parse in (isoparse, parsedate_to_datetime):
            with suppress(ValueError):
                parsed = parse(moment)
                return parsed.replace(tzinfo=parsed.tzinfo or timezone.utc).timestamp()
    if isinstance(moment, datetime):
        return moment.timestamp()
    return moment if isinstance(moment, (int, float)) else None


class Remote(FileSystem):
    """Any store that fsspec knows. Each run connects anew, and each thread for itself."""

    def __init__(self, url: str) -> None:
        from fsspec.implementations.memory import MemoryFileSystem

        shown = without_password(url)
        self._protocols = protocols_of(url)
        system, self.pattern = self._connect(url)
        kept = self.pattern if "://" in self.pattern else system.unstrip_protocol(self.pattern)
        if without_password(kept) != kept or ("://" in self.pattern and mask(kept) != kept):
            raise UsageError(
                f"{mask(shown)} holds a secret, and a file's URL is stored and shown as it is. "
                "Pass the secret through fsspec's configuration instead."
            )
        # With the options, so that a worker process need not be configured as this one was.
        options = {**system.storage_options, "skip_instance_cache": True}
        kind: Any = type(system)
        self._make = partial(kind, *system.storage_args, **options)
        self._systems = {self._connection_key(): system}
        self._is_in_memory = isinstance(system, MemoryFileSystem)
        self._prefix = "" if "://" in self.pattern else system.unstrip_protocol("")
        parts, has_server = URL.fullmatch(shown), "host" in system.storage_options
        self._server = self._prefix
        if parts and has_server and self.pattern.startswith("/") and len(links_of(url)) == 1:
            self._server = shown.removesuffix(parts["path"] or "")

    def _connect(self, url: str) -> tuple[Any, str]:
        from fsspec.core import url_to_fs

        own = {protocol: {"skip_instance_cache": True} for protocol in self._protocols}
        links = links_of(url)
        if self.wildcard.match("?") and (parts := URL.fullmatch(links[0])) and parts["path"]:
            path = parts["path"].replace("?", _QUESTION_MARK)
            links[0] = links[0][: parts.start("path")] + path
        try:
            system, path = url_to_fs("::".join(links), **own)
        except Exception as error:
            raise SourceError(
                f"{mask(without_password(url))} cannot be listed: {describe(error).rstrip('.')}. "
                "Check that it can be reached with these credentials, and run again."
            ) from None
        return system, path.replace(_QUESTION_MARK, "?")

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_systems": {}}

    def _connection_key(self) -> object:
        """Equal for callers that may share a connection."""
        return os.getpid(), threading.get_ident()

    @property
    def _system(self) -> Any:
        """With nothing in its cache of listings."""
        if self._connection_key() not in self._systems:
            self._systems[self._connection_key()] = self._make()
        system = self._systems[self._connection_key()]
        system.invalidate_cache()
        return system

    def entries(self, folder: str, stem: str, *, deep: bool) -> Entries:
        try:
            infos = self._system.ls(folder, detail=True)
        except FileNotFoundError:
            if self._is_implied(folder):
                return []
            raise
        entries: Entries = []
        for info in infos:
            path = info["name"].rstrip("/")
            if path.strip("/") != folder.strip("/"):  # some stores list a folder's own marker
                name = path.rpartition("/")[2]
                is_link = info["type"] not in ("file", "directory")
                entries.append((name, None if is_link else self._listed(folder + name, info)))
        return entries

    def _is_implied(self, folder: str) -> bool:
        """Whether a folder that is not found counts as empty, since the store keeps no such."""
        if self._protocols[-1] in _BUCKETS:
            return bool(self._system.exists(folder.partition("/")[0]))
        return self._protocols[-1] == "memory"

    def has_folder(self, folder: str) -> bool:
        return not folder.strip("/") or super().has_folder(folder) or self._is_implied(folder)

    def stat(self, path: str) -> Listed | None:
        try:
            return self._listed(path, self._system.info(path))
        except FileNotFoundError:
            return None

    def locate(self, path: str) -> str:
        return self._server + path

    def path_of(self, location: str) -> str:
        if self._server == self._prefix:
            return location.removeprefix(self._prefix)
        return without_server(location)

    def open(self, location: str, mode: str, **options: Any) -> IO[Any]:
        opened: IO[Any] = self._system.open(self.path_of(location), mode, **options)
        return opened

    def _listed(self, path: str, info: Mapping[str, Any]) -> Listed:
        said = {re.sub("[_-]", "", name.lower()): value for name, value in info.items()}

        def first(*names: str) -> Any:
            return next((said[name] for name in names if said.get(name)), None)

        # Only in memory is a file created anew by each write.
        created = ["created"] if self._is_in_memory else []
        written = _seconds(first("lastmodified", "mtime", "updated", *created))
        tag, kept = first("etag", "md5hash", "generation"), first("mtime")
        return Listed(
            name=self._prefix + path,
            location=self.locate(path),
            is_folder=info["type"] == "directory" or info.get("name", "").endswith("/"),
            size=info.get("size") or 0,
            stamp=Stamp(
                version=tag and f"{info['size']} {tag}",
                time=str(written) if kept and not tag else None,
            ),
            age=age_of(written),
        )


class Web(Remote):
    """HTTP, where a folder is a page of links."""

    wildcard = re.compile(r"[*[]")  # "?" begins the query

    def entries(self, folder: str, stem: str, *, deep: bool) -> Entries:
        found: dict[str, Listed | None] = {}
        for link in self._system.ls(folder, detail=False):
            name, slash, _ = link.removeprefix(folder).partition("/")
            if link.startswith(folder) and name not in ("", ".", ".."):
                found[name] = self._listed(folder + name, {"type": "directory"}) if slash else None
        return list(found.items())

    def has_folder(self, folder: str) -> bool:
        return True  # a server need not have a page for it

    def stat(self, path: str) -> Listed | None:
        try:
            return self._listed(path, self._system.info(path))
        except FileNotFoundError as error:
            cause = error.__cause__  # fsspec reports every failure as a missing file
            if cause is None or getattr(cause, "status", None) in (404, 410):
                return None
            raise cause from None


class S3(Remote):
    """Listed by prefix, which needs no rights on the rest of the bucket."""

    def __init__(self, url: str) -> None:
        super().__init__(url)
        self._tree: dict[str, dict[tuple[str, bool], Listed]] = {}
        """The folders below the last one that was listed in depth."""

    def _connection_key(self) -> object:
        return os.getpid()  # threads can share a client

    def list(self) -> list[Listed]:
        try:
            return super().list()
        finally:
            self._tree = {}

    def entries(self, folder: str, stem: str, *, deep: bool) -> Entries:
        if folder not in self._tree:
            tree: dict[str, dict[tuple[str, bool], Listed]] = defaultdict(dict, {folder: {}})
            for below, info in self._objects(folder, stem, **({} if deep else {"Delimiter": "/"})):
                *folders, name = below.split("/")
                parent = folder
                for one in folders:
                    if (one, True) not in tree[parent]:
                        tree[parent][one, True] = self._listed(parent + one, {"type": "directory"})
                    parent += f"{one}/"
                files = tree[parent]
                if name:
                    files[name, False] = self._listed(parent + name, info)
            if not deep:
                return _without_markers(tree[folder])
            self._tree = {**tree}
        return _without_markers(self._tree[folder])

    def has_folder(self, folder: str) -> bool:
        try:
            next(self._objects(folder, "", MaxKeys=1), None)
        except FileNotFoundError:  # the bucket
            return False
        return True

    def _objects(self, folder: str, stem: str, **options: Any) -> Iterator[tuple[str, Any]]:
        """By their path below the folder. That of a subfolder or a marker ends with a slash."""
        system = self._system
        # Asked for the folder itself, some releases of s3fs drop its last slash.
        bucket, key, _ = system.split_path(f"{folder}name")
        prefix = key.removesuffix("name")
        options.update(system.req_kw, Bucket=bucket, Prefix=prefix + stem)
        while True:
            page = system.call_s3("list_objects_v2", **options)
            for one in page.get("CommonPrefixes", []):
                yield one["Prefix"][len(prefix) :], None
            for one in page.get("Contents", []):
                yield one["Key"][len(prefix) :], {**one, "type": "file", "size": one["Size"]}
            if not page.get("IsTruncated"):
                return
            options["ContinuationToken"] = page["NextContinuationToken"]


def _without_markers(folder: Mapping[tuple[str, bool], Listed]) -> Entries:
    """Some tools mark a folder by an empty object of its name, and Hadoop adds `_$folder$`."""
    return [
        (name, found)
        for (name, is_folder), found in folder.items()
        if is_folder or found.size or not ((name, True) in folder or name.endswith("_$folder$"))
    ]
