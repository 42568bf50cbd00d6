"""Every call that waits, written once for both the blocking and the asyncio client.

An operation is a generator that runs in the client actor's turns. It yields a `Wait` when it has
nothing to do, and a timeout is thrown into it there. It yields an `Undo` before it returns
something that it has taken.
"""

import math
from collections.abc import Callable, Generator, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from tempoact.actors.messages import client, store
from tempoact.errors import Error
from tempoact.sdk import arguments
from tempoact.sdk.actor import ClientActor
from tempoact.sdk.recording.sessions import SessionWriter
from tempoact.sdk.remote import NOTHING, Action, RemoteSession, Waiters
from tempoact.sdk.results import Chunk, Frame
from tempoact.sdk.saves import Saved
from tempoact.transport.wire.payload import Payload, unpack

_QUIET_ENDS = ("closed", "end_of_stream")
# What a copy's request gets when its original leaves the hub, whether or not it will be back.
_OUTAGES = ("closed", "disconnected", "loading", "unknown_session")
_POLL_S = 0.2
_VECTORS_REVISION = 3
_STEP_NOT_SENT = (
    "the step was not sent: too many earlier ones are unanswered, or their chunks unread"
)


class Wait(Struct):
    """Resume the operation when these waiters are woken, or at `until`."""

    waiters: Waiters
    until: float = math.inf
    can_time_out: bool = True


class Undo(Struct):
    """If the caller is interrupted or cancelled, call `action` and then wake these waiters."""

    waiters: Waiters
    action: Action


Result = TypeVar("Result")
Operation = Generator[Wait | Undo, None, Result]


def restore(
    actor: ClientActor, saved: Saved, options: dict[str, Any], *, is_vector: bool = False
) -> Operation[RemoteSession]:
    if bool(rows := saved.fields.get("rows", 0)) != is_vector:
        cure = "restore_vector" if rows else "restore"
        raise Error("bad_snapshot", f"the file is of {client.describe_rows(rows)}: use `{cure}`")
    known = {"model", "name", *store.Options.__struct_fields__} - {"control"}
    if unknown := options.keys() - known:
        raise TypeError(f"restore() got unexpected arguments: {', '.join(sorted(unknown))}")
    if "at" in saved.fields:
        check_compact(actor, saved)
    return open_session(actor, arguments.new_spec(**saved.fields, **options), saved.pieces)


def check_compact(actor: ClientActor, saved: Saved) -> None:
    try:
        arguments.new_spec(**saved.fields)
    except Error as error:
        text = f"the file is a corrupt compact save: {error.message}"
        raise Error("bad_snapshot", text) from None
    # The hub would hang up on a much larger piece, and the error would not say why.
    largest_bytes = max((record.nbytes for record in saved.pieces), default=0)
    if actor.limits and largest_bytes > (limit := actor.limits.max_message_bytes):
        text = f"the file has a record of {largest_bytes} bytes"
        raise Error("too_large", f"{text}; the server's max_message_bytes is {limit}")


def greet(actor: ClientActor) -> Operation[None]:
    """Nothing is queued for a hub that is away, or it would all be done whenever one came back."""
    while not actor.is_welcome:
        if actor.fault:
            raise Error(*actor.fault.args)
        yield Wait(actor.waiters)


def leave(actor: ClientActor) -> Operation[None]:
    for session in list(actor.sessions.values()):
        actor.close(session)
    yield from request(actor, client.Goodbye)
    actor.stop()  # or a call that crossed the goodbye would take the hang-up for an outage


def request(actor: ClientActor, make: Callable[[int], client.Request]) -> Operation[Payload]:
    yield from greet(actor)
    number = actor.ask(lambda number: arguments.checked(make(number)))
    try:
        while (reply := actor.replies[number]) is None:
            yield Wait(actor.waiters)
    finally:
        del actor.replies[number]
    if reply.code:
        raise Error(reply.code, reply.message)
    return reply.value or NOTHING


def ask(actor: ClientActor, make: Callable[[int], client.Request]) -> Operation[dict[str, Any]]:
    answer: dict[str, Any] = unpack((yield from request(actor, make)))
    return answer


def describe(actor: ClientActor, model: str | None) -> Operation[dict[str, Any]]:
    return ask(actor, partial(client.Describe, model=arguments.plain(model)))


def configure(actor: ClientActor, model: str | None, release: str) -> Operation[dict[str, Any]]:
    return ask(actor, partial(client.Configure, model=model, release=release))


def status(actor: ClientActor, session: str | None = None) -> Operation[dict[str, Any]]:
    asking = partial(client.Status, late_chunks_of=session)
    document: dict[str, Any] = msgspec.json.decode(unpack((yield from request(actor, asking))))
    return document


def sessions(actor: ClientActor) -> Operation[list[dict[str, Any]]]:
    """What is known of each named session."""
    found: list[dict[str, Any]] = []
    while True:
        after = (found[-1]["owner"], found[-1]["name"]) if found else ("", "")
        reply = yield from request(actor, partial(client.Names, after=after))
        if not (page := msgspec.json.decode(unpack(reply))):
            return found
        found += page


