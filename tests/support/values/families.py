"""The values that are sent, and what each type of column must do with each of them."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from tests.support.values import meanings


@dataclass(frozen=True, kw_only=True)
class Columns:
    """Types that treat a family's values alike. Values go by their names."""

    types: Mapping[str, str]
    """By server. Several are set apart by semicolons."""
    keeps: Collection[str] | None = None
    refuses: Collection[str] | None = None
    """Either of the two may be left out, and is then the rest. With both, the rest is not sent."""
    rounds: Mapping[str, str] = field(default_factory=dict)
    """What a script's write makes of a value that a plain copy refuses."""
    becomes: Mapping[str, str | None] = field(default_factory=dict)
    """What any write makes of a value."""
    sends: bool = True
    """Whether they are sources too, of the values that they keep."""
    takes: bool = True
    """Whether they are targets too."""
    stands_in: bool = False
    """Whether only the other end says what the values are. Two such make no pair."""

    def on(self, server):
        return self.types[server].split("; ") if server in self.types else []


@dataclass(frozen=True, kw_only=True)
class Family:
    title: str
    meaning: Callable[[str], object]
    values: Mapping[str, str]
    """The text of each, by its name."""
    columns: list[Columns]
    changes_zone: bool = False

    def kept_by(self, columns):
        return self._rest(columns) if columns.keeps is None else list(columns.keeps)

    def refused_by(self, columns):
        if columns.refuses is None and columns.keeps is not None:
            return self._rest(columns)
        return list(columns.refuses or ())

    def _rest(self, columns):
        named = {*(columns.keeps or ()), *(columns.refuses or ())}
        named |= {*columns.rounds, *columns.becomes}
        return [name for name in self.values if name not in named]


def on(**types):
    return types


def everywhere(sql, **others):
    return dict.fromkeys(["postgresql", "mariadb", "duckdb", "firebird"], sql) | others


def text_without(server):
    return {other: sql for other, sql in TEXT.items() if other != server}


def plain(*texts):
    """Values that are their own names."""
    return {text: text for text in texts}


TEXT = on(
    postgresql="TEXT",
    mariadb="LONGTEXT",
    sqlite="TEXT",
    duckdb="VARCHAR",
    delta="string",
    firebird="BLOB SUB_TYPE TEXT",
)
ONLY_WHOLE = everywhere("BIGINT", delta="long")
BIGINT = ONLY_WHOLE | on(sqlite="INTEGER")
DOUBLE = everywhere("DOUBLE PRECISION", sqlite="REAL", delta="double")
CENTS = dict.fromkeys(["postgresql", "mariadb", "duckdb"], "DECIMAL(10,2)")
CENTS |= on(delta="decimal(10,2)")
JSON = on(postgresql="JSONB", mariadb="JSON", sqlite="JSON", duckdb="JSON")
INTO_TEXT = Columns(types=TEXT, sends=False)
AS_TEXT = Columns(types=TEXT)

BOOLEANS = Family(
    title="Booleans",
    meaning=meanings.boolean,
    values=plain("true", "false", "2"),
    columns=[
        Columns(
            types=everywhere("BOOLEAN", mariadb="BIT(1)", delta="boolean"),
            refuses=["2"],
        ),
        Columns(types=on(mariadb="BOOLEAN", sqlite="BOOLEAN")),
        Columns(types=BIGINT, sends=False),
        INTO_TEXT,
    ],
)

SMALL = ["0", "-32768", "32768"]
INTEGERS = Family(
    title="Integers",
    meaning=meanings.number,
    values={
        **plain(*SMALL),
        "2^53+1": str(2**53 + 1),
        "-2^63": str(-(2**63)),
        "2^63-1": str(2**63 - 1),
        "2^64-1": str(2**64 - 1),
        "10^38-1": str(10**38 - 1),
    },
    columns=[
        Columns(
            types=on(
                postgresql="NUMERIC",
                mariadb="DECIMAL(65,0)",
                duckdb="HUGEINT",
                delta="decimal(38,0)",
            )
        ),
        Columns(types=BIGINT, refuses=["2^64-1", "10^38-1"]),
        Columns(
            types=on(mariadb="BIGINT UNSIGNED", duckdb="UBIGINT"),
            refuses=["-32768", "-2^63", "10^38-1"],
        ),
        Columns(
            types=everywhere("SMALLINT", delta="short"),
            keeps=["0", "-32768"],
            refuses=["32768", "-2^63"],
        ),
        Columns(types=DOUBLE, keeps=SMALL, refuses=["2^53+1"], sends=False),
        INTO_TEXT,
    ],
)

