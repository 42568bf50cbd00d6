"""Every call that waits, written once for both the blocking and the asyncio client.

An operation is a generator that runs under the connection's lock. It yields the time until which
it has nothing to do, and is resumed then, or sooner if its watchers are rung. A timeout is thrown
into it. Before it hands over what it has taken, it yields an `Undo`, which is called if the caller
turns out to have been interrupted or cancelled meanwhile.
"""

import math
import secrets
from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import Any, TypeVar

import orjson
from msgspec.structs import replace

from tempoact.actors.actor import HUB
from tempoact.actors.messages import client
from tempoact.errors import Error
from tempoact.sdk import arguments
from tempoact.sdk.actor import ClientActor
from tempoact.sdk.remote import RemoteSession
from tempoact.sdk.results import Chunk, Frame
from tempoact.transport.wire.codec import Message, Unreadable, transcode
from tempoact.transport.wire.payload import Part, Payload, pack, unpack

Result = TypeVar("Result")
Undo = Callable[[], object]
Operation = Generator[float | Undo, None, Result]
_Checked = TypeVar("_Checked", bound=Message)

_QUIET_ENDS = ("closed", "end_of_stream")
_LOADING_POLL_S = 0.2


class Due(float):
    """The time at which to hand over what has arrived already, and so cannot time out."""


def checked(message: _Checked) -> _Checked:
    """Catch a caller's wrong argument here, where the error can be raised to that caller."""
    try:
        copy = transcode(message)
    except (Error, OverflowError, TypeError, UnicodeEncodeError) as error:
        raise Error(
            "bad_input", f"an argument is out of range or cannot be sent: {error}"
        ) from None
    if isinstance(copy, Unreadable):
        raise Error("bad_input", copy.message.partition(": ")[2])
    return message


def new_spec(init: Any = None, **options: Any) -> client.Open:
    plain = {key: arguments.plain(each) for key, each in options.items()}
    plain["seed"] = arguments.whole(plain.get("seed", 0))
    return checked(renamed(client.Open("", b"", pack(init), **plain)))


def renamed(spec: client.Open) -> client.Open:
    return replace(spec, session=secrets.token_hex(8), token=secrets.token_bytes(16))


def restoring_spec(path: object, parts: Sequence[Part], options: dict[str, Any]) -> client.Open:
    if unknown := options.keys() - {"delivery", "encoding", "priority", "rate"}:
        raise TypeError(f"restore() got unexpected arguments: {', '.join(sorted(unknown))}")
    if not any(parts):
        raise Error("bad_snapshot", f"{path} is empty")
    return new_spec(snapshot_bytes=sum(map(len, parts)), **options)


def greet(actor: ClientActor) -> Operation[None]:
    while actor.limits is None:
        if actor.fault:
            raise actor.fault
        yield math.inf


def at_once(action: Callable[[], Result]) -> Operation[Result]:
    """For what needs the lock, but not the server."""
    yield from ()
    return action()


def leave(actor: ClientActor) -> Operation[None]:
    for session in list(actor.sessions.values()):
        actor.close(session)
    yield from request(actor, client.Goodbye)


def request(actor: ClientActor, make: Callable[[int], client.Request]) -> Operation[Payload | None]:
    number = next(actor.request_numbers)
    actor.out.send(HUB, checked(make(number)))
    actor.replies[number] = None
    try:
        while (reply := actor.replies[number]) is None:
            yield math.inf
    finally:
        del actor.replies[number]
    if reply.code:
        raise Error(reply.code, reply.message)
    return reply.value


def ask(actor: ClientActor, make: Callable[[int], client.Request]) -> Operation[Any]:
    value = yield from request(actor, make)
    return value and unpack(value)


def status(actor: ClientActor) -> Operation[dict[str, Any]]:
    document: dict[str, Any] = orjson.loads((yield from ask(actor, client.Status)))
    return document


def describe(actor: ClientActor) -> Operation[dict[str, Any]]:
    about: dict[str, Any] = yield from ask(actor, client.Describe)
    return about


def migrate(actor: ClientActor, session_id: str, worker_id: str) -> Operation[None]:
    yield from request(actor, lambda number: client.Migrate(number, session_id, worker_id))


