"""`write()` on a MariaDB whose `max_allowed_packet` is small."""

import pytest

from etlmanage import RowsRefused, job_instance
from tests.support import sql

LIMIT = 2**20
DRIVERS = {"pymysql": "pymysql", "mysqldb": "MySQLdb", "mysqlconnector": "mysql.connector"}


@pytest.fixture(params=DRIVERS)
def small(request, mariadb, tmp_path, monkeypatch):
    """The URL with each driver, and a plain one."""
    pytest.importorskip(DRIVERS[request.param])
    monkeypatch.setenv("ETLMANAGE_URL", f"sqlite:///{tmp_path}/control.db")
    url = mariadb.new_database()
    columns = "id INT PRIMARY KEY, body LONGTEXT, data LONGBLOB, increment_id BIGINT"
    sql(url, f"CREATE TABLE docs ({columns}) CHARSET utf8mb4")
    [(usual,)] = sql(url, "SELECT @@max_allowed_packet")
    sql(mariadb.admin_url(url), f"SET GLOBAL max_allowed_packet = {LIMIT}")
    yield url.replace("://", f"+{request.param}://", 1), url
    sql(mariadb.admin_url(url), f"SET GLOBAL max_allowed_packet = {usual}")


def document(id, body=None, data=None):
    return {"id": id, "body": body, "data": data}


@pytest.mark.parametrize("declared", [{"tables": ["docs"]}, {"keys": {"docs": "id"}}])
def test_a_row_that_cannot_be_sent_is_named_and_all_others_arrive(small, declared):
    target, plain = small
    too_large = [
        ("body", "x" * 20 * LIMIT),
        ("body", "é" * (LIMIT // 2)),
        ("body", "'" * (LIMIT // 2)),
        ("data", b"\\" * (LIMIT // 2)),
    ]
    for column, value in too_large:
        rows = [*map(document, range(100, 140)), document(7, **{column: value})]
        named = rf"docs cannot take column {column} of row 41 \(id=7\).*max_allowed_packet"
        with pytest.raises(RowsRefused, match=named):
            with job_instance("load", target=target, **declared) as job:
                job.write("docs", rows)
    sizes = [LIMIT - 300, *[LIMIT // 20] * 40, LIMIT - 300]
    with job_instance("load", target=target, **declared) as job:
        job.write("docs", [document(id, "x" * size) for id, size in enumerate(sizes)])
    assert sql(plain, "SELECT length(body) FROM docs ORDER BY id") == [(size,) for size in sizes]


def test_the_last_of_equal_keys_wins_across_statements(small):
    target, plain = small
    with job_instance("load", target=target, keys={"docs": "id"}) as job:
        job.write("docs", [document(1, letter * (LIMIT // 10)) for letter in "abcdefghijklmnopqrs"])
    assert sql(plain, "SELECT left(body, 1) FROM docs") == [("s",)]
