"""The answer to each of the protocol's messages. Every robot has a session of its own."""

import asyncio
import logging
import math
from collections.abc import Awaitable
from dataclasses import dataclass, replace
from typing import Any, TypeVar
from uuid import uuid4

import numpy as np
from lerobot.transport import Envelope, ErrorCode, MessageType, ProtocolError

from tempoact.bridges.bridge import explain
from tempoact.bridges.lerobot.contract import Contract, LeRobotOptions
from tempoact.bridges.robot import Robot
from tempoact.bridges.robot_sessions import RobotSessions
from tempoact.errors import Error
from tempoact.sdk.aio import AsyncClient

_log = logging.getLogger("tempoact.bridges")
_Opened = TypeVar("_Opened")

_OPEN_TIMEOUT_S = 8.0  # a robot gives up after 10 s, and should hear why before then
_MOST_STEPS = 2  # of one robot: one that it has abandoned by a reset, and the next
_MAX_TASK_CHARACTERS = 4096
_ECHOED = (
    "artifact_identity",
    "capture_time",
    "cursor",
    "observation_cursor",
    "observation_id",
    "task",
    "task_version",
)
_CODES = {
    "at_capacity": "busy",
    "bad_config": "incompatible",
    "bad_input": "malformed",
    "busy": "busy",
    "loading": "busy",
    "timeout": "timeout",
    "too_large": "malformed",
}


@dataclass
class _Terms:
    contract: Contract
    has_rtc: bool
    generation: int = 0
    episode: int = 0
    steps: int = 0