MONEY = ["20.00", "19.99", "-99999999.99"]
DECIMALS = Family(
    title="Decimals",
    meaning=meanings.number,
    values={
        **plain(*MONEY, "1.2345", "-0.005", "100000000.5"),
        "20 places": "0.12345678901234567891",
        "38 digits": "1234567890123456789012345678.0123456789",
        **plain("NaN", "Infinity"),
    },
    columns=[
        Columns(types=on(postgresql="NUMERIC")),
        Columns(types=on(mariadb="DECIMAL(65,30)"), refuses=["NaN", "Infinity"]),
        Columns(
            types=on(duckdb="DECIMAL(38,10)", delta="decimal(38,10)"),
            refuses=["NaN", "Infinity"],
            rounds={"20 places": "0.1234567890"},
        ),
        Columns(
            types=on(sqlite="NUMERIC(10,2)"),
            refuses=["38 digits"],
            rounds={"20 places": "0.12345678901234568"},
            sends=False,
        ),
        Columns(types=on(sqlite="NUMERIC(10,2)"), keeps=MONEY, takes=False),
        Columns(
            types=CENTS,
            keeps=MONEY,
            refuses=["100000000.5", "Infinity"],
            rounds={"1.2345": "1.23", "-0.005": "-0.01"},
        ),
        Columns(
            types=on(firebird="DECIMAL(10,2)"),  # which has the range of a BIGINT of cents
            keeps=[*MONEY, "100000000.5"],
            refuses=["38 digits", "NaN", "Infinity"],
            rounds={"1.2345": "1.23", "-0.005": "-0.01"},
        ),
        Columns(
            types=DOUBLE,
            keeps=MONEY,
            refuses=["38 digits"],
            rounds={"20 places": "0.12345678901234568"},
            sends=False,
        ),
        Columns(types=ONLY_WHOLE, keeps=["20.00"], refuses=["19.99", "NaN"], sends=False),
        Columns(types=on(sqlite="INTEGER"), keeps=MONEY, refuses=["38 digits"], sends=False),
        INTO_TEXT,
    ],
)

SINGLES = ["0.1", "51.50735", "16777216", "3.4028235e38", "1e-45"]
DOUBLES = ["0.30000000000000004", "1234567890123456", "1.7976931348623157e308", "5e-324"]
NOT_FINITE = ["NaN", "Infinity", "-Infinity"]
FLOATS = Family(
    title="Floats",
    meaning=meanings.number,
    values=plain(*SINGLES, *DOUBLES, *NOT_FINITE),
    columns=[
        Columns(
            types=on(
                postgresql="FLOAT8", duckdb="DOUBLE", delta="double", firebird="DOUBLE PRECISION"
            )
        ),
        Columns(types=on(sqlite="REAL"), refuses=["NaN"]),
        Columns(types=on(mariadb="DOUBLE"), refuses=NOT_FINITE),
        Columns(
            types=on(postgresql="FLOAT4", duckdb="FLOAT", delta="float", firebird="FLOAT"),
            keeps=[*SINGLES, *NOT_FINITE],
            rounds={"0.30000000000000004": "0.3"},
        ),
        Columns(
            types=on(mariadb="FLOAT"),
            keeps=SINGLES,
            rounds={"0.30000000000000004": "0.3"},
        ),
        Columns(types=on(postgresql="NUMERIC"), sends=False),
        Columns(
            types=CENTS,
            keeps=["0.1", "16777216"],
            refuses=["1234567890123456", "Infinity"],
            becomes={"51.50735": "51.51", "0.30000000000000004": "0.30"},
            sends=False,
        ),
        Columns(
            types=ONLY_WHOLE, keeps=["16777216", "1234567890123456"], refuses=["0.1"], sends=False
        ),
        INTO_TEXT,
    ],
)