def names(actor: ClientActor) -> Operation[list[str]]:
    return sorted({each["name"] for each in (yield from sessions(actor))})


def delete(actor: ClientActor, name: str, owner: str | None) -> Operation[None]:
    deleting = partial(client.Delete, name=arguments.plain(name), owner=owner)
    while True:
        try:
            yield from request(actor, deleting)
            return
        except Error as error:
            if error.code != "busy":
                raise
        yield from _pause(actor)


def _pause(actor: ClientActor) -> Operation[None]:
    """Before asking again."""
    until = actor.now + _POLL_S
    while actor.now < until:
        yield Wait(actor.waiters, until)


def _copy(
    actor: ClientActor,
    session: RemoteSession,
    attempt: Callable[[], Operation[Result]],
    retried: Sequence[str] = _OUTAGES,
) -> Operation[Result]:
    """A save or a fork waits for its session through a restart of the hub, as a step does."""
    while True:
        while not (session.attached or session.closed):
            yield Wait(session.waiters)
        session.check_open()
        try:
            return (yield from attempt())
        except Error as error:
            if error.code not in retried:
                raise
            loading = error.message if error.code == "loading" else ""
        session.check_open()
        try:
            yield from _pause(actor)
        except Error as error:
            if loading and error.code == "timeout":
                raise Error("loading", loading) from None
            raise


def migrate(actor: ClientActor, session_id: str, worker_id: str) -> Operation[None]:
    yield from request(actor, lambda number: client.Migrate(number, session_id, worker_id))


def drain(actor: ClientActor, worker_id: str, undo: bool) -> Operation[None]:
    yield from request(actor, lambda number: client.Drain(number, worker_id, arguments.plain(undo)))


def save(actor: ClientActor, session: RemoteSession, at: Any, compact: bool) -> Operation[Saved]:
    return _copy(actor, session, partial(_save, actor, session, at, compact))


def _save(actor: ClientActor, session: RemoteSession, at: Any, compact: bool) -> Operation[Saved]:
    if at is not None and not compact:  # only a worker can make a whole state of the past
        past = yield from _fork(actor, session, at)
        try:
            return (yield from _save(actor, past, None, False))
        finally:
            actor.close(past)
    asking = partial(
        client.Save, session=session.id, compact=bool(compact), at=arguments.chunk_index(at)
    )
    about = yield from ask(actor, asking)
    pieces = []
    for index in range(about["pieces"]):
        fetch = partial(client.Fetch, session=session.id, save=about["save"], piece=index)
        pieces.append((yield from request(actor, fetch)))
    return Saved(about, pieces)


def wait_to_open(actor: ClientActor) -> Operation[None]:
    while not actor.can_open:
        yield Wait(actor.waiters)
    yield from greet(actor)


def open_session(
    actor: ClientActor, spec: client.Open, pieces: Sequence[Payload] = ()
) -> Operation[RemoteSession]:
    """Ask again while the server is loading. If time runs out first, that is the error."""
    loading = ""
    while True:
        yield from wait_to_open(actor)
        is_old = actor.limits and actor.limits.revision < _VECTORS_REVISION
        if is_old and (spec.rows or spec.reseed is not None):
            raise Error("unsupported_version", "the server has neither vectors nor seeded forks")
        session = actor.open(spec, pieces)
        try:
            while not (session.assigned or session.closed):
                yield Wait(session.waiters)
            if session.assigned or not session.closed or session.closed.code != "loading":
                break
            loading = session.closed.message
            yield from _pause(actor)
        except BaseException as error:  # a timeout or a cancellation must leave no session behind
            actor.close(session, undo=True)
            if loading and getattr(error, "code", None) == "timeout" and not session.queued:
                raise Error("loading", loading) from None
            raise
        # A store knows its opener by the token.
        spec = replace(arguments.renamed(spec), token=spec.token)
    if not session.assigned:
        session.check_open()
    elif spec.name is not None and session.assigned.resumed is None:
        actor.close(session)
        raise Error("unsupported_version", "the server has no store, so it would ignore the name")
    yield Undo(session.waiters, partial(actor.close, session, undo=True))
    return session


def recorded(
    actor: ClientActor, opening: Operation[RemoteSession], writer: SessionWriter | None
) -> Operation[RemoteSession]:
    session = yield from opening
    if writer:
        writer.attach(actor, session)
    return session


def fork(
    actor: ClientActor, session: RemoteSession, at: Any, name: str | None = None, seed: Any = None
) -> Operation[RemoteSession]:
    """A fork whose answer was lost may have taken its name, so it is not asked for again."""
    retried = _OUTAGES if name is None else ("unknown_session",)
    return _copy(actor, session, partial(_fork, actor, session, at, name, seed), retried)


