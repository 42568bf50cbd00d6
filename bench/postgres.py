"""A private PostgreSQL server on loopback, for tests and benchmarks."""

import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from tempoact.errors import Error, require

_START_TIMEOUT_S = 60.0


def find_programs() -> Path | None:
    """Debian keeps them off the PATH."""
    debian = map(str, Path("/usr/lib/postgresql").glob("*/bin"))
    found = shutil.which("initdb", path=os.pathsep.join([*os.get_exec_path(), *debian]))
    return Path(found).resolve().parent if found else None


class Postgres:
    def __init__(self, programs: Path, folder: Path) -> None:
        self.password = secrets.token_hex(8)
        self._programs, self._folder = programs, folder
        self._user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        self._address = f"postgresql://tempoact:{self.password}@127.0.0.1:{self._port}/postgres"
        (folder / "password").write_text(self.password)
        if self._user:
            shutil.chown(folder, self._user)
        options = ["--no-sync", "-U", "tempoact", "--auth=scram-sha-256", "--pwfile=password"]
        if self._spawn("initdb", "-D", "data", *options).wait():
            raise Error("start_failed", f"initdb failed: {(folder / 'log').read_text()[-1000:]}")

    def new_store(self) -> str:
        """Return its address. A schema is quick to make, and a database would slow each restart."""
        self.run(self._address, f"CREATE SCHEMA {(name := 's' + secrets.token_hex(4))}")
        return f"{self._address}?options=-csearch_path%3D{name}"

    @staticmethod
    def run(address: str, sql: str) -> list[Any]:
        with require("psycopg", "postgres").connect(address, autocommit=True) as connection:
            cursor = connection.execute(sql)
            return list(cursor) if cursor.description else []

    def start(self) -> None:
        options = ["-D", "data", "-h", "127.0.0.1", "-p", str(self._port), "-k", ""]
        self._server = self._spawn("postgres", *options)
        deadline = time.monotonic() + _START_TIMEOUT_S
        while self._server.poll() is None and time.monotonic() < deadline:
            with suppress(require("psycopg", "postgres").OperationalError):
                self.run(self._address, "SELECT 1")
                return
            time.sleep(0.05)
        log = (self._folder / "log").read_text()
        raise Error("start_failed", f"PostgreSQL did not start: {log[-1000:]}")

    def kill(self) -> None:
        """All its processes, with SIGKILL. It can be started again."""
        if self._server.poll() is None:
            server = psutil.Process(self._server.pid)
            server.suspend()  # or it would start others
            children = server.children()
            for each in (server, *children):
                with suppress(psutil.NoSuchProcess):
                    each.kill()
            self._server.wait()
            while any(map(_is_running, children)):
                time.sleep(0.005)

    def _spawn(self, program: str, *arguments: str) -> subprocess.Popen[bytes]:
        with (self._folder / "log").open("ab") as log:
            command = [str(self._programs / program), *arguments]
            return subprocess.Popen(
                command, cwd=self._folder, user=self._user, stdout=log, stderr=log
            )


@contextmanager
def running_postgres() -> Iterator[Postgres]:
    if (programs := find_programs()) is None:
        raise Error("start_failed", "PostgreSQL is not installed: apt-get install postgresql")
    with tempfile.TemporaryDirectory(prefix="tempoact-postgres-") as folder:
        server = Postgres(programs, Path(folder))
        server.start()
        try:
            yield server
        finally:
            server.kill()


def _is_running(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False
