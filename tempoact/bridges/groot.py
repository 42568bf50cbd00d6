"""NVIDIA Isaac-GR00T's ZeroMQ protocol, generations B to E. See docs/reference/bridges.md."""

import time
from collections.abc import Coroutine
from contextlib import AbstractAsyncContextManager
from dataclasses import asdict, dataclass, field
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from tempoact.bridges import dialects, groot_layout
from tempoact.bridges.bridge import Bridge, explain
from tempoact.bridges.options import Options, parse_options
from tempoact.bridges.robot import with_reset
from tempoact.bridges.robot_sessions import RobotSessions, checked_id, most_robots
from tempoact.bridges.router import Peer, Router
from tempoact.config import Config
from tempoact.errors import Error
from tempoact.sdk.aio import AsyncClient
from tempoact.transport.wire.payload import check_size
from tempoact.validation import parse_table

_TABLE = "[groot]"
_ZIP_MAGIC = b"PK"  # generation A sends what torch.save writes: a pickle in an archive
# ZeroMQ answers a larger frame by hanging up, after which a REQ socket waits for ever.
_ANSWERED_BYTES = 2**30
_CUT_OFF = (
    "a robot on this host has lost its connection, and a new connection has neither its "
    "state nor the options of its reset: reset again, and send a session_id with every call"
)


@dataclass(frozen=True, kw_only=True)
class GrootOptions(Options):
    """The table `[groot]` starts the bridge for Isaac-GR00T's clients."""

    bind: str = "127.0.0.1:5555"
    """Where GR00T's clients connect."""
    generation: Literal["B", "C", "D", "E"] = "E"
    """The protocol's generation to assume when a request does not show its own."""
    modalities: dict[str, Any] = field(default_factory=dict)
    """The reply to `get_modality_config`."""


@dataclass(frozen=True)
class _ActionConfig:
    rep: Literal["RELATIVE", "DELTA", "ABSOLUTE"]
    type: Literal["EEF", "NON_EEF"]
    format: Literal["DEFAULT", "XYZ_ROT6D", "XYZ_ROTVEC"]
    state_key: str | None = None


@dataclass(frozen=True)
class _Modality:
    delta_indices: list[Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]]  # as in MessagePack
    modality_keys: list[str]
    sin_cos_embedding_keys: list[str] | None = None
    mean_std_embedding_keys: list[str] | None = None
    action_configs: list[_ActionConfig] | None = None


def start(options: dict[str, Any], hub_address: str, config: Config) -> Bridge:
    table = parse_options(GrootOptions, options, config, _TABLE)
    return Bridge(_Frontend(table, config), hub_address, table.timeout_s)


