"""Scripts run by the first release, for tests that name this module in `pytest_plugins`.

`release.run(...)` and `release.spawn(...)` are those of `script`, but `import etlmanage` gives the
package of that commit. It comes out of git, so no copy is kept that could be edited.
`second_release` is the same for version 0.2.0.
"""

import io
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support import ROOT, Scripts

COMMIT = "e954a06"
SECOND_COMMIT = "885b8f3"

# An editable install also offers the current package, and a script that got it would prove nothing.
LAUNCHER = """
import os, runpy, sys

home = os.path.dirname(__file__) + os.sep
sys.meta_path[:] = [one for one in sys.meta_path if "editable" not in repr(one).lower()]

import etlmanage.migrations.versions, etlmanage.schema

for name, module in list(sys.modules.items()):
    if name.partition(".")[0] == "etlmanage":
        for place in getattr(module, "__path__", None) or [module.__file__]:
            assert place.startswith(home), f"{name} came from {place}, not from the release"

del sys.argv[0]
sys.path[0] = os.path.dirname(sys.argv[0])
runpy.run_path(sys.argv[0], run_name="__main__")
"""


class Release(Scripts):
    """Runs scripts in `folder` against the package in `home`."""

    def __init__(self, folder, home):
        super().__init__(folder)
        self.home = home

    def spawn(self, script, *args, env=None, cwd=None):
        path = script if isinstance(script, Path) else self.write(script)
        env = {"PYTHONPATH": f"{self.home}{os.pathsep}{ROOT}", **(env or {})}
        return self.command(sys.executable, self.home / "launch.py", path, *args, env=env, cwd=cwd)

    def write(self, source, name=None):
        # `script` numbers its files in the same folder.
        return super().write(source, name or f"release_{next(self._numbers)}.py")


def unpack(commit, tmp_path_factory):
    """A folder with a release's package, laid out as its wheel is."""
    command = ["git", "archive", "--format=zip", commit, "etlmanage", "migrations", "schema"]
    try:
        archive = subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout
    except (FileNotFoundError, subprocess.CalledProcessError):
        missing = f"This needs git, and a clone whose history has commit {commit}."
        (pytest.fail if os.environ.get("CI") else pytest.skip)(missing)
    home = tmp_path_factory.mktemp("release")
    zipfile.ZipFile(io.BytesIO(archive)).extractall(home)
    for name in ("migrations", "schema"):
        (home / name).rename(home / "etlmanage" / name)
    (home / "launch.py").write_text(LAUNCHER, encoding="utf-8")
    return home


@pytest.fixture(scope="session")
def release_home(tmp_path_factory):
    return unpack(COMMIT, tmp_path_factory)


@pytest.fixture(scope="session")
def second_release_home(tmp_path_factory):
    return unpack(SECOND_COMMIT, tmp_path_factory)


@pytest.fixture
def second_release(second_release_home, tmp_path):
    with Release(tmp_path, second_release_home) as scripts:
        yield scripts


@pytest.fixture
def release(release_home, tmp_path):
    with Release(tmp_path, release_home) as scripts:
        yield scripts
