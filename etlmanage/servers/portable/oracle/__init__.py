"""What the portable path knows of Oracle, from its manual. No test has run it."""

from etlmanage.servers.portable.oracle.server import server

__all__ = ["server"]
