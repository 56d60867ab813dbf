"""Reading the connection string in a URL's option `odbc_connect`."""

from __future__ import annotations

import re

OPTION = "odbc_connect"

# In braces a value may hold a semicolon, and a closing brace is doubled.
_ATTRIBUTE = re.compile(r"([^=;]+)=\s*(\{(?:[^}]|\}\})*\}|\{.*|[^;]*)", re.DOTALL)
_PLACE = ("driver", "dsn", "server", "address", "addr", "port", "database")


def attributes(text: str) -> dict[str, str]:
    """By keyword in lower case. Of a repeated keyword the first counts, as in ODBC."""
    found: dict[str, str] = {}
    for keyword, value in _ATTRIBUTE.findall(text):
        is_braced = value.startswith("{")
        plain = value[1:-1].replace("}}", "}") if is_braced else value.strip()
        found.setdefault(keyword.strip().lower(), plain)
    return found


def place_only(text: str) -> str:
    """The attributes that say where the database is. None of them is a secret."""
    return ";".join(
        f"{keyword.strip()}={value}"
        for keyword, value in _ATTRIBUTE.findall(text)
        if keyword.strip().lower() in _PLACE
    )
