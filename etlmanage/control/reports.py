"""Where the dashboard imports `unknown_id` from."""

from etlmanage.control.queries.trace import unknown_id

__all__ = ["unknown_id"]
