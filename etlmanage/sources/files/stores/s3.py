"""Files in an S3 bucket."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

from etlmanage.sources.files.facts import FileInfo
from etlmanage.sources.files.patterns import Entries
from etlmanage.sources.files.stores.remote import Remote

_Contents = dict[tuple[str, bool], FileInfo]
"""What a folder holds, by name and by whether it is a folder: on S3 one name can be both."""


class S3(Remote):
    """S3 is listed by prefix, which needs no rights on the rest of the bucket."""

    def __init__(self, url: str) -> None:
        super().__init__(url)
        self._tree: dict[str, _Contents] = {}
        """By path, the last folder that was listed in depth, and all below it."""

    def _connection_key(self) -> object:
        return os.getpid()  # threads can share a client

    def list_files(self) -> list[FileInfo]:
        try:
            return super().list_files()
        finally:
            self._tree = {}

    def entries(self, folder: str, stem: str, *, deep: bool) -> Entries:
        if folder in self._tree:
            return _without_markers(self._tree[folder])
        if deep:
            self._tree = self._list_tree(folder, stem)
            return _without_markers(self._tree[folder])
        one_level = self._list_tree(folder, stem, Delimiter="/")
        return _without_markers(one_level[folder])

    def has_folder(self, folder: str) -> bool:
        try:
            next(self._objects(folder, "", MaxKeys=1), None)
        except FileNotFoundError:  # the bucket is missing
            return False
        return True

    def _list_tree(self, folder: str, stem: str, **options: Any) -> dict[str, _Contents]:
        """List the objects under a folder, and sort them into the folders that their keys imply."""
        tree: dict[str, _Contents] = {folder: {}}
        for relative_path, details in self._objects(folder, stem, **options):
            *subfolders, name = relative_path.split("/")
            parent = folder
            for subfolder in subfolders:
                if (subfolder, True) not in tree[parent]:
                    tree[parent][subfolder, True] = self._folder_info(parent + subfolder)
                parent += f"{subfolder}/"
                tree.setdefault(parent, {})
            if name:
                tree[parent][name, False] = self._file_info(parent + name, details)
        return tree

    def _objects(self, folder: str, stem: str, **options: Any) -> Iterator[tuple[str, Any]]:
        """The objects under a folder, each with its path from there and its details.

        The path of a subfolder or a marker ends with a slash.
        """
        filesystem = self._filesystem
        # Asked for the folder itself, some releases of s3fs drop its last slash.
        bucket, key, _ = filesystem.split_path(f"{folder}name")
        prefix = key.removesuffix("name")
        options.update(filesystem.req_kw, Bucket=bucket, Prefix=prefix + stem)
        while True:
            page = filesystem.call_s3("list_objects_v2", **options)
            for subfolder in page.get("CommonPrefixes", []):
                yield subfolder["Prefix"][len(prefix) :], None
            for item in page.get("Contents", []):
                yield item["Key"][len(prefix) :], {**item, "type": "file", "size": item["Size"]}
            if not page.get("IsTruncated"):
                return
            options["ContinuationToken"] = page["NextContinuationToken"]


def _without_markers(contents: _Contents) -> Entries:
    """A folder's entries, without the empty objects that only mark a subfolder.

    Some tools give such an object the subfolder's name, and Hadoop adds `_$folder$` to that.
    """
    entries: Entries = []
    for (name, is_folder), info in contents.items():
        is_empty_object = not is_folder and not info.size
        is_named_as_marker = (name, True) in contents or name.endswith("_$folder$")
        if not (is_empty_object and is_named_as_marker):
            entries.append((name, info))
    return entries
