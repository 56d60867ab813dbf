"""Secrets are masked before they are stored or shown, and ordinary text stays readable."""

import json
import re
from collections import OrderedDict, namedtuple

import pytest
import sqlalchemy as sa

from etlmanage import ControlDb, UsageError, job_instance
from etlmanage.api.arguments import params_of
from etlmanage.db import Role, open_database
from etlmanage.secrets import masking
from etlmanage.secrets.masking import mask, mask_command, mask_output, shown, shown_path
from tests.support.runs import everything_stored, runs


@pytest.fixture(autouse=True)
def _no_secret_seen_yet(monkeypatch):
    monkeypatch.setattr(masking, "_known", set())
    monkeypatch.setattr(masking, "_known_names", OrderedDict())


SPELLINGS = r"""
postgresql://etl:§@db.test:5432/dwh
redis://:§@cache.test
mysql://etl:a@b/§@db.test/shop
jdbc:postgresql://db.test/dwh?user=etl&password=§&ssl=true
jdbc:oracle:thin:scott/§@db.test:1521/orcl
etl:§@tcp(db.test:3306)/shop
host=db.test password=§ user=etl
password = '§ and more'
PASSWORD="it\"s §"
password=b'§'
password=a&§
Server=db.test;Uid=etl;Pwd=§;Database=dwh
PWD={a;§};UID=etl
odbc_connect=UID%3Detl%3BPWD%3D§%3BSERVER%3Ddb
PGPASSWORD=§ psql
export AWS_SECRET_ACCESS_KEY=§
os.environ["DB_PASSWORD"] = "§"
{"password": "§", "user": "etl"}
{"clientSecret":"§"}
{'apiKey': '§'}
{"body": "{\"access_token\": \"§\"}"}
db_password:   §
PASSWORD_ETL_USER=§
https://maps.test/v1?key=§0123456789abcdef
https://§0123456789abcdef@git.test/repo
password => '§'
<Password>§</Password>
Authorization: Bearer §
authorization: Basic §
{'Authorization': 'Token §'}
X-Api-Key: §
Cookie: theme=dark; session=§
auth=('etl', '§')
https://api.test/v1?api_key=§&page=2
https://store.test/c/blob?sv=2022&sig=§
https://bucket.test/k?X-Amz-Signature=§
AccountName=a;AccountKey=§==;EndpointSuffix=test
https://ghp_§0123456789@git.test/repo
https://hooks.slack.com/services/T0/B0/§
got eyJhbGciOi.eyJzdWIi.§
-----BEGIN RSA PRIVATE KEY-----\nMII§\n-----END RSA PRIVATE KEY-----
invalid token: §
could not log in with password §
the password is §
ALTER ROLE etl PASSWORD '§'
CREATE USER etl IDENTIFIED BY 'it''s §'
CREATE USER etl IDENTIFIED BY §
load --password §
load --db-password="a §"
load -password §
Command '['load', '--token', '§']' returned non-zero exit status 1.
Command '['mysqldump', '-u', 'etl', '-p§']' returned non-zero exit status 2.
mysql -h db.test -p'a §' shop
sqlcmd -S db.test -U etl -P §
sshpass -p § sftp etl@files.test
sqlplus -s scott/§@orcl
curl -u etl:§ https://api.test
""".strip().splitlines()

ORDINARY = """
password authentication failed for user "etl"
psycopg.errors.InvalidPassword: password authentication failed
Access denied for user 'etl'@'db.test' (using password: YES)
NoCredentialsError: Unable to locate credentials
KeyError: 'password'
Unexpected token: end of file
invalid signature: mismatch
first pass: 1200 rows, second pass: 30
max_tokens=4096, token_count=17, tokenizer=simple
password_file=/run/secrets/db secret_name=orders token_type=bearer
if password == expected:
the bearer of the bond, identified by its number
passengers=4 bypass=true author=Ann signal=9 secretary: Bob
https://api.test:8443/users/ann@mail.test
{"url":"https://api.test:8443","owner":"ann@mail.test"}
postgresql://etl@db.test/dwh
mysql -h db.test -P 3306 --port=3306 shop
account_key=1001 not in dim_account
{'account_key': 'ACME-7', 'subscription_key': 20240105, 'licenseKey': 77}
no row for account key 1001, account_key: 1002, cookie_id=5531, pass=2, token_index=17
Pass keys={"orders2": "id"} to job_instance.
mkdir -p out && psql -p 5432 --no-password dwh
""".strip().splitlines()