def _fork(
    actor: ClientActor, session: RemoteSession, at: Any, name: str | None = None, seed: Any = None
) -> Operation[RemoteSession]:
    if at is not None and seed is not None:  # a seed needs a whole state, which the past lacks
        past = yield from _fork(actor, session, at)
        try:
            return (yield from _fork(actor, past, None, name, seed))
        finally:
            actor.close(past)
    spec = replace(arguments.renamed(session.spec), snapshot_bytes=0, chunks=[], fingerprint="")
    spec = replace(spec, parent=session.id, at=arguments.chunk_index(at), rebuilt=False)
    spec = replace(spec, reseed=arguments.whole(seed), name=arguments.plain(name))
    return (yield from open_session(actor, arguments.checked(spec)))


def close_named(actor: ClientActor, sessions: Iterable[RemoteSession]) -> Operation[None]:
    """Let their steps and events apply first. All are closed, even if this raises."""
    named, timeout = [each for each in sessions if each.spec.name is not None], None
    try:
        for session in named:
            while session.unapplied:
                while session.playback.room <= 0:  # an event's chunk needs room, and nobody reads
                    session.playback.take_chunk(actor.now)
                    session.report()
                yield Wait(session.waiters)
    except Error as error:
        timeout = error
    finally:
        for session in named:
            actor.close(session)
    failures = []
    for session in named:
        about = f"{session.spec.name!r} is closed, but"
        if session.dropped_inputs and (closed := session.closed):
            cause = timeout if timeout and closed.reason == "closed" else closed
            text = f"{session.dropped_inputs} of its steps and events may not have applied"
            failures.append(Error(cause.code, f"{about} {text}: {cause.message}"))
        elif session.errors:
            first = session.errors[0]
            failures.append(Error(first.code, f"{about} an input failed: {first.message}"))
        session.dropped_inputs = 0
        session.errors.clear()
    if failures:
        raise Error(failures[0].code, "; ".join(each.message for each in failures))


def close_session(actor: ClientActor, session: RemoteSession) -> Operation[None]:
    actor.close(session)
    while session.id in actor.sessions:
        yield Wait(session.waiters)


def send(session: RemoteSession, mode: client.InputMode, value: Payload) -> Operation[int]:
    if session.errors and mode != "pause":
        session.submit(mode, value)
        earlier = yield from _take_error(session)
        raise Error(earlier.code, f"an earlier input failed: {earlier.message}")
    input_id = session.submit(mode, value)
    while not session.is_sent(input_id):
        session.check_open()
        yield Wait(session.waiters)
    return input_id


def emit(session: RemoteSession, value: Payload) -> Operation[int]:
    """It raises no earlier input's error, so an error from here means that it was not sent."""
    while not session.can_queue_event(value):
        session.check_open()
        yield Wait(session.waiters)
    return session.submit("event", value)


def step(session: RemoteSession, value: Payload, form: Any) -> Operation[Chunk]:
    form = None if form is None else arguments.form(form)
    try:
        while not session.can_queue_step:
            session.check_open()
            yield Wait(session.waiters)
    except Error as error:  # `timeout` promises that the step still applies
        if error.code == "timeout":
            raise Error("busy", _STEP_NOT_SENT) from None
        raise
    input_id = session.submit("step", value, form)
    session.answers[input_id] = None
    try:
        while (answer := session.answers[input_id]) is None:
            session.check_open()
            yield Wait(session.waiters)
    except BaseException:
        session.keep_unclaimed(session.answers.pop(input_id))
        raise
    yield Undo(session.waiters, partial(session.keep_unclaimed, session.answers.pop(input_id)))
    if isinstance(answer, Error):
        raise Error(*answer.args)  # raising it as it is would keep the input in a cycle
    return answer


def next_chunk(actor: ClientActor, session: RemoteSession) -> Operation[Chunk | None]:
    while (yield from _may_go_on(session)):
        if session.playback:
            chunk = session.playback.take_chunk(actor.now)
            session.note_taken()
            yield Undo(session.waiters, partial(session.playback.put_back, chunk))
            return chunk
        session.report(hungry=True)
        yield Wait(session.waiters)
    return None


def next_frame(actor: ClientActor, session: RemoteSession) -> Operation[Frame | None]:
    playback = session.playback
    while (yield from _may_go_on(session)):
        if playback.skip_empty():
            session.note_taken()
        elif actor.now >= playback.due_at:
            frame = playback.take_frame(actor.now)
            session.note_taken()
            yield Undo(session.waiters, partial(playback.put_back, frame.chunk, frame.offset))
            return frame
        else:  # a frame that has arrived, and only waits until it is due, is not late
            yield Wait(session.waiters, playback.due_at, can_time_out=not playback)
    return None


def _take_error(session: RemoteSession) -> Operation[Error]:
    error = session.errors.popleft()
    yield Undo(session.waiters, partial(session.errors.appendleft, error))
    return Error(*error.args)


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
