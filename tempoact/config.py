"""Configs: TOML files and overrides, checked key by key."""

import math
import os
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal
from unicodedata import normalize

from msgspec import Meta

from tempoact.actors.policies.builtin import BUILTIN
from tempoact.actors.settings import Settings
from tempoact.errors import Error
from tempoact.files import read_text, warn_if_public
from tempoact.store.databases import POSTGRES_SCHEMES
from tempoact.validation import PositiveInt, as_plain, parse_table

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

BUILTIN_FOLDER = Path(__file__).parent / "configs"
BRIDGES = ("groot", "lerobot", "openpi", "web")

_WITH_WEIGHTS = ("abot-world", "dreamx-world", "lerobot")
_PATH_KEYS = ("dispatch_log", "keys", "profile")  # in a file, these are relative to that file
_OF_ONE_MODEL = ("model", "model_options", "profile")
# A pool cannot have its own: the hub has one of each, or tells a client before it names a model.
_HUB_WIDE = (
    *("models", "isolation", "bind", "keys", "link_host"),
    *("insecure", "insecure_metrics", "trusted_network"),
    *("lease_s", "buffer_chunks", "input_window"),
    *("max_message_bytes", "max_connection_bytes", "max_messages_per_s"),
    *("store", "store_bytes", "store_expiry_s", "store_timeout_s"),
    *("dispatch_log", "metrics_bind", "probe_bind", *BRIDGES),
)
_LONGEST_NAME = 64


@dataclass(frozen=True, kw_only=True)
class Config(Settings):
    """The actors' settings, and those of their drivers."""

    model: str = ""
    """What to serve: `"abot-world"`, `"dreamx-world"`, `"lerobot"`, or your own model as
    `"module:Name"` or `"file.py:Name"`. A config needs either this or `models`."""
    models: dict[str, dict[str, Any]] = field(default_factory=dict)
    """A table for each of several models, by name, in place of `model`. Each table may set any key
    that is not for the whole hub. See docs/server.md#several-models."""
    model_options: dict[str, Any] = field(default_factory=dict)
    """The keyword arguments for the model's class. Those of the built-in world models are in
    docs/reference/worlds.md."""
    isolation: Literal["thread", "process"] = "thread"
    """Whether the hub and the local workers are threads of your program, or each a process that is
    restarted if it dies. The `tempoact` command defaults to `"process"`."""
    device: str = "cpu"
    """Where the model runs. `"cuda"` gives a host's workers its GPUs in turn, and `"cuda:N"` puts
    them all on one."""
    cuda_graphs: bool = False
    """Whether the model captures CUDA Graphs as it warms up. See docs/models.md#cuda-graphs."""
    profile: str | None = None
    """A file from `tempoact profile`, with this model's times on this device. See
    docs/server.md#profiles."""

    memory_bytes: PositiveInt | None = None
    """The memory that each worker plans with. The default is its share of what is free after the
    model has loaded."""
    memory_reserve: Annotated[float, Meta(ge=0, le=0.9)] = 0.1
    """The share of that memory that a worker leaves unplanned."""
    slots: PositiveInt | None = None
    """The most states on one worker's device, if you want fewer than fit."""

    bind: str = "tcp://127.0.0.1:*"
    """The hub's address, as `HOST:PORT`, `tcp://HOST:PORT`, `ipc://PATH` or, with threads,
    `inproc://NAME`. The port `*` or 0 is any free one. `tempoact serve` defaults to port 5870."""
    keys: str | None = None
    """The folder from `tempoact keygen`. With it, traffic is encrypted and every peer needs a key.
    See docs/server.md#security."""
    insecure: bool = False
    """Whether unencrypted traffic is allowed on addresses other than loopback. This covers a hub
    without keys, the metrics and the robot bridges."""
    insecure_metrics: bool = False
    """Whether that is allowed for the metrics alone."""
    trusted_network: bool = False
    """Whether states may cross between hosts unencrypted, over NCCL or Gloo."""
    link_host: str | None = None
    """The IP address at which other hosts' workers reach this host's workers on a trusted network.
    The default is the address that leads to the hub. NCCL uses its interface, unless
    `NCCL_SOCKET_IFNAME` is set."""

    store: str | None = field(default=None, repr=False)  # it may hold a password
    """Where named sessions are kept: a folder, or a `postgresql://` address. The default is a
    folder of the user's. The variable `TEMPOACT_STORE` takes precedence over a file's value. See
    docs/server.md#the-store."""

    dispatch_log: str | None = None
    """A file that gets one row for each model call. See docs/reference/formats.md."""
    metrics_bind: str | None = None
    """The `HOST:PORT` that serves Prometheus metrics and the health probes."""
    probe_bind: str | None = None
    """The `HOST:PORT` that serves the health probes alone."""

    # A bridge runs if its table is present, and checks that table itself.
    groot: dict[str, Any] | None = None
    """A table, even an empty one, starts the bridge for GR00T's clients."""
    lerobot: dict[str, Any] | None = None
    """A table starts the bridge for LeRobot's clients."""
    openpi: dict[str, Any] | None = None
    """A table, even an empty one, starts the bridge for openpi's clients."""
    web: dict[str, Any] | None = None
    """A table, even an empty one, starts the web page."""

    def pools(self) -> dict[str, "Config"]:
        """Each model's own config, by its name."""
        tables = self.models or {"default": {}}
        return {name: replace(self, models={}, **table) for name, table in tables.items()}

    def for_measurement(self) -> "Config":
        """The same server for a measurement: on a port of its own, and with no other listeners."""
        if self.models:
            raise Error("bad_config", "a measurement is of one `model`, and this has `models`")
        listeners = ("metrics_bind", "probe_bind", *BRIDGES)
        closed: dict[str, Any] = dict.fromkeys(
            ("keys", "dispatch_log", "store_expiry_s", *listeners)
        )
        return replace(self, bind=Config.bind, **closed)


