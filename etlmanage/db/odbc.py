"""Reading the connection string in a URL's option `odbc_connect`."""

from __future__ import annotations

import re

OPTION = "odbc_connect"

# In braces a value may hold a semicolon, and a closing brace is doubled.
_ATTRIBUTE = re.compile(r"([^=;]+)=\s*(\{(?:[^}]|\}\})*\}|\{.*|[^;]*)", re.DOTALL)
_PLACE_KEYWORDS = ("driver", "dsn", "server", "address", "addr", "port", "database")


def attributes(text: str) -> dict[str, str]:
    """The values by keyword in lower case. Of a repeated keyword the first counts, as in ODBC."""
    values: dict[str, str] = {}
    for keyword, value in _ATTRIBUTE.findall(text):
        values.setdefault(keyword.strip().lower(), _unquoted(value))
    return values


def _unquoted(value: str) -> str:
    if value.startswith("{"):
        return value[1:-1].replace("}}", "}")
    return value.strip()


def place_only(text: str) -> str:
    """The attributes that say where the database is. None of them is a secret."""
    return ";".join(
        f"{keyword.strip()}={value}"
        for keyword, value in _ATTRIBUTE.findall(text)
        if keyword.strip().lower() in _PLACE_KEYWORDS
    )
