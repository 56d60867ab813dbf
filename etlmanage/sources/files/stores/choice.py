"""Which kind of store a pattern names."""

from __future__ import annotations

import re

from etlmanage.errors import UsageError
from etlmanage.secrets.masking import mask
from etlmanage.sources.files.stores.base import FileSystem, Local
from etlmanage.sources.files.stores.remote import S3, Remote, Web
from etlmanage.sources.files.stores.urls import protocols_of, without_password


def file_system(pattern: str) -> FileSystem:
    """A file is the same file with or without `file://`."""
    path = re.sub("^(file|local)://", "", pattern)
    if "://" not in path:
        return Local(path)
    # A cache would serve old content and hide a failed listing. HTTP may need one to seek.
    path = re.sub(
        r"(^|(?<=::))(simple|file|block)cache::(?!https?:|file:|local:)(?=\w+://)", "", path
    )
    protocols = protocols_of(path)
    try:
        from fsspec import get_filesystem_class

        for protocol in protocols:
            get_filesystem_class(protocol)
    except (ImportError, ValueError) as error:
        raise UsageError(
            f"{mask(without_password(path))} cannot be listed: {error}. Install "
            "etlmanage with its extra (pip install '.[fsspec]') and the package for that kind "
            "of URL."
        ) from None
    if protocols in (["sftp"], ["ssh"]):
        from etlmanage.sources.files.stores.sftp import Sftp

        return Sftp(path)
    if protocols == ["ftp"]:
        from etlmanage.sources.files.stores.ftp import Ftp

        return Ftp(path)
    if protocols in (["s3"], ["s3a"]):
        return S3(path)
    return Web(path) if re.match(r"(\w+::)*https?://", path) else Remote(path)
