"""A real Postgres server, and a pgbouncer in transaction mode before it. It needs no pytest."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
from contextlib import ExitStack
from pathlib import Path
from uuid import uuid4

import psycopg

PASSWORD = "hunter2-of-the-tests"


def program(name):
    """Find a program on PATH, or where Debian keeps it."""
    folders = [*sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True), "/usr/sbin"]
    return shutil.which(name) or shutil.which(name, path=os.pathsep.join(map(str, folders)))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Server:
    """A server on 127.0.0.1 for the length of a `with` block. `durable` keeps `fsync` on."""

    def __init__(self, *, durable=False):
        self.port, self._pooler_port = free_port(), None
        self._durable = durable
        # Neither program runs as root.
        self._as_user = {"user": "nobody"} if os.name == "posix" and os.getuid() == 0 else {}

    def __enter__(self):
        with ExitStack() as self._stack:
            made = tempfile.TemporaryDirectory(prefix="teamrunner-postgres-")
            self._folder = Path(self._stack.enter_context(made))
            (self._folder / "password").write_text(PASSWORD)
            if self._as_user:
                shutil.chown(self._folder, **self._as_user)
            options = "-D data -U app -A password --pwfile password -E UTF8 --no-locale --no-sync"
            subprocess.run(
                [program("initdb"), *options.split()],
                cwd=self._folder,
                check=True,
                stdout=subprocess.DEVNULL,
                **self._as_user,
            )
            self.start()
            self._stack.callback(self.stop)
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *error):
        self._stack.close()

    @property
    def pid(self):
        return self._process.pid

    def dsn(self, database="postgres", *, pooled=False):
        port = self._pooler() if pooled else self.port
        return f"postgresql://app:{PASSWORD}@127.0.0.1:{port}/{database}"

    def new_database(self, *, pooled=False):
        """Return the address of an empty database."""
        execute(self.dsn(), f"CREATE DATABASE {(name := f'test_{uuid4().hex}')}")
        return self.dsn(name, pooled=pooled)

    def drop_database(self, dsn):
        execute(self.dsn(), f"DROP DATABASE {dsn.rpartition('/')[2]} WITH (FORCE)")

    def start(self):
        settings = [f"port={self.port}", "listen_addresses=127.0.0.1", "unix_socket_directories="]
        settings += ["max_connections=200", f"fsync={self._durable}"]
        command = [program("postgres"), "-D", "data", *(f"--{each}" for each in settings)]
        self._process = self._launch(command, "ready to accept connections")

    def stop(self):
        """Stop as in a crash: with no checkpoint, and no goodbye to clients."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()

    def restart(self):
        self.stop()
        self.start()

    def _pooler(self):
        if self._pooler_port is None:
            port = free_port()
            (self._folder / "users").write_text(f'"app" "{PASSWORD}"\n')
            (self._folder / "pgbouncer.ini").write_text(
                f"[databases]\n* = host=127.0.0.1 port={self.port}\n[pgbouncer]\n"
                f"listen_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
                "auth_type = plain\nauth_file = users\npool_mode = transaction\n"
                "default_pool_size = 3\nserver_round_robin = 1\nmax_client_conn = 500\n"
            )
            pooler = self._launch([program("pgbouncer"), "pgbouncer.ini"], "process up")
            self._stack.callback(pooler.wait)
            self._stack.callback(pooler.kill)
            self._pooler_port = port
        return self._pooler_port

    def _launch(self, command, ready):
        """Start a server, and return once its log says that it is ready."""
        process = subprocess.Popen(
            command, cwd=self._folder, stderr=subprocess.PIPE, text=True, **self._as_user
        )
        said = []
        for line in process.stderr:
            if ready in line:
                threading.Thread(target=_drain, args=[process.stderr], daemon=True).start()
                return process
            said.append(line)
        raise RuntimeError(f"{command[0]} ended with {process.wait()}: {''.join(said)}")


def _drain(log):
    with log:
        while log.buffer.read1():
            pass


def execute(dsn, statement, values=None):
    with psycopg.connect(dsn, autocommit=True) as connection:
        cursor = connection.execute(statement, values)
        return cursor.fetchall() if cursor.description else None
