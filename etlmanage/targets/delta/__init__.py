"""A folder of Delta tables as a target: `delta+file:///data/lake` or `delta+s3://bucket/lake`."""

from __future__ import annotations

import os
import re
from importlib.util import find_spec

from etlmanage.errors import UsageError
from etlmanage.targets.base import Target

_URL_FORMS = "Write delta+file:///absolute/path or delta+s3://bucket/path."


def open_target(url: str) -> Target:
    root = _root_of(url)
    if not (find_spec("deltalake") and find_spec("pyarrow")):
        raise UsageError("A Delta target needs deltalake. Run: pip install 'etlmanage[delta]'")
    from etlmanage.targets.delta.target import DeltaTarget  # which imports those two

    return DeltaTarget(root)


def _root_of(url: str) -> str:
    """Check the URL, and return the lake's folder as deltalake takes it."""
    scheme, _, path = url.strip().removeprefix("delta+").partition("://")
    if scheme not in ("file", "s3"):
        raise UsageError(f"A Delta target is on a file system or on S3. {_URL_FORMS}")
    is_local = scheme == "file"
    if not is_local and re.search(r"[@?]", path):
        raise UsageError(
            "A Delta target's URL takes no credentials or options, because it is put on record. "
            "Set them as deltalake reads them, such as in AWS_ACCESS_KEY_ID and AWS_ENDPOINT_URL."
        )
    is_absolute = path.startswith("/")  # as a local path must be, and a bucket's name is not
    if not path.strip("/") or is_absolute != is_local:
        raise UsageError(f"The Delta target's URL names no folder. {_URL_FORMS}")
    if not is_local:
        return f"s3://{path.rstrip('/')}"
    if re.search(r"[?#%]", path):
        raise UsageError("deltalake misreads a path with ?, # or %. Use a folder without them.")
    return os.path.normpath(path)
