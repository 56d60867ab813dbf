"""The dashboard as a process, and the system's Chromium to look at it."""

import re
import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from tests.support import MissingProgram

QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def chromium():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        raise MissingProgram("chromium is not on PATH")
    with sync_playwright() as playwright:
        with playwright.chromium.launch(executable_path=path, args=QUIET) as browser:
            yield browser


def address(process):
    """Where a starting `etlmanage dashboard` says that it is, without the last slash."""
    return re.search(r"(http://\S+)/", process.wait_for("http://"))[1]