def load_config(
    source: str | os.PathLike[str] | None = None,
    overrides: Mapping[str, Any] = {},
    defaults: Mapping[str, Any] = {},
    *,
    pool: str | None = None,
) -> Config:
    """Read a TOML path or a built-in config's name. With `pool`, only that one of its `models`."""
    in_file = _read(_locate(source)) if source is not None else {}
    if pool is not None:
        in_file = _for_pool(in_file, pool, f"config {source}")
        overrides = _for_pool(overrides, pool, "--set")
    if store := os.environ.get("TEMPOACT_STORE", "").strip():
        overrides = {"store": store, **overrides}
    values = merge(_without_replaced({**defaults, **in_file}, overrides), overrides)
    return parse_config(values, f"config {source}" if in_file else "config")


def parse_config(values: Mapping[str, Any], where: str = "config") -> Config:
    shared = {key: value for key, value in values.items() if key != "models"}
    tables = _tables_by_name(values.get("models", {}), where)
    if not tables:
        if "model" not in values:
            raise Error("bad_config", f"{where}: 'model' is missing")
        return _parse_one(shared, where)
    if misplaced := [key for key in _OF_ONE_MODEL if values.get(key)]:
        raise Error("bad_config", f"{where}: with 'models', '{misplaced[0]}' goes in their tables")
    config, models = _parse_one(shared, where), {}
    for name, table in tables.items():
        here = f"{where}, models.{name}"
        if misplaced := [key for key in table if key in _HUB_WIDE]:
            raise Error("bad_config", f"{here}: '{misplaced[0]}' is for the whole hub")
        pool = _parse_one({**shared, **table}, here)
        if not pool.model:
            raise Error("bad_config", f"{here}: 'model' is missing")
        models[name] = {key: getattr(pool, key) for key in table}
    return replace(config, models=models)


def _for_pool(values: Mapping[str, Any], pool: str, where: str) -> dict[str, Any]:
    shared = dict(values)
    if not (tables := _tables_by_name(shared.pop("models", {}), where)):
        return shared
    if (table := tables.get(normalize("NFC", pool))) is None:
        raise Error("bad_config", f"{where}: no model {pool!r}; there are: {', '.join(tables)}")
    return {**shared, **table}


def _tables_by_name(models: Any, where: str) -> dict[str, Mapping[str, Any]]:
    if not isinstance(models, Mapping):
        raise Error("bad_config", f"{where}: 'models' must be a table with a table for each name")
    tables: dict[str, Mapping[str, Any]] = {}
    for name, table in models.items():
        if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= _LONGEST_NAME):
            text = f"a model's name has 1 to {_LONGEST_NAME} printable characters"
            raise Error("bad_config", f"{where}: {text}, unlike {name!r:.80}")
        if not isinstance(table, Mapping):
            raise Error("bad_config", f"{where}: 'models.{name}' must be a table")
        if tables.setdefault(normalize("NFC", name), table) is not table:
            raise Error("bad_config", f"{where}: 'models' has {name!r} twice")
    return tables


def _parse_one(values: Mapping[str, Any], where: str) -> Config:
    plain = {key: as_plain(value) for key, value in values.items() if key != "model_options"}
    options = values.get("model_options", {})
    # A user's own class gets the very objects, unless they must go to another process.
    if ":" in str(plain.get("model")) and plain.get("isolation") != "process":
        plain["model_options"] = dict(options) if isinstance(options, Mapping) else options
    else:
        plain["model_options"] = as_plain(options)
    if not isinstance(plain.get("store"), str | None):  # the usual error would quote a password
        raise Error("bad_config", f"{where}: 'store' must be text: one folder, or one address")
    config = parse_table(Config, plain, where)
    if fault := _find_fault(config):
        raise Error("bad_config", f"{where}: {fault}")
    return config


def parse_assignment(assignment: str) -> dict[str, Any]:
    """Read KEY=VALUE, where KEY may be dotted and VALUE is TOML, or else plain text."""
    key, equals, text = assignment.partition("=")
    if not equals:
        raise Error("bad_config", f"{assignment!r} is not of the form KEY=VALUE")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        value = text
    table, _, inner = key.strip().partition(".")
    if table == "models" and (found := re.fullmatch(r'("?)(.+?)\1\.(.+)', inner)):
        return {table: {found[2]: parse_assignment(f"{found[3]}={text}")}}
    return {table: {inner: value} if inner else value}