class Robots:
    def __init__(self, client: AsyncClient, options: LeRobotOptions) -> None:
        self.instance_id = uuid4().hex
        self.sessions = RobotSessions(client, options, options.max_connections)
        self.observation_bytes = 0  # the most that any contract so far has asked of a robot
        self._client = client
        self._options = options
        self._open_s = min(_OPEN_TIMEOUT_S, options.timeout_s)
        self._contract: Contract | None = None
        self._probing = asyncio.Lock()

    async def answer(self, request: Envelope) -> Envelope:
        handlers = {
            MessageType.DESCRIBE: self._describe,
            MessageType.OPEN: self._open,
            MessageType.CONTROL: self._control,
            MessageType.OBSERVATION: self._step,
        }
        try:
            if request.message_type not in handlers:
                text = f"this server answers no {request.message_type}"
                raise ProtocolError(ErrorCode.UNSUPPORTED, text)
            return await handlers[request.message_type](request)
        except ProtocolError as error:
            code, text = error.code, str(error)
        except Exception as error:
            cause = error.code if isinstance(error, Error) else ""
            code, text = ErrorCode(_CODES.get(cause, "execution")), explain(error)
        if code != ErrorCode.STALE:  # for some codes, the client tells its user to look here
            _log.warning("refused a LeRobot robot's %s: %r", request.message_type, text)
        return request.error(code, text)

    def arrive(self, session_id: str) -> None:
        """From now on its liveliness token says whether the robot is there."""
        if robot := self.sessions.get(session_id):
            robot.expires_at = math.inf

    async def contract(self) -> Contract:
        """That of the model's current version."""
        async with self._probing:
            version = await self._current_version()
            if self._contract is None or self._contract.version != version:
                self._contract = await self._probe()
            return self._contract

    async def _current_version(self) -> str | None:
        versions = (await self._client.status())["models"][self._options.model]["versions"]
        return next((each["fingerprint"] for each in versions if each["current"]), None)

    async def _probe(self) -> Contract:
        examples = (await self._client.describe(model=self._options.model))["example_inputs"]
        if not examples:
            raise Error("bad_config", "[lerobot]: the model must have example_inputs")
        options = self._options
        opening = self._client.open(
            options.init or None,
            model=options.model,
            priority=options.priority,
            timeout=self._open_s,
        )
        async with await self._admitted(opening) as session:
            output = (await session.step(examples[0])).data
            contract = Contract(options, session.version, session.rate, examples[0], output)
        self.observation_bytes = max(self.observation_bytes, contract.observation_bytes)
        return contract

    async def _admitted(self, opening: Awaitable[_Opened]) -> _Opened:
        try:
            return await opening
        except Error as error:
            if error.code == "timeout":
                raise Error(
                    "at_capacity", f"no room for a robot within {self._open_s:g} s"
                ) from None
            raise

    def _descriptor(self, contract: Contract) -> dict[str, Any]:
        return {
            "deployment": self._options.deployment,
            "instance_id": self.instance_id,
            "artifact_identity": contract.version,
            "software": {"server": "tempoact"},
            "semantics": self._options.semantics,
            "capabilities": contract.capabilities,
            "execution_contracts": contract.extensions,
            "ready": True,
            "limits": {"max_input_chars": _MAX_TASK_CHARACTERS},
        }

    async def _describe(self, request: Envelope) -> Envelope:
        reply = request.reply(MessageType.DESCRIPTOR, self._descriptor(await self.contract()))
        return replace(reply, instance_id=self.instance_id)

    async def _open(self, request: Envelope) -> Envelope:
        contract, wish = self._contract or await self.contract(), request.body
        if difference := contract.find_difference(wish):
            raise ProtocolError(ErrorCode.INCOMPATIBLE, f"the robot does not fit: {difference}")
        session_id = uuid4().hex
        robot = await self._admitted(self.sessions.open(session_id, self._open_s))
        if robot.sessions[0].version != contract.version:
            await self.sessions.end(session_id)
            raise ProtocolError(ErrorCode.INCOMPATIBLE, "the policy has changed; connect again")
        robot.terms = _Terms(contract, wish["mode"] != "chunk")
        # Both ways of merging chunks are the client's own work.
        echo = {key: wish[key] for key in ("mode", "chunk_settings") if key in wish}
        reply = request.reply(MessageType.ACCEPTED, self._descriptor(contract) | echo)
        return replace(reply, session_id=session_id)

    async def _control(self, request: Envelope) -> Envelope:
        terms, operation = self._find(request).terms, request.body.get("operation")
        if operation not in ("close", "invalidate", "reset", "status"):
            raise ProtocolError(ErrorCode.MALFORMED, f"{operation!r:.60} is no operation")
        if operation == "close":
            await self.sessions.end(request.session_id)
        elif request.generation < terms.generation:
            raise ProtocolError(ErrorCode.STALE, "a later generation has begun")
        if operation != "status":
            terms.episode += operation == "reset" and request.generation > terms.generation
            terms.generation = request.generation
        applied = {"operation": operation, "applied_generation": terms.generation}
        return request.reply(MessageType.ACK, applied)

    async def _step(self, request: Envelope) -> Envelope:
        robot, body = self._find(request), request.body
        terms: _Terms = robot.terms
        if request.generation != terms.generation:
            raise ProtocolError(ErrorCode.STALE, "the observation is of another generation")
        if terms.steps >= _MOST_STEPS:
            raise Error("busy", "this robot's earlier observations are still running")
        robot.tell(is_listening=True)
        terms.steps += 1
        try:
            chunk = await robot.step(robot.sessions[0], _model_input(terms, body))
        finally:
            terms.steps -= 1
            robot.tell(is_listening=request.generation == terms.generation)
        self._find(request)  # it may have left meanwhile
        actions = terms.contract.actions_in(chunk.data, has_rtc=terms.has_rtc)
        model_actions = chunk.data["model_actions"] if terms.has_rtc else None
        robot.check(chunk.data | {"actions": actions}, "actions")
        result = {
            "canonical_actions": actions,
            "model_actions": model_actions,
            "execution_steps": len(actions),
            "reset": chunk.reset,
        }
        echo = {key: body[key] for key in _ECHOED if key in body}
        return request.reply(MessageType.ACTION, echo | result)

    def _find(self, request: Envelope) -> Robot:
        if (robot := self.sessions.get(request.session_id)) is None:
            raise ProtocolError(ErrorCode.STALE, "the session has ended")
        return robot


def _model_input(terms: _Terms, body: dict[str, Any]) -> dict[str, Any]:
    """As a control loop would send it."""
    arrays, value = body.get("features"), {}
    for feature in terms.contract.capabilities["features"]:
        name, shape, dtype = feature["name"], tuple(feature["shape"]), feature["dtype"]
        array = value[name] = arrays.get(name) if isinstance(arrays, dict) else None
        if not isinstance(array, np.ndarray) or (array.shape, array.dtype) != (shape, dtype):
            raise Error("bad_input", f"{name!r} must be an array of {dtype}, of the shape {shape}")
    step, delay = body.get("observation_cursor", body.get("cursor")), body.get("delay")
    if not (type(step) is type(delay) is int and isinstance(body.get("task"), str)):
        raise Error("bad_input", "an observation must have a cursor, a delay and a task")
    value["task"] = body["task"]
    value["control"] = {"episode": terms.episode, "step": step, "delay": delay}
    if terms.contract.capabilities["rtc_horizon"]:
        # The robot knows best what is left of its last chunk.
        rest = {"actions": "canonical_continuation", "model_actions": "model_continuation"}
        continues = terms.has_rtc and body.get("model_continuation") is not None
        value["previous"] = {key: body.get(rest[key]) for key in rest} if continues else None
    return value
