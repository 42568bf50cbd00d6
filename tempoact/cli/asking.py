"""The commands that operate a running server. They import only what a client needs."""

import argparse
import json
import math
import time
from pathlib import Path
from typing import Any

from tempoact.bench.tables import print_table
from tempoact.cli import arguments
from tempoact.cli.arguments import DEFAULT_ADDRESS, Commands, Options, add_command
from tempoact.errors import Error
from tempoact.sdk import operations
from tempoact.sdk.blocking import Client, connect
from tempoact.sdk.connection import Connection
from tempoact.transport import curve

_WORKER_COLUMNS = ("id", "state", "pid", "device", "sessions", "active", "slots")
_SESSION_COLUMNS = ("id", "state", "worker", "epoch", "next_index", "handoffs", "handoff_path")
_NAME_COLUMNS = ("name", "state", "model", "version", "next_index", "bytes", "last_used")


def _add_listing(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "address",
        nargs="?",
        default=DEFAULT_ADDRESS,
        help="the hub's address (default: %(default)s)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of tables")


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "status", show_status)
    _add_listing(parser)
    parser.add_argument(
        "--session", metavar="ID_OR_LABEL", help="show this session's late chunks, and their causes"
    )
    arguments.add_access(parser)

    parser = add_command(commands, "sessions", show_sessions)
    _add_listing(parser)
    parser.add_argument("--delete", metavar="NAME", help="delete this named session for good")
    parser.add_argument(
        "--owner", help="the key whose session to delete, if several have that name"
    )
    arguments.add_access(parser)

    parser = add_command(commands, "drain", drain)
    parser.add_argument("worker", help="the worker's id")
    parser.add_argument(
        "--address", default=DEFAULT_ADDRESS, help="the hub's address (default: %(default)s)"
    )
    parser.add_argument("--undo", action="store_true", help="let the worker take sessions again")
    arguments.add_access(parser)

    parser = add_command(commands, "keygen", generate_key)
    parser.add_argument(
        "folder", type=Path, help="the folder of the hub's keys, which is made if it is missing"
    )
    parser.add_argument(
        "--role",
        choices=curve.ROLES,
        help="the role of the new key (default: one key for each role)",
    )
    parser.add_argument("--name", help="the new key's name (default: its role)")


def show_status(options: Options) -> None:
    """Show a server's workers and sessions."""
    with _connect(options.address, options) as server:
        status = server.status(session=options.session)
    if options.json:
        print(json.dumps(status, indent=2))  # in ASCII, so that no label can steer a terminal
    elif options.session is not None:
        _print_late_chunks(options.session, status["late_chunks"])
    else:
        _print_overview(options.address, status)


def _print_overview(address: str, status: dict[str, Any]) -> None:
    workers, sessions = status["workers"], status["sessions"]
    print(f"{address} is {status['state']}: {len(workers)} workers, {len(sessions)} sessions")
    labelled = ("label",) if any(each["label"] for each in sessions) else ()
    versions = [
        {"model": name, "version": version.get("fingerprint")} | version
        for name, model in status["models"].items()
        for version in model["versions"] or [{"workers": 0, "sessions": 0}]
    ]
    several = ("model", "version") if len(versions) > 1 else ()
    for rows, columns in (
        (versions if several else [], (*several, "current", "workers", "sessions")),
        (workers, _WORKER_COLUMNS + several),
        (sessions, _SESSION_COLUMNS + several + labelled),
    ):
        if rows:
            print()
            print_table([{column: row.get(column) for column in columns} for row in rows])
    paths = {each["id"]: each["fast_paths"] for each in workers}
    if kinds := sorted({kind for used in paths.values() for kind in used}):
        print()
        print_table(
            [{"id": name} | {k: used.get(k) for k in kinds} for name, used in paths.items()]
        )


def _print_late_chunks(name: str, sessions: list[dict[str, Any]]) -> None:
    if not sessions:
        raise Error("unknown_session", f"no open or recent session has the id or label {name!r}")
    for number, session in enumerate(sessions):
        label = f" {session['label']!r}" if session["label"] else ""
        causes = ", ".join(f"{cause} {count}" for cause, count in session["causes"].items())
        print(
            "\n" * bool(number) + f"session {session['id']}{label}",
            "has ended." if session["ended"] else "is open.",
            f"Late chunks: {causes or 'none'}.",
        )
        print_table(session["recent"])


def show_sessions(options: Options) -> None:
    """List the named sessions in a server's store, or delete one."""
    if options.owner is not None and options.delete is None:
        raise Error("bad_config", "--owner needs --delete")
    hub = Connection(options.address, options.key, options.insecure, options.timeout)
    with Client(hub) as server:
        if options.delete is not None:
            server.delete(options.delete, owner=options.owner)
            print(f"deleted {options.delete!r}")
            return
        sessions = hub.run(operations.sessions(hub.actor))
    if options.json:
        print(json.dumps(sessions, indent=2))
        return
    print(f"{options.address} has {len(sessions)} named sessions")
    columns = _NAME_COLUMNS + ("owner",) * any(each["owner"] for each in sessions)
    for each in (each for each in sessions if "used_at" in each):
        each["last_used"] = time.strftime("%Y-%m-%d %H:%M", time.localtime(each["used_at"]))
    print_table(
        [{column: each.get(column) for column in columns} for each in sessions], most_width=40
    )


def drain(options: Options) -> None:
    """Move every session off a worker, and give it no new ones."""
    with _connect(options.address, options) as server:
        # Sessions of a replaced version may stay for hours. A hub that dies ends the wait.
        server.drain(options.worker, undo=options.undo, timeout=math.inf)
    print(f"{options.worker} {'takes sessions again' if options.undo else 'is drained'}")


def generate_key(options: Options) -> None:
    """Make a key, and add it to the hub's allow-list."""
    if options.name and not options.role:
        raise Error("bad_config", "--name needs --role")
    for role in [options.role] if options.role else curve.ROLES:
        print(f"{role}: {curve.generate_key(options.folder, role, options.name or role)}")


def _connect(address: str, options: Options) -> Client:
    return connect(address, timeout=options.timeout, key=options.key, insecure=options.insecure)
