"""Load the CSV files dropped into a folder: first into staging, and from there into a core table.

    pip install clevercsv
    WAREHOUSE_URL=sqlite:///warehouse.db python examples/csv_drop.py examples/data/payments

A corrected file replaces its rows in both tables. A bad file fails the run, but holds up no other.
"""

import csv
import io
import logging
import os
import re
import sys
from datetime import date
from fractions import Fraction
from pathlib import Path

import clevercsv
import sqlalchemy as sa

from etlmanage import job_instance

ENCODING = "utf-8-sig"  # or "cp1252", "latin-1", "utf-16": the one that the sender uses
HEADER = {"customer", "day", "amount"}
folder = Path(sys.argv[1])
warehouse = sa.create_engine(os.environ["WAREHOUSE_URL"])
metadata = sa.MetaData()
staging, core = (
    sa.Table(
        name,
        metadata,
        sa.Column("customer", sa.Text),
        sa.Column("day", sa.Date),
        sa.Column("cents", sa.BigInteger),
        sa.Column("increment_id", sa.BigInteger, index=True),
    )
    for name in ("staging_payments", "daily_payments")
)
metadata.create_all(warehouse)


def text_of(content):
    """No encoding is guessed, since a wrong guess would load other letters."""
    advice = f"Have it saved in that encoding, or set ENCODING in {Path(__file__).name}"
    try:
        text = content.decode(ENCODING)
    except UnicodeError as error:
        raise ValueError(f"its encoding is not {ENCODING} ({error}). {advice}") from None
    if "\0" in text:  # as in UTF-16 without a byte order mark
        raise ValueError(f"a NUL byte: it is damaged, or its encoding is not {ENCODING}. {advice}")
    return text


def records(text):
    """Yield line numbers and records as spreadsheets save them: any separator, below any title."""
    dialect = clevercsv.Sniffer().sniff(text, ",;\t|")
    delimiter = (dialect and dialect.delimiter) or ","
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
    rows = ([" ".join(cell.split()) for cell in row] for row in reader if "".join(row).strip())
    headers = ([cell.lower() for cell in row] for row in rows)
    if not (header := next(filter(HEADER.issubset, headers), None)):
        raise ValueError(f"no header with the columns {', '.join(sorted(HEADER))}")
    for cells in rows:
        if len(cells) != len(header):
            raise ValueError(f"line {reader.line_num} does not fit the header")
        yield reader.line_num, dict(zip(header, cells, strict=True))


def payment(line, record):
    """Take only spellings with one meaning, which 01/02/2024 and 1.234 are not."""
    day, amount = record["day"], record["amount"]
    if not re.fullmatch(r"\d{4}-\d\d-\d\d", day):
        raise ValueError(f"line {line}: write the day {day!r} as YYYY-MM-DD")
    if not re.fullmatch(r"[-+]?(\d+([.,]\d\d?)?|\d([.,]\d+)?[eE][-+]?\d\d?)", amount):
        raise ValueError(f"line {line}: write the amount {amount!r} like 1234.50")
    cents = Fraction(amount.replace(",", ".")) * 100
    if cents.denominator != 1 or abs(cents) >= 10**15:
        raise ValueError(f"line {line}: the amount {amount!r} is too large, or not in whole cents")
    return {"customer": record["customer"], "day": date.fromisoformat(day), "cents": int(cents)}


def stage_files():
    with job_instance("stage_payments", target=warehouse, tables=[staging.name]) as job:
        for file in job.files("drop", folder / "*.[cC][sS][vV]", on_change="replace"):
            try:
                with file, file.open() as stream:
                    found = records(text_of(stream.read()))
                    rows = [payment(*record) | {"increment_id": file.id} for record in found]
                    if rows:
                        file.connection.execute(staging.insert(), rows)
                    file.count(input=len(rows), output=len(rows))
            except (ValueError, csv.Error, clevercsv.Error, sa.exc.DataError) as error:
                logging.error("%s: %s", file.path, error)  # the job fails at its end


def total_per_day():
    with job_instance("total_payments", target=warehouse, tables=[core.name]) as job:
        for batch in job.upstream("stage_payments"):
            with batch:
                group = staging.c.customer, staging.c.day
                totals = sa.select(*group, sa.func.sum(staging.c.cents), sa.literal(batch.id))
                totals = totals.where(staging.c.increment_id == batch.key).group_by(*group)
                batch.connection.execute(core.insert().from_select(core.columns, totals))


try:
    stage_files()
finally:
    total_per_day()  # safe after a failure: only finished files are offered