def drain(actor: ClientActor, worker_id: str, undo: bool) -> Operation[None]:
    yield from request(actor, lambda number: client.Drain(number, worker_id, arguments.plain(undo)))


def save(actor: ClientActor, session: RemoteSession) -> Operation[list[Part]]:
    session.check_open()
    saved = yield from ask(actor, lambda number: client.Save(number, session.id))
    parts: list[Part] = []
    for index in range(saved["pieces"]):
        piece = yield from request(
            actor,
            lambda number: client.Fetch(number, session.id, saved["save"], index),  # noqa: B023
        )
        assert piece is not None
        parts += piece.parts
    return parts


def open_session(
    actor: ClientActor, spec: client.Open, pieces: Sequence[Payload] = ()
) -> Operation[RemoteSession]:
    """Ask again while the server is loading. If time runs out first, that is the error."""
    loading = ""
    while True:
        session = actor.open(spec, pieces)
        try:
            while not (session.assigned or session.closed):
                session.watchers.add(actor.watchers.ring)
                yield math.inf
            if session.assigned or not session.closed or session.closed.code != "loading":
                break
            loading = session.closed.message
            retry_at = actor.out.now + _LOADING_POLL_S
            while actor.out.now < retry_at:
                yield retry_at
        except BaseException as error:  # a timeout or a cancellation must leave no session behind
            actor.close(session)
            if loading and getattr(error, "code", None) == "timeout" and not session.queued:
                raise Error("loading", loading) from None
            raise
        spec = renamed(spec)
    if not session.assigned:
        session.check_open()
    yield partial(actor.close, session)
    return session


def close_session(actor: ClientActor, session: RemoteSession) -> Operation[None]:
    actor.close(session)
    while session.id in actor.sessions:
        yield math.inf


def send(session: RemoteSession, mode: client.InputMode, value: Payload) -> Operation[int]:
    if session.errors and mode != "pause":
        session.submit(mode, value)
        earlier = yield from _take_error(session)
        raise Error(earlier.code, f"an earlier input failed: {earlier.message}")
    input_id = session.submit(mode, value)
    while not session.is_sent(input_id):
        session.check_open()
        yield math.inf
    return input_id


def step(session: RemoteSession, value: Payload) -> Operation[Chunk]:
    while not session.can_queue_step:
        session.check_open()
        yield math.inf
    input_id = session.submit("step", value)
    session.answers[input_id] = None
    try:
        while (answer := session.answers[input_id]) is None:
            session.check_open()
            yield math.inf
    except BaseException:
        session.keep_unclaimed(session.answers.pop(input_id))
        raise
    yield partial(session.keep_unclaimed, session.answers.pop(input_id))
    if isinstance(answer, Error):
        raise Error(*answer.args)  # raising it as it is would keep the input in a cycle
    return answer


def next_chunk(actor: ClientActor, session: RemoteSession) -> Operation[Chunk | None]:
    while (yield from _may_go_on(session)):
        if session.playback:
            chunk = session.playback.take_chunk(actor.out.now)
            session.note_taken()
            yield partial(session.playback.put_back, chunk)
            return chunk
        session.report(hungry=True)
        yield math.inf
    return None


def next_frame(actor: ClientActor, session: RemoteSession) -> Operation[Frame | None]:
    while (yield from _may_go_on(session)):
        if session.playback.skip_empty():
            session.note_taken()
            continue
        if actor.out.now >= session.playback.due_at:
            frame = session.playback.take_frame(actor.out.now)
            session.note_taken()
            yield partial(session.playback.put_back, frame.chunk, frame.offset)
            return frame
        yield Due(session.playback.due_at) if session.playback else math.inf
    return None


def _take_error(session: RemoteSession) -> Operation[Error]:
    error = session.errors.popleft()
    yield partial(session.errors.appendleft, error)
    return error


def _may_go_on(session: RemoteSession) -> Operation[bool]:
    """What arrived before the end is still played, unless the caller closed the session."""
    if session.errors:
        raise (yield from _take_error(session))
    closed = session.closed
    if closed is None or (session.playback and closed.reason != "closed"):
        return True
    if closed.reason not in _QUIET_ENDS:
        session.check_open()
    return False