class _Frontend:
    """The endpoints. This is the Router's handler."""

    _sessions: RobotSessions

    def __init__(self, options: GrootOptions, config: Config) -> None:
        self._options = options
        self._config = config
        self._cut_off: dict[Peer, float] = {}  # those that may come back, and when each left
        self._modalities = {
            name: _modality_envelope(name, table, options.generation)
            for name, table in options.modalities.items()
        }
        host, port = options.host_and_port("tcp", config, _TABLE)
        max_frame_bytes = max(_ANSWERED_BYTES, 2 * config.max_message_bytes)
        self._router = Router(host, port, max_frame_bytes, options.max_connections)
        self.address = self._router.address

    def serving(self, hub: AsyncClient) -> AbstractAsyncContextManager[None]:
        self._sessions = RobotSessions(hub, self._options, most_robots(self._options, self._config))
        return self._router.serving(self)

    def close(self) -> None:
        self._router.close()

    async def answer(self, peer: Peer, request: memoryview) -> bytes:
        if request[:2] == _ZIP_MAGIC:
            return b"ERROR"  # the one reply that makes that client raise
        try:
            check_size(len(request), self._config.max_message_bytes)
            message = dialects.parse(request)
            if not self._options.admits(message.get("api_token")):
                return _failure("Unauthorized: Invalid API token")
            return await self._call(peer, message.get("endpoint", "get_action"), message)
        except Exception as error:
            return self.refuse(error)

    def refuse(self, error: Exception) -> bytes:
        return _failure(explain(error))

    def on_disconnect(self, peer: Peer) -> Coroutine[Any, Any, None]:
        if peer.has_episode and (peer.busy or peer.has_task or peer.session_id):
            self._cut_off[peer] = time.monotonic()
            if len(self._cut_off) > self._options.max_connections:
                del self._cut_off[next(iter(self._cut_off))]
        return self._sessions.forget(peer)

    def _note_return(self, peer: Peer, *, is_reset: bool) -> None:
        """After a timeout or a broken link, a client reconnects and says nothing of it."""
        if peer.has_episode:
            return
        peer.has_episode, since = True, time.monotonic() - self._options.expire_s
        for earlier, left_at in self._cut_off.items():
            is_same = peer.session_id in (None, earlier.session_id) and peer.host == earlier.host
            if is_same and left_at > since:
                del self._cut_off[earlier]
                if peer.session_id or is_reset:
                    return
                raise Error("lost", _CUT_OFF)

    async def _take_options(self, peer: Peer, arguments: dict[str, Any]) -> dict[str, Any]:
        """The options that are meant for the model. A session id stays with the connection."""
        if unknown := arguments.keys() - {"options"}:
            raise Error("bad_input", f"{unknown.pop()!r:.80} is not an argument of this endpoint")
        options = _map_at(arguments, "options")
        if "session_id" in options:
            was_nameless = peer.session_id is None
            peer.session_id = checked_id(options.pop("session_id"))
            if was_nameless:  # what it has done so far was meant for this id
                self._sessions.rename(peer, peer.session_id)
                await self._sessions.forget(peer)
                if peer.unused_reset is not None:
                    await self._sessions.reset(peer.session_id, peer.unused_reset)
        return options

    async def _call(self, peer: Peer, endpoint: object, message: dict[Any, Any]) -> bytes:
        data, dialect = dialects.decode(_map_at(message, "data"))
        reply: Any
        match endpoint:
            case "get_action":
                reply = await self._get_action(peer, data)
            case "reset":
                init = await self._take_options(peer, data)
                await self._sessions.reset(peer.session_id or peer, init)
                self._note_return(peer, is_reset=True)
                peer.has_task, peer.unused_reset = bool(init), None if peer.session_id else init
                reply = {}
            case "kill":  # others share this server, so only the caller's episode ends
                await self._sessions.forget(peer.session_id or peer)
                peer.has_episode, peer.has_task, peer.unused_reset = False, False, None
                reply = None
            case "ping":
                reply = {"status": "ok", "message": "Server is running"}
            case "get_modality_config":
                reply = self._modalities
            case "get_metadata" | "get_identity":  # as for a policy that has none
                reply = {}
            case _:
                name = endpoint[:200] if isinstance(endpoint, str) else type(endpoint).__name__
                return _failure(f"Unknown endpoint: {name}")
        assumed: dialects.Dialect = "npy" if self._options.generation in "BC" else "msgpack-numpy"
        return dialects.encode(reply, dialect or assumed)

    async def _get_action(self, peer: Peer, data: dict[str, Any]) -> Any:
        if isinstance(data.get("observation"), dict):
            observation = data.pop("observation")
            return await self._step(peer, observation, await self._take_options(peer, data))
        action, _ = await self._step(peer, data, {})  # generation B has no options and no info
        if "error" in action:
            raise Error("model_error", "a client would take the output 'error' for a failure")
        return action

    async def _step(
        self, peer: Peer, observation: dict[str, Any], options: dict[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        count, most = groot_layout.count_environments(observation), self._config.max_sessions
        if count is not None and not 0 < count <= most:
            raise Error("bad_input", f"a batch must have 1 to {most} environments, not {count}")
        shared = {"options": options} if options else {}
        observations = [observation | shared]
        if count:
            budget = dialects.Budget(2 * self._config.max_message_bytes)
            observations = groot_layout.split(observation, shared, count, budget)
        self._note_return(peer, is_reset=False)
        peer.unused_reset = None
        chunks = await self._sessions.step(
            peer.session_id or peer, observations, hash(peer.envelope), lambda: not peer.is_gone
        )
        outputs = list(map(with_reset, chunks))
        return groot_layout.stack(outputs) if count else groot_layout.separate(outputs[0])


def _map_at(message: dict[Any, Any], key: str) -> dict[Any, Any]:
    value = message.get(key)
    if not isinstance(value, dict | None):
        raise Error("bad_input", f"'{key}' must be a map, not {type(value).__name__}")
    return value or {}


def _failure(text: str) -> bytes:
    return dialects.encode({"error": text}, "npy")


def _modality_envelope(name: str, table: Any, generation: str) -> dict[str, Any]:
    where = f"[groot.modalities.{name}]"
    if not (isinstance(table, dict) and isinstance(name, str)) or name == "error":
        raise Error("bad_config", f"{where} must be a table, named after a modality")
    fields = asdict(parse_table(_Modality, table, where))
    if generation == "B":
        known = {key: fields[key] for key in ("delta_indices", "modality_keys")}
        return {"__ModalityConfig_class__": True, "as_json": msgspec.json.encode(known).decode()}
    given = {key: value for key, value in fields.items() if value is not None}
    # Clients raise on either, as they read the reply.
    if not (keys := given["modality_keys"]):
        raise Error("bad_config", f"{where}: 'modality_keys' must not be empty")
    if (count := len(given.get("action_configs", keys))) != len(keys):
        text = f"has {count} entries, but needs one for each of the {len(keys)} 'modality_keys'"
        raise Error("bad_config", f"{where}: 'action_configs' {text}")
    # C looks for the first marker and D for the second.
    return {"__ModalityConfig_class__": True, "__ModalityConfig__": True, "as_json": given}