def test_secrets_are_masked_as_people_spell_them():
    masked = [mask(line.replace("§", "hunter2X")) for line in SPELLINGS]
    assert [line for line in masked if "hunter" in line or "2X" in line] == []
    assert [mask(line) for line in masked] == masked


def test_ordinary_text_stays_as_it_is():
    assert [mask(line) for line in ORDINARY] == ORDINARY


def test_only_the_secret_goes():
    assert (
        mask("postgresql://etl:pw@db.test/dwh is down")
        == "postgresql://etl:***@db.test/dwh is down"
    )
    assert (
        mask("connect(user='a', password='b', port=1)")
        == "connect(user='a', password='***', port=1)"
    )
    assert mask(text := "copy/mysql://etl:***@db.test/ann@mail.test") == text
    assert mask("DB_PASS: letters") == "DB_PASS: ***"
    assert mask("Uid=etl;Pwd=abc;Database=dwh") == "Uid=etl;Pwd=***;Database=dwh"


def test_a_secret_from_the_environment_is_masked_in_any_words(monkeypatch):
    secret = {
        "DB_PASS": "correcthorse",
        "GITHUB_TOKEN": "abcdefghij",
        "AWS_SECRET_ACCESS_KEY": "/wJalrXUtn+FEMI",
        "PGPASSWORD": "password",
    }
    ordinary = {
        "AUTH_PROVIDER": "warehouse",
        "SECRET_NAME": "production",
        "TOKEN_URL": "https://login.test/v2",
        "PASSWORD_REQUIRED": "true",
        "GOOGLE_APPLICATION_CREDENTIALS": __file__,
    }
    for name, value in (secret | ordinary | {"DWH": "mysql://etl:p%40ssw0rd!@db.test"}).items():
        monkeypatch.setenv(name, value)
    assert mask(" ".join([*secret.values(), "p@ssw0rd!"])) == "*** *** *** *** ***"
    assert mask(text := " ".join(ordinary.values())) == text
    assert "other" not in mask("password=other")  # though its name is a secret too


def test_a_command_line_is_masked_and_stays_readable():
    given = ["load.py", "--password", "it's", "--api-key=a b", "--no-password", "dwh", "TOKEN=x"]
    assert mask_command(given) == "load.py --password *** --api-key=*** --no-password dwh TOKEN=***"
    assert mask_command(["load.py", "--db", "mysql://a:it's@h/d"]).endswith(" 'mysql://a:***@h/d'")


def test_params_are_masked_at_any_depth_and_in_any_container():
    Login = namedtuple("Login", "user password")
    given = {
        "note": "it is hunter2A",
        "db": {"Password": "hunter2A", "host": "db.test"},
        "login": [Login("etl", "hunter2B")],
        "url": sa.make_url("postgresql://etl:hunter2C@db.test/dwh"),
        "args": ["--token", "hunter2D", "--day", "monday"],
        "auth": ("etl", "hunter2E"),
        "rows": {"mysql://etl:hunter2F@db.test/shop": 5},
        "dbPass": 73519,
        "max_tokens": 4096,
    }
    text = params_of(given)[0]
    assert "hunter" not in text
    assert "73519" not in text
    assert all(kept in text for kept in ("db.test", "monday", "4096", "it is ***"))


def test_plain_values_under_doubtful_names_do_not_garble_other_text():
    params_of({"auth": "basic", "pass": 2024, "credentials": {"user": "warehouse"}})
    assert params_of({"account_key": 1001})[0] == '{"account_key": 1001}'
    assert mask(text := "basic load of the warehouse for 2024 and account 1001") == text
    assert mask_command(["load", "--account-key", "1001"]) == "load --account-key 1001"


