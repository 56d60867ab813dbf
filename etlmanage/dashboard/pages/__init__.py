"""What each page shows: a module for each, which gives the values of its template."""

from typing import Any

Page = dict[str, Any]