SHORT = ["empty", "NULL", r"\N", "007", "five emoji"]
TEXTS = Family(
    title="Text",
    meaning=meanings.text,
    values={
        "empty": "",
        **plain("NULL", r"\N", "007"),
        "five emoji": "\U0001f600" * 5,
        "six letters": "abcdef",
        "spaces at the end": "abcde  ",
        "quotes and controls": "'\"`\\ \\' %s %(a)s :a ? $1 \t\r\n\\.\n\x1a\x7f",
        "Unicode": "\ufeffe\u0301 \u00e9 \u00df \u0130 \u2028 \uffff \U0010ffff",
        "a NUL character": "a\0b",
        "70,000 bytes": "\u00e9" * 35_000,
    },
    columns=[
        Columns(types=text_without("postgresql")),
        Columns(types=on(postgresql="TEXT"), refuses=["a NUL character"]),
        Columns(types=on(mariadb="TEXT"), refuses=["70,000 bytes"], sends=False),
        Columns(
            types=on(postgresql="VARCHAR(5)", mariadb="VARCHAR(5)", firebird="VARCHAR(5)"),
            keeps=SHORT,
            refuses=["six letters", "spaces at the end"],
        ),
        Columns(
            types=on(mariadb="VARCHAR(9) CHARSET latin1"),
            keeps=["empty", "spaces at the end"],
            refuses=["five emoji"],
        ),
    ],
)

LABELS = Family(
    title="Labels",
    meaning=meanings.text,
    values={"empty": "", **plain("sad", "so so", "SAD", "1", "a,b", "b,a")},
    columns=[
        Columns(
            types=on(
                postgresql="mood_enum", mariadb="ENUM('sad','so so')", duckdb="ENUM('sad','so so')"
            ),
            keeps=["sad", "so so"],
            refuses=["empty", "SAD", "1"],
        ),
        Columns(
            types=on(mariadb="SET('a','b')"),
            keeps=["empty", "a,b"],
            refuses=["sad"],
            becomes={"b,a": "a,b"},
        ),
        Columns(types=on(mariadb="CHAR(5)")),
        AS_TEXT,
    ],
)

BYTES = Family(
    title="Bytes",
    meaning=meanings.hexadecimal,
    values={
        "empty": "",
        "four zeros": "00000000",
        "two letters": "6162",
        "every byte": bytes(range(256)).hex(),
        "70,000 bytes": "ff5c" * 35_000,
    },
    columns=[
        Columns(
            types=on(
                postgresql="BYTEA",
                mariadb="LONGBLOB",
                sqlite="BLOB",
                duckdb="BLOB",
                delta="binary",
                firebird="BLOB",
            )
        ),
        Columns(types=on(mariadb="BLOB"), refuses=["70,000 bytes"], sends=False),
        Columns(types=on(mariadb="BINARY(4)"), keeps=["four zeros"]),
    ],
)

BITS = Family(
    title="Bits",
    meaning=meanings.text,
    values={"00000101": "00000101", "64 ones": "1" * 64},
    columns=[
        Columns(types=on(postgresql="VARBIT", duckdb="BIT")),
        Columns(types=on(postgresql="BIT(8)", mariadb="BIT(8)"), refuses=["64 ones"]),
        Columns(types=on(mariadb="BIT(64)"), keeps=["64 ones"], refuses=[]),
        INTO_TEXT,
    ],
)

UUIDS = Family(
    title="UUIDs",
    meaning=meanings.hexadecimal,
    values={
        "all zeros": "00000000-0000-0000-0000-000000000000",
        "all ones": "ffffffff-ffff-ffff-ffff-ffffffffffff",
        "version 1": "6ccd780c-baba-1026-9564-5b8c656024db",
    },
    columns=[
        Columns(types=on(postgresql="UUID", mariadb="UUID", duckdb="UUID")),
        Columns(types=on(mariadb="BINARY(16)"), stands_in=True),
        Columns(types=TEXT, stands_in=True),
    ],
)

DOCUMENTS = Family(
    title="JSON",
    meaning=meanings.document,
    values={
        **plain("null", "true", "1.5", '"[1]"', '""', "{}"),
        "29 digits in an object": '{"a": 12345678901234567890.123456789}',
        "29 digits alone": "12345678901234567890.123456789",
        "escapes": r'{"\"\\": ["\n\ud83d\ude00", "é%s", null, false, 1e400]}',
        r'"\u0000"': r'"\u0000"',
        "no JSON": "{a",
    },
    columns=[
        Columns(types=on(postgresql="JSON", mariadb="JSON", duckdb="JSON"), refuses=["no JSON"]),
        Columns(types=on(postgresql="JSONB"), refuses=[r'"\u0000"', "no JSON"]),
        Columns(types=on(sqlite="JSON"), refuses=["29 digits alone", "no JSON"]),
        AS_TEXT,
    ],
)