def test_long_text_is_masked_in_linear_time():
    """In quadratic time, each of these would take hours."""
    starts = ["-", "://a:", "mysql-", "pwd={", "pwd='", "token ", "pwd", "<", ":", "pwd=;", "eyJ"]
    starts += ["host=a password=", ";pwd=a ", "password=\\"]
    for start in starts:
        assert "hunter" not in mask(start * (60_000 // len(start)) + "\npassword=hunter")
        assert "hunter" not in shown(start * (4000 // len(start)) + "\npassword=hunter")


def test_no_secret_reaches_the_database_or_the_log(control_url, target_url, script):
    source = """
        import logging, subprocess, sys
        from etlmanage import job_instance

        logging.basicConfig(level=logging.DEBUG, stream=sys.stdout)
        with job_instance(
            "load",
            params={"api_key": "hunter2A", "source": "mysql://etl:hunter2B@db.test/shop"},
            external_id="https://scheduler.test/run/7?token=hunter2C",
            target=sys.argv[3],
        ) as job:
            logging.getLogger("etlmanage").warning("Cannot reach %s", job.params["source"])
            for item in job.items("keys", ["skipped", "failed"]):
                if item.key == "skipped":
                    item.skip(f"{job.params['api_key']} was refused")
                    continue
                with item:
                    try:
                        subprocess.run(["false", "--password", "hunter2D"], check=True)
                    except Exception as error:
                        raise RuntimeError(f"rejected {sys.argv[2]} and {job.params}") from error
    """
    process = script.run(source, "--secret", "hunter2E", target_url, check=False)
    [run] = runs(control_url)
    assert run.message.startswith("RuntimeError: rejected *** and")
    assert "CalledProcessError" in run.traceback
    assert json.loads(run.params) == {"api_key": "***", "source": "mysql://etl:***@db.test/shop"}
    for text in (everything_stored(control_url), process.stdout):
        assert "hunter2" not in text
        assert "s3cr" not in text  # the test servers' password


def test_a_databases_name_holds_no_password():
    urls = [
        "postgresql://etl:hunter2@db.test/dwh",
        "postgresql://etl@db.test/dwh?password=hunter2",
        "postgresql://db.test/dwh?conninfo=user%3Detl+password%3Dhunter2",
    ]
    assert [url for url in urls if "hunter2" in str(open_database(url, Role.TARGET))] == []


def test_a_work_item_with_a_password_is_refused():
    url = "postgresql://etl:hunter2@db.test/tenant"
    for item in (url, sa.make_url(url)):
        with pytest.raises(UsageError, match="work_item holds a password") as raised:
            job_instance("load", work_item=item)
        assert "hunter2" not in str(raised.value)


KEYS = """
postgresql://etl:a b §@db.test/dwh
postgresql://etl:123/§@db.test/dwh
scott/§@//db.test:1521/orcl
etl:§@db.test/dwh
[["host", "a"], ["password", "§"]]
["--password", "§"]
{"next": 5, "api_key": "§"}
password: §
/exports/api_key=§/part-0.csv
https://api.test/v1?page=2&access_token=§
Bearer §
mysql -p§
""".strip().splitlines()
ORDINARY_KEYS = """
cookies:daily
auth:daily_v2
/in/Prior Authorization 2024-01-05.csv
/lake/account_key=1001/token=USDC/dt=2024-01-05/part-0.parquet
{"page_token": "abcdefgh12", "account_key": 7}
ann@mail.test
""".strip().splitlines()


def test_a_key_is_shown_without_its_secret_and_is_otherwise_left_alone():
    assert [key for key in KEYS if "hunter" in shown(key.replace("§", "hunter2X"))] == []
    assert [shown(key) for key in ORDINARY_KEYS] == ORDINARY_KEYS
    assert "hunter" not in shown("x" * 4990 + " password=hunter2X " * 1000)


# Each password is in guillemets.
CONNECTION_STRINGS = r"""
Server=db1;PWD=«Ab1 cd2»;UID=x
Server=db1;UID=x;PWD=«Ab1 cd2»
PWD=«Ab1 cd2»;UID=x
Password=«Ab1 cd2=y»;User Id=x
Server=db1; Password = «Ab1 cd2»; User Id=x
Server=db1;PWD={«Ab1}};cd2»};UID=x
Server=db1;PWD=«Ab1&cd2=x,»;UID=x
Server=db1;PWD=«Ab1"c d2»;UID=x
host=db1 password=«Ab1;cd2=x» dbname=y
host=db1 password=«Ab1&cd2=x»
password=«Ab1;cd2=x» dbname=y
password=«Ab1/cd2» host=db1
host=db1 password=«Ab1\ cd2» dbname=y
host=db1 password=«{Ab1}cd2).» dbname=y
host=db1 password='«Ab1 \' cd2»' dbname=y
nightly/shards/password=«Ab1cd2» host=db1
https://db1/x?password=«Ab1cd2»&db=2
["host=db1 password=«Ab1;cd2=x»", 3]
{"dsn": "Server=db1;PWD=«Ab1 cd2»", "n": 3}
""".strip().splitlines()
PATHS = """
/in/password=«Ab1 cd2»/a.csv
password=«Ab1cd2»/2024/a.csv
/in/api_key=«Ab1cd2»/day=1/a.csv
sftp://etl:«Ab1/cd2»@files.test/in/a.csv
https://files.test/a.csv?access_token=«Ab1/cd2ef3»
""".strip().splitlines()


def raw_and_masked(marked):
    return re.sub("[«»]", "", marked), re.sub("«.*?»", "***", marked)


@pytest.mark.parametrize("masker", [shown, mask, mask_output])
def test_a_connection_string_loses_its_whole_password_and_nothing_else(masker):
    raw, masked = zip(*map(raw_and_masked, CONNECTION_STRINGS), strict=True)
    assert tuple(map(masker, raw)) == masked
    assert tuple(map(masker, masked)) == masked


def test_a_path_keeps_what_follows_a_folder_with_a_secret():
    raw, masked = zip(*map(raw_and_masked, PATHS), strict=True)
    assert tuple(map(shown_path, raw)) == masked
    assert tuple(map(mask, masked)) == masked


def test_a_known_names_password_is_masked_as_a_server_would_repeat_it():
    for name in ("PWD={Ab1}}cd2};UID=x", r"host=a password=Ef3\ gh4", "mysql://a:Ij5%40kl6@h/d"):
        masking.remember_name(name, f"{shown(name)} (2)")
    assert mask("Ab1}cd2, Ef3 gh4, Ij5@kl6") == "***, ***, ***"


def test_only_the_latest_names_are_kept_in_mind(monkeypatch):
    monkeypatch.setattr(masking, "_MOST_NAMES", 2)
    for word in ("first", "second", "first", "third"):
        masking.remember_name(f"pwd={word}", "pwd=***")
    assert mask("first second third") == "*** second ***"


def test_an_error_masks_what_it_repeats_and_keeps_its_own_words():
    masking.remember("hunter2A")
    error = UsageError("password_resets: use cookies:daily, not {'token': 'abc'} or hunter2A")
    assert error.args == ("password_resets: use cookies:daily, not {'token': '***'} or ***",)


def test_output_keeps_names_that_only_read_like_secrets():
    assert [mask_output(key) for key in ORDINARY_KEYS] == ORDINARY_KEYS


def test_jobs_that_differ_only_in_a_password_are_told_apart(control_url):
    for password in ("one", "two", "one"):
        with job_instance(f"copy mysql://etl:{password}@db.test/shop"):
            pass
    names = [row["job"] for row in ControlDb().status()]
    assert names == [f"copy mysql://etl:***@db.test/shop{number}" for number in ("", " (2)")]
