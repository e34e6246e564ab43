"""A throwaway PostgreSQL server, which listens only on a socket in its own directory."""

import contextlib
import os
import secrets
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

PASSWORD = secrets.token_hex(8)


def find_programs():
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))  # It keeps them off PATH.
    initdb = debian[-1] if debian else shutil.which("initdb")
    if initdb is None:
        raise FileNotFoundError("PostgreSQL's initdb was not found: install PostgreSQL")
    return Path(initdb).resolve().parent


class Server:
    def __init__(self, directory):
        self.directory = directory
        self._programs = find_programs()
        self._process = None
        self._options = {"cwd": directory, "stderr": subprocess.STDOUT}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            shutil.chown(directory, "postgres")
            self._options |= {"user": "postgres", "group": "postgres", "extra_groups": []}
        (directory / "password").write_text(PASSWORD)
        (directory / "password").chmod(0o644)
        options = "-D data -U owner --pwfile=password -A scram-sha-256 -E UTF8 --no-locale -N"
        command = [self._programs / "initdb", *options.split()]
        made = subprocess.run(command, stdout=subprocess.PIPE, text=True, **self._options)
        assert made.returncode == 0, made.stdout

    def start(self):
        if self._process is not None:
            return
        command = [self._programs / "postgres", "-D", "data", "-h", "", "-k", self.directory]
        log = self.directory / "log"
        with log.open("a") as file:
            self._process = subprocess.Popen(command, stdout=file, **self._options)
        ready = [self._programs / "pg_isready", "-q", "-h", self.directory]
        give_up = time.monotonic() + 60
        while subprocess.run(ready).returncode:
            assert self._process.poll() is None, log.read_text()
            assert time.monotonic() < give_up, log.read_text()
            time.sleep(0.02)

    def crash(self):
        """An immediate shutdown: no checkpoint, so the next start has to recover."""
        if self._process is not None:
            self._process.send_signal(signal.SIGQUIT)
            self._process.wait()
            self._process = None

    def create(self, options="", name=None):
        name = name or f"test_{secrets.token_hex(4)}"
        Database(self, "postgres").sql(f"CREATE DATABASE {name} {options}")
        return Database(self, name)


@contextlib.contextmanager
def run_server():
    # Not pytest's directory: the user postgres cannot enter it, and a socket's path must be short.
    with tempfile.TemporaryDirectory(prefix="trio-agent-") as directory:
        server = Server(Path(directory))
        try:
            server.start()
            yield server
        finally:
            server.crash()


class Database:
    def __init__(self, server, name):
        self.server, self.name = server, name
        self.url = f"postgresql://owner:{PASSWORD}@/{name}?host={server.directory}"

    def connect(self):
        import psycopg  # Not at the top: these tests are collected without the extra too.

        return psycopg.connect(self.url, autocommit=True, application_name="test")

    def sql(self, statement, *values):
        """The first column of the result."""
        with self.connect() as connection:
            cursor = connection.execute(statement, values or None)
            return [row[0] for row in cursor] if cursor.description else []

    def backends(self, query="%"):
        """The server's processes for the stores' connections whose last query is like this."""
        return self.sql(
            "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND query LIKE %s"
            " AND backend_type = 'client backend' AND application_name <> 'test'",
            query,
        )

    def leased(self):
        """Expired leases count: a reply that ends has to give its lease back."""
        return self.sql("SELECT id FROM trio_agent_conversations WHERE token IS NOT NULL")