DAYS = ["0001-01-01", "1582-10-10", "2024-02-29", "9999-12-31"]
FAR_DAYS = ["20255-01-01", "0044-03-15 BC"]
INFINITIES = ["infinity", "-infinity"]
DATES = Family(
    title="Dates",
    meaning=meanings.moment,
    values=plain(*DAYS, *FAR_DAYS, *INFINITIES),
    columns=[
        Columns(types=on(postgresql="DATE", sqlite="DATE", duckdb="DATE")),
        Columns(types=on(mariadb="DATE", delta="date", firebird="DATE"), keeps=DAYS),
        Columns(types=on(postgresql="TIMESTAMP", duckdb="TIMESTAMP"), sends=False),
        AS_TEXT,
    ],
)

NO_DATES = Family(
    title="MariaDB's zero dates",
    meaning=meanings.moment,
    values=plain("0000-00-00", "2025-00-15"),
    columns=[
        Columns(types=on(mariadb="DATE"), takes=False),
        Columns(types=on(mariadb="DATETIME; TIMESTAMP(6)"), keeps=["0000-00-00"], takes=False),
        Columns(
            types=everywhere("DATE", delta="date"),
            refuses=["2025-00-15"],
            becomes={"0000-00-00": None},
            sends=False,
        ),
        Columns(types=on(sqlite="DATE"), becomes={"0000-00-00": None}, sends=False),
    ],
)

WHOLE_SECONDS = ["year 1", "year 9999", "midnight", "a skipped hour"]
TO_MICROSECONDS = {"9 places": "2025-07-01 12:00:00.123412"}
TIMESTAMPS = Family(
    title="Times without a zone",
    meaning=meanings.moment,
    values={
        "year 1": "0001-01-01 00:00:00",
        "year 9999": "9999-12-31 23:59:59",
        "midnight": "2025-01-01 00:00:00",
        "a skipped hour": "2025-03-09 02:30:00",
        "2 places": "1969-12-31 23:59:59.75",
        "6 places": "2025-07-01 12:00:00.123412",
        "9 places": "2025-07-01 12:00:00.123412345",
        "year 20255": "20255-01-01 12:00:00",
        "44 BC": "0044-03-15 12:00:00 BC",
        **plain(*INFINITIES),
    },
    columns=[
        Columns(types=on(postgresql="TIMESTAMP", duckdb="TIMESTAMP"), rounds=TO_MICROSECONDS),
        Columns(types=on(sqlite="DATETIME")),
        Columns(
            types=on(mariadb="DATETIME(6)", delta="timestamp_ntz"),
            refuses=["year 20255", "44 BC", *INFINITIES],
            rounds=TO_MICROSECONDS,
        ),
        Columns(
            types=on(duckdb="TIMESTAMP_NS"), refuses=["year 1", "year 9999", "year 20255", "44 BC"]
        ),
        Columns(
            types=on(firebird="TIMESTAMP"),
            keeps=[*WHOLE_SECONDS, "2 places"],
            rounds=dict.fromkeys(["6 places", "9 places"], "2025-07-01 12:00:00.1234"),
        ),
        Columns(
            types=on(postgresql="TIMESTAMP(0)", mariadb="DATETIME", duckdb="TIMESTAMP_S"),
            keeps=WHOLE_SECONDS,
            refuses=[],
            rounds={"2 places": "1970-01-01 00:00:00", "6 places": "2025-07-01 12:00:00"},
        ),
        Columns(
            types=everywhere("DATE", delta="date"),
            keeps=["midnight"],
            refuses=["6 places"],
            sends=False,
        ),
        AS_TEXT,
    ],
)

UNIX_TIMES = ["1970", "2038", "a repeated hour", "its repetition"]
INSTANT = on(
    postgresql="TIMESTAMPTZ", mariadb="TIMESTAMP(6)", duckdb="TIMESTAMPTZ", delta="timestamp"
)
INSTANTS = Family(
    title="Instants",
    meaning=meanings.moment,
    values={
        "1970": "1970-01-01 00:00:01+00",
        "2038": "2038-01-19 03:14:07.999999+00",
        "a repeated hour": "2025-11-02 04:00:00+00",  # in the hostile zone of sources
        "its repetition": "2025-11-02 05:00:00+00",
        "1850": "1850-01-01 00:00:00+00",  # when offsets had seconds
        "year 1": "0001-01-01 00:00:00+00",
        "year 9999": "9999-12-31 23:59:59.999999+00",
        "year 20255": "20255-01-01 12:00:00+00",
        **plain(*INFINITIES),
    },
    columns=[
        Columns(types=on(postgresql="TIMESTAMPTZ", duckdb="TIMESTAMPTZ")),
        Columns(types=on(delta="timestamp"), refuses=["year 20255", *INFINITIES]),
        Columns(types=on(mariadb="TIMESTAMP(6)"), keeps=UNIX_TIMES),
        AS_TEXT,
    ],
)

