"""What the text of a statement says about it, for a server that cannot be asked."""

from __future__ import annotations

import re

ENDINGS = (
    r"(commit|abort|(begin|start)\s+(distributed\s+)?tran(saction)?|(begin|end)(?=\s*(;|$))"
    r"|rollback(?!\s+(work\s+|transaction\s+)?to\b))\b"
)
"""A pattern for the statements that end a transaction."""
DDL = (
    r"(create|alter(?!\s+session)|drop|truncate|rename|grant|revoke|comment|analyze|purge"
    r"|flashback|(no)?audit|(dis)?associate)\b"
)
"""A pattern for the statements that commit by themselves on some servers."""

_CHANGES_NOTHING = re.compile(
    r"(?is)[\s(]*((select|with)\b(?=.*\bfrom\b)(?!.*\b(into|insert|update|delete|merge|exec\w*)\b)"
    r"|(show|savepoint|release|rollback|save\s+transaction)\b|if @@trancount = 0 begin)"
)
_LITERAL = re.compile(r"'[^'\n]*'")
_NAME = r"""(?:"[^"]+"|`[^`]+`|\[[^]]+]|[\w$]+)"""
_WRITTEN = re.compile(
    r"(?is)(?:\s|--[^\n]*\n|/\*.*?\*/)*(?:insert|update(?:\s+or\s+insert)?|delete|merge)\s+"
    rf"(?:(?:into|from)\s+)?(?:({_NAME})\.)?({_NAME})(?![\w$.])"
)

SchemaAndTable = tuple[str | None, str]


def may_write(sql: str) -> bool:
    """False only for a statement that is known to change nothing."""
    return not _CHANGES_NOTHING.match(_LITERAL.sub("''", sql))


def written_table(sql: str) -> SchemaAndTable | None:
    """The table of an INSERT, UPDATE, DELETE or MERGE, in lower case and without quotes."""
    match = _WRITTEN.match(sql)
    if not match:
        return None
    schema, table = match.groups()
    return _unquoted(schema) if schema else None, _unquoted(table)


def _unquoted(name: str) -> str:
    return name.strip('"`[]').lower()
