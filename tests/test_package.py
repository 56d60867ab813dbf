"""What is shipped, and what importing it costs."""

import shutil
import subprocess
import sys
import zipfile
from graphlib import TopologicalSorter

import grimp

from tests.support import ROOT, api_reference

HEAVY = {"alembic", "click", "rich", "psycopg", "dateutil", "pytest"}
EXTRAS = {"dask", "distributed", "duckdb", "flask", "fsspec", "prometheus_client", "pymysql"}


def test_neither_the_import_nor_an_ordinary_run_loads_a_heavy_dependency(script, tmp_path):
    source = f"""
        import sys
        from etlmanage import job_instance

        with job_instance("light", url="sqlite:///{tmp_path}/control.db"):
            print(*sys.modules)
    """
    first, second = (
        {name.split(".")[0] for name in script.run(source).stdout.split()} for _ in "12"
    )
    assert "alembic" in first
    assert not second & (HEAVY | EXTRAS)


def test_the_wheel_holds_every_file_of_the_package_the_schema_and_the_migrations(tmp_path):
    places = {
        "etlmanage": "etlmanage",
        "schema": "etlmanage/schema",
        "migrations": "etlmanage/migrations",
    }
    for folder in places:
        shutil.copytree(
            ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    wanted = {
        f"{place}/{path.relative_to(tmp_path / folder)}"
        for folder, place in places.items()
        for path in (tmp_path / folder).rglob("*")
        if path.is_file() and path.suffix != ".mako"
    }
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", tmp_path]
    subprocess.run(build, check=True, capture_output=True, cwd=tmp_path / "schema")
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        assert wanted - set(wheel.namelist()) == set()


def test_the_api_reference_is_current():
    assert (ROOT / "docs" / "reference" / "api.md").read_text() == api_reference.render(), (
        "run: make schema"
    )


def test_no_files_import_each_other_in_a_circle():
    graph = grimp.build_graph("etlmanage", cache_dir=None)  # with imports inside functions
    TopologicalSorter(
        {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    ).prepare()
