"""A throwaway Firebird server, as those of servers.py. It is only ever a target."""

import os
import shutil
import socket
from contextlib import suppress
from importlib.util import find_spec

from tests.support.servers import HOST, OWNER, PASSWORD, MissingProgram, Server, find_program


class Firebird(Server):
    name = system_user = "firebird"
    scheme = "firebird+firebird"

    def _install(self):
        folders = [*os.get_exec_path(), "/usr/sbin"]
        self.program = find_program("firebird", folders=folders)
        if not find_spec("sqlalchemy_firebird"):
            raise MissingProgram("sqlalchemy-firebird is not installed; it needs Python 3.11")
        self._configure()
        setup = f"""
            CREATE DATABASE '{self.folder}/security.fdb';
            CREATE USER {OWNER} PASSWORD '{PASSWORD}';
            COMMIT;
            CREATE DATABASE '{self.folder}/empty.fdb' USER {OWNER} DEFAULT CHARACTER SET UTF8;
        """
        isql = find_program("isql-fb", folders=folders)
        self._run(*self._here(isql, "-bail", "-user", "SYSDBA", "-i", self._write("setup", setup)))
        if not self.durable:
            gfix = find_program("gfix", folders=folders)
            self._run(*self._here(gfix, "-user", OWNER, "-write", "async", "empty.fdb"))

    def _configure(self, **more):
        settings = {
            "SecurityDatabase": self.folder / "security.fdb",
            "DatabaseAccess": f"Restrict {self.folder}",
            "RemoteBindAddress": HOST,
            "WireCrypt": "Disabled",
            **more,
        }
        self._write("firebird.conf", "".join(f"{k} = {v}\n" for k, v in settings.items()))

    def _here(self, *command):
        """With this folder's settings and lock files, and none of the system's."""
        places = (f"{name}={self.folder}" for name in ("FIREBIRD", "FIREBIRD_LOCK", "FIREBIRD_TMP"))
        return ["env", *places, *command]

    def _command(self):
        self._configure(RemoteServicePort=self.port, **self.settings)
        return self._here(self.program)

    def _answers(self):
        if self.process.poll() is not None:
            raise RuntimeError(f"{self.name} did not start:\n{self.log.read_text()}")
        with suppress(OSError), socket.create_connection((HOST, self.port)):
            return True
        return False

    def url(self, database, user=OWNER):
        return super().url(f"{self.folder}/{database}.fdb", user) + "?charset=UTF8"

    def _create_database(self, database):
        file = shutil.copy(self.folder / "empty.fdb", self.folder / f"{database}.fdb")
        if self._account:
            os.chown(file, self._account["user"], self._account["group"])

    def drop_database(self, url):
        """The file goes with the folder: the server would take its inode's next owner for it."""
