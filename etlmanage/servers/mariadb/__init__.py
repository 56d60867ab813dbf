"""MariaDB and MySQL."""

from etlmanage.servers.mariadb.server import server

__all__ = ["server"]