WITHOUT_ZONE = everywhere("TIMESTAMP", mariadb="DATETIME", sqlite="DATETIME", delta="timestamp_ntz")
LOSING_ZONES = Family(
    title="Instants that lose their zone",
    meaning=meanings.moment,
    values=plain("2025-01-15 23:30:00+00"),
    columns=[Columns(types=INSTANT, takes=False), Columns(types=WITHOUT_ZONE, sends=False)],
    changes_zone=True,
)
GAINING_ZONES = Family(
    title="Times that gain a zone",
    meaning=meanings.moment,
    values=plain("2025-01-15 23:30:00"),
    columns=[Columns(types=WITHOUT_ZONE, takes=False), Columns(types=INSTANT, sends=False)],
    changes_zone=True,
)

TIMES = Family(
    title="Times of day",
    meaning=meanings.duration,
    values=plain("00:00:00", "23:59:59", "12:00:00.75", "12:00:00.123412", "24:00:00"),
    columns=[
        Columns(types=on(postgresql="TIME", mariadb="TIME(6)", sqlite="TIME", duckdb="TIME")),
        Columns(
            types=on(postgresql="TIME(0)", mariadb="TIME"),
            rounds={"12:00:00.75": "12:00:01", "12:00:00.123412": "12:00:00"},
        ),
        Columns(
            types=on(firebird="TIME"),
            refuses=["24:00:00"],
            rounds={"12:00:00.123412": "12:00:00.1234"},
        ),
        AS_TEXT,
    ],
)

TIMES_WITH_ZONES = Family(
    title="Times of day with an offset",
    meaning=meanings.duration,
    values=plain("12:00:00.5+05:45", "00:00:00-15:59", "24:00:00+00"),
    columns=[Columns(types=on(postgresql="TIMETZ", duckdb="TIMETZ")), AS_TEXT],
)

HOURS = ["02:00:00", "25:30:00", "-00:30:00", "-838:59:59", "-00:00:00.000001"]
IN_HOURS = {"1 day": "24:00:00", "-1 days -02:00:00": "-26:00:00"}
DURATIONS = Family(
    title="Durations",
    meaning=meanings.duration,
    values=plain(
        *HOURS,
        "839:00:00",
        "1 day",
        "-1 days -02:00:00",
        "1 year 1 mon",
        "-1 mons +1 day -00:00:01",
        "178000000 years",
    ),
    columns=[
        Columns(types=on(postgresql="INTERVAL", duckdb="INTERVAL")),
        Columns(
            types=on(mariadb="TIME(6)"),
            keeps=HOURS,
            becomes=IN_HOURS,
        ),
        Columns(
            types=on(postgresql="TIME", duckdb="TIME", firebird="TIME"),
            keeps=["02:00:00"],
            refuses=["25:30:00", "-00:30:00", "1 year 1 mon"],
            sends=False,
        ),
        Columns(types=text_without("mariadb"), stands_in=True),
        Columns(types=on(mariadb="LONGTEXT"), becomes=IN_HOURS, stands_in=True),
    ],
)

FLAT = ["[]", "[1, null]"]
ARRAYS = Family(
    title="Arrays of numbers",
    meaning=meanings.document,
    values=plain(*FLAT, "[1.5]", "[2147483648]", "[[1, 2], [3, 4]]", "[[1], [2, 3]]"),
    columns=[
        Columns(types=on(postgresql="INTEGER[]"), keeps=[*FLAT, "[[1, 2], [3, 4]]"]),
        Columns(types=on(duckdb="INTEGER[]", delta="array<integer>"), keeps=FLAT),
        Columns(
            types=on(postgresql="NUMERIC[]", duckdb="DECIMAL(38,10)[]"),
            keeps=[*FLAT, "[1.5]", "[2147483648]"],
            refuses=[],
        ),
        Columns(
            types=on(duckdb="INTEGER[][]"),
            keeps=["[]", "[[1, 2], [3, 4]]", "[[1], [2, 3]]"],
            refuses=["[1, null]"],
        ),
        Columns(types=JSON),
        INTO_TEXT,
    ],
)

