"""No control database is created among a Python installation's programs or packages."""

import sys
import sysconfig
from pathlib import Path

import pytest

from etlmanage import job_instance
from etlmanage.system import process
from tests.support.runs import runs

ONE_RUN = "import etlmanage\nwith etlmanage.job_instance('a'): print('ran')"


def test_a_console_script_asks_for_the_url_but_opens_a_database_that_is_there(script, tmp_path):
    script.write("", "venv/pyvenv.cfg")
    launcher = script.write(ONE_RUN, "venv/bin/worker")
    refused = script.run(launcher, check=False)
    assert refused.stdout == "" and "UsageError" in refused.stderr
    assert "Set ETLMANAGE_URL" in refused.stderr and not list(tmp_path.rglob("*.db"))

    with job_instance("a", url=(url := f"sqlite:///{tmp_path}/venv/bin/etlmanage.db")):
        pass
    assert "a reinstall would lose it" in script.run(launcher).stderr
    assert len(runs(url)) == 2


def test_so_does_an_installed_package(script, tmp_path):
    script.write(ONE_RUN, "lib/site-packages/worker/__main__.py")
    env = {"PYTHONPATH": "lib/site-packages"}
    refused = script.command(sys.executable, "-m", "worker", env=env)
    assert refused.wait() == 1 and "Set ETLMANAGE_URL" in refused.stderr
    assert not list(tmp_path.rglob("*.db"))


def test_a_notebook_uses_its_working_directory_and_not_its_kernels(script, tmp_path):
    (notes := tmp_path / "notes").mkdir()
    with job_instance("a", url=(url := f"sqlite:///{notes}/etlmanage.db")):
        pass
    kernel = "import multiprocessing, sys\nsys.modules['__main__'] = type(sys)('__main__')\n"
    script.run(script.write(kernel + ONE_RUN, "site-packages/kernel.py"), cwd=notes)
    assert len(runs(url)) == 2


@pytest.mark.parametrize("name", ["scripts", "purelib", "stdlib"])
def test_the_folders_of_this_installation_count(name):
    assert process.is_installed(Path(sysconfig.get_path(name)).resolve())


def test_a_project_may_have_a_bin_folder_or_be_an_environment_itself(tmp_path):
    (tmp_path / "pyvenv.cfg").touch()
    assert not any(map(process.is_installed, [tmp_path, tmp_path / "etl", tmp_path / "etl/bin"]))
