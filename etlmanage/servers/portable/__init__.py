"""Any other SQLAlchemy dialect: plain SQL through Core, and nothing taken on trust.

The packages firebird, mssql and oracle add what is known of those servers.
"""

from etlmanage.servers.portable.server import server

__all__ = ["server"]
