"""The answer to each of the protocol's messages. Every robot has a session of its own."""

import asyncio
import logging
from dataclasses import dataclass, replace
from typing import Any
from uuid import uuid4

import numpy as np
from lerobot.transport import Envelope, ErrorCode, MessageType, ProtocolError

from tempoact.bridges.bridge import explain
from tempoact.bridges.lerobot.contract import Contract, LeRobotOptions
from tempoact.errors import Error
from tempoact.sdk.aio import AsyncClient, AsyncSession

_log = logging.getLogger("tempoact.bridges")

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
class _Robot:
    session: AsyncSession
    contract: Contract
    has_rtc: bool
    expiry: asyncio.Task[None]  # until it shows its liveliness token
    generation: int = 0
    episode: int = 0
    steps: int = 0


class Robots:
    def __init__(self, client: AsyncClient, options: LeRobotOptions) -> None:
        self.instance_id = uuid4().hex
        self._client = client
        self._options = options
        self._robots: dict[str, _Robot] = {}
        self._opening = 0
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
        if robot := self._robots.get(session_id):
            robot.expiry.cancel()

    async def end(self, session_id: str) -> None:
        if robot := self._robots.pop(session_id, None):
            if robot.expiry is not asyncio.current_task():
                robot.expiry.cancel()
            await robot.session.close()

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
        async with await self._open_session() as session:
            output = (await session.step(examples[0])).data
            return Contract(self._options, session.version, session.rate, examples[0], output)

    async def _open_session(self) -> AsyncSession:
        options, timeout_s = self._options, min(_OPEN_TIMEOUT_S, self._options.timeout_s)
        try:
            return await self._client.open(
                options.init or None,
                model=options.model,
                priority=options.priority,
                timeout=timeout_s,
            )
        except Error as error:
            if error.code == "timeout":
                raise Error("at_capacity", f"no room for a robot within {timeout_s:g} s") from None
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
        if len(self._robots) + self._opening >= self._options.max_connections:
            raise Error("at_capacity", f"the bridge serves {len(self._robots)} robots already")
        self._opening += 1
        try:
            session = await self._open_session()
        finally:
            self._opening -= 1
        if session.version != contract.version:
            await session.close()
            raise ProtocolError(ErrorCode.INCOMPATIBLE, "the policy has changed; connect again")
        session_id = uuid4().hex
        expiry = asyncio.create_task(self._expire(session_id))
        self._robots[session_id] = _Robot(session, contract, wish["mode"] != "chunk", expiry)
        # Both ways of merging chunks are the client's own work.
        terms = {key: wish[key] for key in ("mode", "chunk_settings") if key in wish}
        reply = request.reply(MessageType.ACCEPTED, self._descriptor(contract) | terms)
        return replace(reply, session_id=session_id)

    async def _expire(self, session_id: str) -> None:
        await asyncio.sleep(self._options.expire_s)
        await self.end(session_id)

    async def _control(self, request: Envelope) -> Envelope:
        robot, operation = self._robot(request), request.body.get("operation")
        if operation not in ("close", "invalidate", "reset", "status"):
            raise ProtocolError(ErrorCode.MALFORMED, f"{operation!r:.60} is no operation")
        if operation == "close":
            await self.end(request.session_id)
        elif request.generation < robot.generation:
            raise ProtocolError(ErrorCode.STALE, "a later generation has begun")
        if operation != "status":
            robot.episode += operation == "reset" and request.generation > robot.generation
            robot.generation = request.generation
        applied = {"operation": operation, "applied_generation": robot.generation}
        return request.reply(MessageType.ACK, applied)

    async def _step(self, request: Envelope) -> Envelope:
        robot, body = self._robot(request), request.body
        if request.generation != robot.generation:
            raise ProtocolError(ErrorCode.STALE, "the observation is of another generation")
        if robot.steps >= _MOST_STEPS:
            raise Error("busy", "this robot's earlier observations are still running")
        robot.steps += 1
        try:
            output = (await robot.session.step(_model_input(robot, body))).data
        finally:
            robot.steps -= 1
        steps = robot.contract.capabilities[
            "prediction_steps" if robot.has_rtc else "execution_steps"
        ]
        actions = np.asarray(output["actions"][:steps], np.float32)
        if not np.isfinite(actions).all():
            raise Error("model_error", "the model's actions hold NaN or infinity")
        result = {
            "canonical_actions": actions,
            "model_actions": output["model_actions"] if robot.has_rtc else None,
            "execution_steps": steps,
        }
        echo = {key: body[key] for key in _ECHOED if key in body}
        return request.reply(MessageType.ACTION, echo | result)

    def _robot(self, request: Envelope) -> _Robot:
        if request.session_id not in self._robots:
            raise ProtocolError(ErrorCode.STALE, "the session has ended")
        return self._robots[request.session_id]


def _model_input(robot: _Robot, body: dict[str, Any]) -> dict[str, Any]:
    """As a control loop would send it."""
    arrays, value = body.get("features"), {}
    for feature in robot.contract.capabilities["features"]:
        name, shape, dtype = feature["name"], tuple(feature["shape"]), feature["dtype"]
        array = value[name] = arrays.get(name) if isinstance(arrays, dict) else None
        if not isinstance(array, np.ndarray) or (array.shape, array.dtype) != (shape, dtype):
            raise Error("bad_input", f"{name!r} must be an array of {dtype}, of the shape {shape}")
    step, delay = body.get("observation_cursor", body.get("cursor")), body.get("delay")
    if not (type(step) is type(delay) is int and isinstance(body.get("task"), str)):
        raise Error("bad_input", "an observation must have a cursor, a delay and a task")
    value["task"] = body["task"]
    value["control"] = {"episode": robot.episode, "step": step, "delay": delay}
    if robot.contract.capabilities["rtc_horizon"]:
        # The robot knows best what is left of its last chunk.
        rest = {"actions": "canonical_continuation", "model_actions": "model_continuation"}
        continues = robot.has_rtc and body.get("model_continuation") is not None
        value["previous"] = {key: body.get(rest[key]) for key in rest} if continues else None
    return value
