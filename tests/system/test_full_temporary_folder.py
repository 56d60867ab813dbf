"""An error says so when the temporary folder is full. A limit on a file's size stands for that."""

import pytest

from tests.support import sql
from tests.support.file_servers import Ftp, Sftp

SCRIPT = """
    import resource, signal, sys
    from etlmanage import EtlManageError, job_instance

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**21, 2**21))
    SHOP = "sqlite:///shop.db"
    ROWS = [{"id": id, "body": "x" * 10_000} for id in range(2400)]

    def read():
        with job_instance("read") as job:
            for window in job.offset_windows("ids", db=SHOP, column="docs.id", start=0):
                with window:
                    list(window.read())

    def delta():
        with job_instance("delta", target=f"delta+file://{sys.argv[2]}/lake", tables=["t"]) as job:
            job.write("t", ROWS)

    def keys():
        with job_instance("keys", target="sqlite:///dwh.db", keys={"docs": "id"}) as job:
            job.write("docs", ROWS)

    def chunks():
        with job_instance("chunks") as job:
            for number, _ in enumerate(job.chunks(iter(ROWS), 1000)):
                if number:
                    raise InterruptedError
                job.checkpoint()

    def remote():
        with job_instance("load") as job:
            for file in job.files("inbox", sys.argv[2], settle=0):
                with file, file.open("rb"):
                    pass

    for _ in range(2):  # chunks() keeps items only when it resumes
        try:
            globals()[sys.argv[1]]()
        except InterruptedError:
            continue
        except EtlManageError as error:
            print(error)
        break
"""


@pytest.mark.parametrize("work", ["read", "delta", "keys", "chunks"])
def test_the_error_names_the_folder_and_tmpdir(script, tmp_path, work):
    (folder := tmp_path / "scratch").mkdir()
    for name in ("shop", "dwh"):
        columns = "id INTEGER PRIMARY KEY, body TEXT, increment_id BIGINT"
        sql(f"sqlite:///{tmp_path}/{name}.db", f"CREATE TABLE docs ({columns})")
    sql(
        f"sqlite:///{tmp_path}/shop.db",
        "INSERT INTO docs WITH RECURSIVE n(i) AS (SELECT 1 UNION SELECT i + 1 FROM n WHERE i < 600)"
        " SELECT i, hex(zeroblob(5000)), NULL FROM n",
    )
    control = f"sqlite:///{tmp_path}/control.db"
    settings = {"TMPDIR": str(folder), "SQLITE_TMPDIR": None, "ETLMANAGE_URL": control}
    said = script.run(SCRIPT, work, tmp_path, env=settings).stdout
    assert f"temporary folder {folder}" in said
    assert "set TMPDIR" in said


@pytest.mark.parametrize("kind", [Ftp, Sftp])
def test_the_copy_of_a_remote_file_does_not_blame_the_server(script, tmp_path, kind):
    (folder := tmp_path / "scratch").mkdir()
    settings = {"TMPDIR": str(folder), "ETLMANAGE_URL": f"sqlite:///{tmp_path}/control.db"}
    with kind(tmp_path / "served") as store:
        store.write("in/large.csv", "x" * (2**21 + 100))
        said = script.run(SCRIPT, "remote", f"{store.url}/in/*.csv", env=settings).stdout
    assert said.startswith(f"Cannot write to the temporary folder {folder}")
