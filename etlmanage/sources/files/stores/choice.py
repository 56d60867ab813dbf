"""Which kind of store a pattern names."""

from __future__ import annotations

import re

from etlmanage.errors import UsageError
from etlmanage.secrets.masking import mask
from etlmanage.sources.files.stores.base import FileStore
from etlmanage.sources.files.stores.local import Local
from etlmanage.sources.files.stores.remote import Remote
from etlmanage.sources.files.stores.s3 import S3
from etlmanage.sources.files.stores.urls import protocols_of, without_password
from etlmanage.sources.files.stores.web import Web

_CACHE = re.compile(r"(^|(?<=::))(simple|file|block)cache::(?!https?:|file:|local:)(?=\w+://)")
"""A cache in a chain of fsspec URLs, unless it stands before HTTP or a local file."""


def store_for(pattern: str) -> FileStore:
    """Make the store that lists this pattern, which is a local path or a URL."""
    # A file is the same file with or without `file://`.
    pattern = re.sub("^(file|local)://", "", pattern)
    if "://" not in pattern:
        return Local(pattern)
    # A cache would serve old content and hide a failed listing. HTTP may need one to seek.
    url = _CACHE.sub("", pattern)
    protocols = protocols_of(url)
    _require_packages(url, protocols)
    if protocols in (["sftp"], ["ssh"]):
        from etlmanage.sources.files.stores.sftp import Sftp

        return Sftp(url)
    if protocols == ["ftp"]:
        from etlmanage.sources.files.stores.ftp import Ftp

        return Ftp(url)
    if protocols in (["s3"], ["s3a"]):
        return S3(url)
    if re.match(r"(\w+::)*https?://", url):
        return Web(url)
    return Remote(url)


def _require_packages(url: str, protocols: list[str]) -> None:
    """Raise UsageError unless fsspec, and what it needs for these protocols, is installed."""
    try:
        from fsspec import get_filesystem_class

        for protocol in protocols:
            get_filesystem_class(protocol)
    except (ImportError, ValueError) as error:
        raise UsageError(
            f"{mask(without_password(url))} cannot be listed: {error}. Install "
            "etlmanage with its extra (pip install '.[fsspec]') and the package for that kind "
            "of URL."
        ) from None