def merge(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Tables are merged key by key, and so is each of those in `models`."""
    merged = dict(values)
    for key, value in overrides.items():
        old = merged.get(key)
        if isinstance(value, Mapping) and isinstance(old, Mapping):
            both = _common_tables(old, value) if key == "models" else ()
            value = {**old, **value, **{name: merge(old[name], value[name]) for name in both}}
        merged[key] = value
    return merged


def _without_replaced(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out what describes a model that the overrides replace."""
    stale: tuple[str, ...] = _OF_ONE_MODEL if overrides.get("models") else ()
    if "model" in overrides and overrides["model"] != values.get("model"):
        stale = (*_OF_ONE_MODEL, "models")
    kept = {key: value for key, value in values.items() if key not in stale}
    old, new = kept.get("models"), overrides.get("models")
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        both = _common_tables(old, new)
        kept["models"] = {**old, **{name: _without_replaced(old[name], new[name]) for name in both}}
    return kept


def _common_tables(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    return [key for key in new if all(isinstance(each.get(key), Mapping) for each in (old, new))]


def _find_fault(config: Config) -> str | None:
    """What the annotations cannot check."""
    for key in ("min_workers", "workers"):
        if (getattr(config, key) or 0) > (config.max_workers or config.workers):
            return f"'{key}' must not exceed max_workers"
    if config.policy not in BUILTIN and ":" not in config.policy:
        return f"'policy' must be one of {', '.join(BUILTIN)}, not {config.policy!r}"
    if not re.fullmatch(r"cpu|cuda(:\d*)?", config.device):
        return f"'device' must be cpu, cuda or cuda:N, not {config.device!r}"
    store = config.store
    if store is not None and not store.startswith(POSTGRES_SCHEMES) and _is_not_folder(store):
        return "'store' must be a folder, or an address that starts with postgresql://"
    if config.store_expiry_s and store is None:
        return "'store_expiry_s' needs a 'store': all of this user's servers share the default one"
    if (config.store_expiry_s or math.inf) < config.lease_s:
        return "'store_expiry_s' must be at least lease_s"
    return None


def _is_not_folder(store: str) -> bool:
    """Another database's address, or libpq's keywords, would put a password in a folder's name."""
    address = r"://|(?i:^\s*postgres(ql)?(\+\w+)?:)|:[^/]*@|(^|[ ?&])(host|dbname|password) *="
    return not store.strip() or bool(re.search(address, store))


def builtin_names() -> list[str]:
    return sorted(path.stem for path in BUILTIN_FOLDER.glob("*.toml"))


def _locate(source: str | os.PathLike[str]) -> Path:
    if not isinstance(source, str | os.PathLike):
        raise Error("bad_config", f"a config is a path or a name, not a {type(source).__name__}")
    if isinstance(source, str) and source in builtin_names():
        return BUILTIN_FOLDER / f"{source}.toml"
    if not Path(source).is_file():
        names = ", ".join(builtin_names())
        raise Error("bad_config", f"{source} is neither a file nor a built-in config ({names})")
    return Path(source)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        values: dict[str, Any] = tomllib.loads(read_text(path))
    except (OSError, UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise Error("bad_config", f"cannot read {path}: {error}") from None
    return values


def _read(path: Path) -> dict[str, Any]:
    values = read_toml(path)
    bridges = [values[name] for name in BRIDGES if isinstance(values.get(name), dict)]
    has_password = re.search(r"://[^/]*:[^/]*@|password=", str(values.get("store")))
    if has_password or any(key.endswith(("token", "secret")) for each in bridges for key in each):
        warn_if_public(path)
    models = values.get("models")
    for table in (values, *(models.values() if isinstance(models, dict) else ())):
        if isinstance(table, dict):
            _resolve_paths(path, table)
    return values


def _resolve_paths(path: Path, values: dict[str, Any]) -> None:
    for key in _PATH_KEYS:
        if isinstance(values.get(key), str):
            values[key] = str(path.parent / Path(values[key]).expanduser())
    if isinstance(web := values.get("web"), dict) and isinstance(web.get("record"), str):
        web["record"] = web["record"] and str(path.parent / Path(web["record"]).expanduser())
    if isinstance(store := values.get("store"), str) and not _is_not_folder(store):
        values["store"] = str(path.parent / Path(store).expanduser())
    if values.get("model") in _WITH_WEIGHTS and isinstance(values.get("model_options"), dict):
        _find_weights_beside(path, values["model_options"])


def _find_weights_beside(path: Path, options: dict[str, Any]) -> None:
    """Weights may also be a name, or a folder in the working one, and then stay as they are."""

    def find(given: Any, is_there: Callable[[Path], bool]) -> Any:
        if isinstance(given, list):
            return [find(each, is_there) for each in given]
        if not isinstance(given, str) or given == "random" or is_there(Path(given)):
            return given
        return str(path.parent / given) if is_there(path.parent / given) else given

    tests = {"weights": Path.is_dir, "extra_weights": Path.is_dir, "statistics": Path.exists}
    options |= {key: find(options[key], test) for key, test in tests.items() if key in options}
