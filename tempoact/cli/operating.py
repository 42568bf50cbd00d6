"""The commands that run a server or join one."""

import argparse
import os
import re
import secrets
import signal
import socket
from contextlib import ExitStack
from typing import Any

from tempoact.actors.messages import cluster
from tempoact.cli import arguments, log_output
from tempoact.cli.arguments import DEFAULT_ADDRESS, Commands, Options, add_command
from tempoact.config import load_config
from tempoact.errors import Error
from tempoact.runtime import children, signals, teardown
from tempoact.runtime.child_main import run_worker
from tempoact.runtime.joined import LEAVING_GRACE_S, Joined
from tempoact.runtime.probes import ProbeServer
from tempoact.runtime.serving import start, watch
from tempoact.runtime.worker import Worker, WorkerSpec
from tempoact.sdk import operations
from tempoact.sdk.blocking import Client
from tempoact.sdk.connection import Connection
from tempoact.transport import curve
from tempoact.transport.address import host_towards
from tempoact.transport.sockets import Context
from tempoact.transport.users import is_served_by_own_user

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "serve", serve)
    parser.add_argument("named_config", nargs="?", metavar="CONFIG", help="the same as --config")
    arguments.add_config(parser)
    parser.add_argument(
        "--workers",
        type=arguments.whole,
        help="the number of workers to start (default: the config's)",
    )
    parser.add_argument(
        "--bind",
        metavar="ADDRESS",
        help=f"the hub's address (default: the config's, or {DEFAULT_ADDRESS})",
    )
    parser.add_argument("--keys", metavar="FOLDER", help="a folder from tempoact keygen")
    parser.add_argument(
        "--insecure",
        action="store_const",
        const=True,
        help="allow plain text on an address other than loopback",
    )
    parser.add_argument(
        "--web",
        nargs="?",
        const="",
        metavar="HOST:PORT",
        help="serve the web page too, by default on a free port of loopback",
    )
    _add_supervision(parser)

    parser = add_command(commands, "worker", work)
    parser.add_argument(
        "--join",
        required=True,
        action="append",
        metavar="ADDRESS",
        help="the hub's address; repeat it for several hubs",
    )
    parser.add_argument(
        "--id", help="the worker's id (default: the host's name and a random ending)"
    )
    parser.add_argument("--pool", metavar="NAME", help="which of the hub's models it serves")
    parser.add_argument(
        "--upgrade",
        action="store_true",
        help="make this worker's version of the model the current one",
    )
    parser.add_argument(
        "--device", help="where the model runs; cuda means cuda:$LOCAL_RANK (default: the hub's)"
    )
    parser.add_argument(
        "--grace",
        type=arguments.positive,
        default=LEAVING_GRACE_S,
        metavar="SECONDS",
        help="the time to hand its sessions over after SIGTERM (default: %(default)g)",
    )
    arguments.add_config(parser)
    arguments.add_access(parser)
    _add_supervision(parser)
    parser.set_defaults(timeout=60.0)


def _add_supervision(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--probe-bind", metavar="HOST:PORT", help="serve /healthz and /readyz")
    log_output.add_arguments(parser)


def serve(options: Options) -> None:
    """Run a server until Ctrl-C or SIGTERM."""
    options.config = arguments.one_of("config", options.named_config, options.config)
    if options.config is None and {"model", "models"}.isdisjoint(arguments.read_overrides(options)):
        raise Error("bad_config", "say what to serve, as in --config demo or --model module:Class")
    if options.web is not None:
        options.web = {"bind": options.web} if options.web else {}
    flags = ("workers", "bind", "keys", "insecure", "web", "probe_bind")
    config = arguments.read_config(options, *flags, bind=DEFAULT_ADDRESS)
    signals.handle(_STOP_SIGNALS, signal.default_int_handler)
    try:
        with (
            log_output.writing(options, "server"),
            teardown.ending_descendants(),
            start(config, listening=lambda at: print(f"listening on {at}", flush=True)) as runtime,
        ):
            for name, address in runtime.addresses.items():
                if name != "hub":
                    print(f"{name} on {address}")
            workers = sum(pool.workers for pool in config.pools().values())
            state = f"ready, with {workers} workers" if workers else "ready for workers to join"
            print(f"{state}; Ctrl-C stops", flush=True)
            watch(runtime)
    except KeyboardInterrupt:
        print("stopped")


def work(options: Options) -> None:
    """Join a running hub as a worker, with the hub's config unless given another."""
    worker_id = options.id or _new_worker_id()
    with ExitStack() as cleanup:
        joined = Joined(options.grace)
        cleanup.enter_context(log_output.writing(options, worker_id))
        if options.probe_bind is not None:
            probes = ProbeServer(options.probe_bind, lambda _: joined.find_obstacle())
            print(f"probes on {probes.url}", flush=True)
        worker = joined.worker = _build_worker(worker_id, options)
        print(f"worker {worker_id} is joining {' or '.join(options.join)}", flush=True)
        cleanup.enter_context(teardown.ending_descendants())

        def finish() -> None:
            cleanup.close()
            if worker.failure:
                log_output.print_failure(options, str(worker.failure))

        run_worker(worker, finish)


def _new_worker_id() -> str:
    """Containers can share both a host's name and a process id, so neither tells workers apart."""
    host = re.sub(r"[^A-Za-z0-9_-]", "_", socket.gethostname().partition(".")[0])
    return f"{host[-55:].lstrip('-') or 'worker'}-{secrets.token_hex(4)}"  # Pods differ at the end


def _build_worker(worker_id: str, options: Options) -> Worker:
    hub = Connection(options.join, options.key, options.insecure, options.timeout)
    hub.greet()
    with Client(hub):
        shared = hub.run(operations.configure(hub.actor, options.pool, cluster.RELEASE))
    address, *other_hubs = hub.addresses
    if not (options.key or options.insecure or is_served_by_own_user(address, options.timeout)):
        text = "belongs to another user, whose config would name the code that runs here"
        raise Error("forbidden", f"{address} {text}: use keys (see tempoact keygen)")
    overrides = arguments.read_overrides(options, "device")
    # This host's workers share its memory and its GPUs.
    neighbours = _from_launcher("LOCAL_WORLD_SIZE", least=1)
    local: dict[str, Any] = {"workers": neighbours, "min_workers": None, "max_workers": None}
    agreed = {key: shared[key] for key in cluster.SHARED_LIMITS}
    config = load_config(options.config, overrides | local | agreed, shared, pool=options.pool)
    for name, threads in children.thread_limits(neighbours).items():
        os.environ.setdefault(name, threads)
    spec = WorkerSpec(
        worker_id,
        address,
        rank=_from_launcher("LOCAL_RANK", least=0),
        link_host=config.link_host or host_towards(address),
        pool=options.pool,
        upgrade=options.upgrade,
        other_hubs=other_hubs,
    )
    return Worker(config, spec, Context(), curve.read_keys(options.key) if options.key else None)


def _from_launcher(name: str, *, least: int) -> int:
    """A number that torchrun sets. A worker started by hand has the least."""
    text = os.environ.get(name, str(least))
    if not text.isdecimal() or int(text) < least:
        raise Error("bad_config", f"{name} must be a whole number from {least}, not {text!r}")
    return int(text)
