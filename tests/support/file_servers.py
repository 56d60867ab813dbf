"""SFTP, FTP and S3 servers on the loopback address.

Each has `.url`, the start of a pattern, and `.write`, `.move` and `.remove` by a path below it.
SFTP and FTP serve the folder `.root`. They refuse to list the folders named in `.closed`, and drop
the connection when asked for one in `.dropping`.
"""

import asyncio
import os
import socket
import stat
import sys
import threading
from contextlib import suppress
from uuid import uuid4

import asyncssh
import fsspec
from pyftpdlib.authorizers import DummyAuthorizer
from pyftpdlib.filesystems import AbstractedFS
from pyftpdlib.handlers import FTPHandler
from pyftpdlib.ioloop import IOLoop
from pyftpdlib.servers import FTPServer

from tests.support.processes import Process
from tests.support.servers import free_port
from tests.support.waiting import wait_until

HOST, USER, PASSWORD = "127.0.0.1", "etl", "s3cr@t-w0rd"


class _FolderServer:
    scheme = ""

    def __init__(self, root):
        self.root = root
        self.closed = set()
        self.dropping = set()
        self.connections = set()
        self.port = None
        (root / "in").mkdir(parents=True)

    @property
    def url(self):
        return f"{self.scheme}://{USER}:{PASSWORD}@{HOST}:{self.port}"

    def write(self, path, text):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(text)

    def move(self, old, new):
        (self.root / new).parent.mkdir(parents=True, exist_ok=True)
        (self.root / old).rename(self.root / new)

    def remove(self, path):
        (self.root / path).unlink()


class Disk(_FolderServer):
    """The local disk, for tests that hold everywhere."""

    @property
    def url(self):
        return str(self.root)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass


class Sftp(_FolderServer):
    scheme = "sftp"

    def __enter__(self):
        outer = self

        class Login(asyncssh.SSHServer):
            def connection_made(self, connection):
                self.connection = connection
                outer.connections.add(connection)

            def connection_lost(self, error):
                outer.connections.discard(self.connection)

            def password_auth_supported(self):
                return True

            def validate_password(self, user, password):
                return (user, password) == (USER, PASSWORD)

        class Folders(asyncssh.SFTPServer):
            def __init__(self, channel):
                super().__init__(channel, chroot=os.fsencode(outer.root))

            async def scandir(self, path):
                folder = os.fsdecode(path).strip("/")
                if folder in outer.closed:
                    raise asyncssh.SFTPPermissionDenied("Permission denied")
                async for name in super().scandir(path):
                    yield name
                    if folder in outer.dropping:
                        self.connection.abort()

        async def listen():
            key = asyncssh.generate_private_key("ssh-ed25519")
            options = {"server_host_keys": [key], "sftp_factory": Folders, "config": None}
            return await asyncssh.create_server(Login, HOST, 0, **options)

        self._loop = asyncio.new_event_loop()
        self._server = self._loop.run_until_complete(listen())
        self.port = self._server.get_port()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        # Or paramiko would try the keys of whoever runs the tests.
        fsspec.config.conf["sftp"] = {"allow_agent": False, "look_for_keys": False}
        return self

    def hang_up(self):
        for connection in list(self.connections):
            self._loop.call_soon_threadsafe(connection.abort)
        wait_until(lambda: not self.connections)

    def __exit__(self, *_):
        del fsspec.config.conf["sftp"]
        self._loop.call_soon_threadsafe(self._server.close)
        self.hang_up()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


class Ftp(_FolderServer):
    """`without` names commands that the server lacks, as vsftpd lacks MLSD and MLST.

    It gives file times in a zone that is `.hours_east` of UTC.
    """

    scheme = "ftp"

    def __init__(self, root, without=()):
        super().__init__(root)
        self.hours_east = 0
        self._without = without
        self._stopping = False
        self._hanging_up = False

    def __enter__(self):
        outer = self

        class Folders(AbstractedFS):
            def chdir(self, path):
                os.stat(os.path.join(path, "."))  # the original moves the whole process there
                self.cwd = self.fs2ftp(path)

            def stat(self, path):
                found = list(super().stat(path))
                found[stat.ST_MTIME] += outer.hours_east * 3600
                return os.stat_result(found)

            def getmtime(self, path):
                return self.stat(path).st_mtime

            def listdir(self, path):
                folder = self.fs2ftp(path).strip("/")
                if folder in outer.closed:
                    raise PermissionError(13, "Permission denied")
                if folder in outer.dropping:
                    self.cmd_channel.socket.shutdown(socket.SHUT_RDWR)
                return super().listdir(path)

        class Handler(FTPHandler):
            abstracted_fs = Folders
            authorizer = DummyAuthorizer()
            auth_failed_timeout = 0

            def on_connect(self):
                outer.connections.add(self)

            def on_disconnect(self):
                outer.connections.discard(self)

        commands = FTPHandler.proto_cmds.items()
        Handler.proto_cmds = {name: how for name, how in commands if name not in self._without}
        Handler.authorizer.add_user(USER, PASSWORD, str(self.root), perm="elrdf")
        self._server = FTPServer((HOST, 0), Handler, ioloop=IOLoop())
        self.port = self._server.address[1]
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()
        return self

    def _serve(self):
        while not self._stopping:
            self._server.ioloop.loop(timeout=0.01, blocking=False)
            if self._hanging_up:
                for connection in list(self.connections):
                    connection.close()
        self._server.close_all()

    def hang_up(self):
        self._hanging_up = True
        wait_until(lambda: not self.connections)
        self._hanging_up = False

    def __exit__(self, *_):
        self._stopping = True
        self._thread.join()


class Moto:
    """The S3 server, which takes a while to start. `bucket()` is for one test."""

    def __enter__(self):
        self.port = free_port()
        command = (sys.executable, "-m", "moto.server", "-H", HOST, "-p", str(self.port))
        self._process = Process(*command, env=Bucket.ENVIRONMENT)
        wait_until(self._answers)
        return self

    def _answers(self):
        assert self._process.returncode is None, self._process.output
        with suppress(OSError), socket.create_connection((HOST, self.port)):
            return True

    def bucket(self):
        return Bucket(f"http://{HOST}:{self.port}")

    def __exit__(self, *_):
        self._process.close()


class Bucket:
    ENVIRONMENT = {  # noqa: RUF012
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": HOST,
        "no_proxy": HOST,
    }

    def __init__(self, endpoint):
        self.name = f"bucket-{uuid4().hex}"
        self.url = f"s3://{self.name}"
        self.endpoint = endpoint

    def __enter__(self):
        self._environment = {name: os.environ.get(name) for name in self.ENVIRONMENT}
        os.environ.update(self.ENVIRONMENT)
        fsspec.config.conf["s3"] = {
            "key": "dummy",
            "secret": "dummy",
            "endpoint_url": self.endpoint,
            "client_kwargs": {"region_name": "us-east-1"},
        }
        self._call("create_bucket")
        return self

    def _call(self, method, **arguments):
        return fsspec.filesystem("s3").call_s3(method, Bucket=self.name, **arguments)

    def write(self, path, text):
        self._call("put_object", Key=path, Body=text.encode())

    def move(self, old, new):
        self._call("copy_object", Key=new, CopySource={"Bucket": self.name, "Key": old})
        self.remove(old)

    def remove(self, path):
        self._call("delete_object", Key=path)

    def __exit__(self, *_):
        del fsspec.config.conf["s3"]
        for name, value in self._environment.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