TEXT_ARRAYS = Family(
    title="Arrays of text",
    meaning=meanings.document,
    values={
        '["sad", "so so"]': '["sad", "so so"]',
        "awkward elements": r'["", "NULL", null, "a,b", "\"{}\" \\ é", " "]',
    },
    columns=[
        Columns(types=on(postgresql="TEXT[]", duckdb="VARCHAR[]", delta="array<string>")),
        Columns(types=on(postgresql="mood_enum[]"), refuses=["awkward elements"]),
        Columns(types=JSON),
    ],
)

FLOAT_ARRAYS = Family(
    title="Arrays of floats",
    meaning=meanings.document,
    values=plain("[0.30000000000000004, 5e-324]"),
    columns=[
        Columns(types=on(postgresql="FLOAT8[]", duckdb="DOUBLE[]", delta="array<double>")),
        Columns(types=JSON),
    ],
)

INSTANT_ARRAYS = Family(
    title="Arrays of instants",
    meaning=meanings.moments,
    values={
        "a repeated hour": '["2025-11-02 04:00:00.000001+00", "2025-11-02 05:00:00.000001+00"]',
        '["infinity"]': '["infinity"]',
    },
    columns=[
        Columns(types=on(postgresql="TIMESTAMPTZ[]", duckdb="TIMESTAMPTZ[]")),
        Columns(types=on(delta="array<timestamp>"), refuses=['["infinity"]']),
        Columns(types=JSON),
    ],
)

DOCUMENT_ARRAYS = Family(
    title="Arrays of JSON",
    meaning=meanings.document,
    values={
        **plain('[{"a": 1}, {"b": 2}]', '["[1]", "a", true]', "[[1], [2, 3]]"),
        "29 digits": '[{"a": 12345678901234567890.123456789}]',
    },
    columns=[
        Columns(types=on(postgresql="JSONB[]", duckdb="JSON[]")),
        Columns(types=JSON),
        AS_TEXT,
    ],
)

RECORDS = ['{"a": 1, "b": 2}', '{"a": null, "b": null}']
MAPPINGS = Family(
    title="Structs and maps",
    meaning=meanings.document,
    values=plain(*RECORDS, '{"c": 3}', "{}", '{"a": 1.5, "b": 2}'),
    columns=[
        Columns(
            types=on(duckdb="STRUCT(a INTEGER, b INTEGER)", delta="struct<a:integer,b:integer>"),
            keeps=RECORDS,
            refuses=['{"c": 3}', '{"a": 1.5, "b": 2}'],
        ),
        Columns(
            types=on(duckdb="MAP(VARCHAR, INTEGER)", delta="map<string,integer>"),
            refuses=['{"a": 1.5, "b": 2}'],
        ),
        Columns(types=JSON),
    ],
)

OWN_TYPES = {
    "INT4RANGE": ["[1,5)", "empty"],
    "INET": ["10.0.0.1/8"],
    "POINT": ["(0.30000000000000004,1)"],
    "DATERANGE": ["[2025-01-02,infinity)"],
}
OTHERS = Family(
    title="Other types",
    meaning=meanings.text,
    values=plain(*(text for texts in OWN_TYPES.values() for text in texts)),
    columns=[
        *(
            Columns(types=on(postgresql=sql), keeps=texts, refuses=[])
            for sql, texts in OWN_TYPES.items()
        ),
        AS_TEXT,
    ],
)
OTHER_ARRAYS = Family(
    title="Other arrays",
    meaning=meanings.text,
    values=plain('{"1 mon"}', "{infinity,2025-01-02}", "[2:3]={1,2}"),
    columns=[
        Columns(types=on(postgresql="INTERVAL ARRAY"), keeps=['{"1 mon"}'], refuses=[]),
        Columns(types=on(postgresql="DATE ARRAY"), keeps=["{infinity,2025-01-02}"], refuses=[]),
        Columns(types=on(postgresql="BIGINT ARRAY"), keeps=["[2:3]={1,2}"], refuses=[]),
    ],
)

FAMILIES = [
    *(BOOLEANS, INTEGERS, DECIMALS, FLOATS, TEXTS, LABELS, BYTES, BITS, UUIDS, DOCUMENTS),
    *(DATES, NO_DATES, TIMESTAMPS, INSTANTS, LOSING_ZONES, GAINING_ZONES),
    *(TIMES, TIMES_WITH_ZONES, DURATIONS, ARRAYS, TEXT_ARRAYS, FLOAT_ARRAYS, INSTANT_ARRAYS),
    *(DOCUMENT_ARRAYS, MAPPINGS, OTHERS, OTHER_ARRAYS),
]
