"""Files on any store that fsspec lists. S3 and HTTP build on this; SFTP and FTP do not."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime, timezone
from email.utils import parsedate_to_datetime
from functools import partial
from typing import IO, Any

from dateutil.parser import isoparse

from etlmanage.errors import SourceError, UsageError
from etlmanage.secrets.error_text import describe
from etlmanage.secrets.masking import mask
from etlmanage.sources.files.facts import FileInfo, Stamp, age_of
from etlmanage.sources.files.patterns import Entries
from etlmanage.sources.files.stores.base import FileStore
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


class Remote(FileStore):
    """Any store that fsspec knows. Each run connects anew, and each thread for itself."""

    def __init__(self, url: str) -> None:
        from fsspec.implementations.memory import MemoryFileSystem

        shown_url = without_password(url)
        self._protocols = protocols_of(url)
        filesystem, self.pattern = self._connect(url)
        keeps_url = "://" in self.pattern  # as for HTTP, where a path is a whole URL
        stored_url = self.pattern if keeps_url else filesystem.unstrip_protocol(self.pattern)
        has_password = without_password(stored_url) != stored_url
        if has_password or (keeps_url and mask(stored_url) != stored_url):
            raise UsageError(
                f"{mask(shown_url)} holds a secret, and a file's URL is stored and shown as it is. "
                "Pass the secret through fsspec's configuration instead."
            )

        # With the options, so that a worker process need not be configured as this one was.
        options = {**filesystem.storage_options, "skip_instance_cache": True}
        filesystem_class: Any = type(filesystem)
        self._new_filesystem = partial(filesystem_class, *filesystem.storage_args, **options)
        self._filesystems = {self._connection_key(): filesystem}
        self._is_in_memory = isinstance(filesystem, MemoryFileSystem)

        self._name_prefix = "" if keeps_url else filesystem.unstrip_protocol("")
        """What comes before a path in a file's name: the protocol."""
        self._location_prefix = self._name_prefix
        """What comes before a path in a location: the protocol, and the server if there is one."""
        parts = URL.fullmatch(shown_url)
        has_server = "host" in filesystem.storage_options
        is_chain = len(links_of(url)) > 1
        if parts and has_server and self.pattern.startswith("/") and not is_chain:
            self._location_prefix = shown_url.removesuffix(parts["path"] or "")

    def _connect(self, url: str) -> tuple[Any, str]:
        """fsspec's file system for the URL, and the pattern as a path in it."""
        from fsspec.core import url_to_fs

        options = {protocol: {"skip_instance_cache": True} for protocol in self._protocols}
        links = links_of(url)
        parts = URL.fullmatch(links[0])
        if self.wildcard.match("?") and parts and parts["path"]:
            path = parts["path"].replace("?", _QUESTION_MARK)
            links[0] = links[0][: parts.start("path")] + path
        try:
            filesystem, path = url_to_fs("::".join(links), **options)
        except Exception as error:
            raise SourceError(
                f"{mask(without_password(url))} cannot be listed: {describe(error).rstrip('.')}. "
                "Check that it can be reached with these credentials, and run again."
            ) from None
        return filesystem, path.replace(_QUESTION_MARK, "?")

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_filesystems": {}}

    def _connection_key(self) -> object:
        """A value that is equal for callers that may share a connection."""
        return os.getpid(), threading.get_ident()

    @property
    def _filesystem(self) -> Any:
        """fsspec's file system for this caller, with nothing in its cache of listings."""
        key = self._connection_key()
        if key not in self._filesystems:
            self._filesystems[key] = self._new_filesystem()
        filesystem = self._filesystems[key]
        filesystem.invalidate_cache()
        return filesystem

    def entries(self, folder: str, stem: str, *, deep: bool) -> Entries:
        try:
            listing = self._filesystem.ls(folder, detail=True)
        except FileNotFoundError:
            if self._is_implied(folder):
                return []
            raise
        entries: Entries = []
        for details in listing:
            path = details["name"].rstrip("/")
            if path.strip("/") == folder.strip("/"):
                continue  # some stores list a folder's own marker
            _, _, name = path.rpartition("/")
            is_link = details["type"] not in ("file", "directory")
            entries.append((name, None if is_link else self._file_info(folder + name, details)))
        return entries

    def _is_implied(self, folder: str) -> bool:
        """Whether a folder that is not found counts as empty, since the store keeps no such."""
        protocol = self._protocols[-1]
        if protocol in _BUCKETS:
            bucket, _, _ = folder.partition("/")
            return bool(self._filesystem.exists(bucket))
        return protocol == "memory"

    def has_folder(self, folder: str) -> bool:
        is_root = not folder.strip("/")
        return is_root or super().has_folder(folder) or self._is_implied(folder)

    def stat(self, path: str) -> FileInfo | None:
        try:
            return self._file_info(path, self._filesystem.info(path))
        except FileNotFoundError:
            return None

    def locate(self, path: str) -> str:
        return self._location_prefix + path

    def path_of(self, location: str) -> str:
        if self._location_prefix == self._name_prefix:
            return location.removeprefix(self._name_prefix)
        return without_server(location)

    def open(self, location: str, mode: str, **options: Any) -> IO[Any]:
        opened: IO[Any] = self._filesystem.open(self.path_of(location), mode, **options)
        return opened

    def _folder_info(self, path: str) -> FileInfo:
        return self._file_info(path, {"type": "directory"})

    def _file_info(self, path: str, details: Mapping[str, Any]) -> FileInfo:
        """Describe a file or folder by fsspec's details, whose names differ from store to store."""
        by_plain_name = {re.sub("[_-]", "", name.lower()): value for name, value in details.items()}

        def first_given(*names: str) -> Any:
            for name in names:
                if value := by_plain_name.get(name):
                    return value
            return None

        written_at = first_given("lastmodified", "mtime", "updated")
        if written_at is None and self._is_in_memory:
            written_at = first_given("created")  # only in memory does each write create a file anew
        written = _unix_time(written_at)

        if tag := first_given("etag", "md5hash", "generation"):
            stamp = Stamp(version=f"{details['size']} {tag}")
        elif first_given("mtime"):  # which a move keeps, unlike the other times
            stamp = Stamp(time=str(written))
        else:
            stamp = Stamp()

        return FileInfo(
            name=self._name_prefix + path,
            location=self.locate(path),
            is_folder=details["type"] == "directory" or details.get("name", "").endswith("/"),
            size=details.get("size") or 0,
            stamp=stamp,
            age=age_of(written),
        )


def _unix_time(moment: object) -> float | None:
    """The seconds for a time in any form that a store gives. Text without a zone is in UTC."""
    if isinstance(moment, str):
        for parse in (isoparse, parsedate_to_datetime):
            with suppress(ValueError):
                parsed = parse(moment)
                return parsed.replace(tzinfo=parsed.tzinfo or timezone.utc).timestamp()
    if isinstance(moment, datetime):
        return moment.timestamp()
    return moment if isinstance(moment, (int, float)) else None
