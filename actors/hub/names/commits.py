"""Group commits. What a named session says to its client waits here until the store has it.

Even a chunk that is sent again waits for a new write, since only that proves that no other hub has
taken the name meanwhile.
"""

import math
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from tempoact.actors.actor import DIRECTOR, Outbox
from tempoact.actors.hub.core.lifecycle import Follower
from tempoact.actors.hub.core.members import Session
from tempoact.actors.hub.core.states import Event, State
from tempoact.actors.hub.names.keeper import Held, Keeper
from tempoact.actors.hub.names.lane import Lane, Ticket
from tempoact.actors.hub.pools.pool import Pool, Pools
from tempoact.actors.messages import client, local
from tempoact.actors.messages.store import Commit, Holder, Name, Write
from tempoact.errors import Error
from tempoact.transport.wire.codec import Message
from tempoact.transport.wire.link import TICK_S

_MOST_LEAD_S, _LEAD_HALF_LIFE_S = 0.25, 30.0
_BACKLOG_BYTES = 2**20  # in one commit, which all chunks wait for
_TOUCHES_PER_LEASE = 4  # an idle session writes too, to hear of a takeover and to not expire
_LONGEST_TOUCH_S = 60.0  # well within the grace of another hub's expiry

Ending = tuple[client.CloseReason, Error]
TAKEN_OVER: Ending = "taken_over", Error("closed", "its name has been opened again, elsewhere")
DELETED: Ending = "deleted", Error("closed", "its name has been deleted from the store")
OUTRUN: Ending = "parked", Error("closed", "another hub has heard from its client")
_NO_SNAPSHOT: Ending = (
    "store_failed",
    Error("too_large", "its journal is over journal_bytes, and no snapshot could be taken"),
)

_Batch = list[tuple[Keeper, Write]]
_Fenced = dict[int, Holder | None] | Error


class Commits:
    def __init__(self, pools: Pools, out: Outbox, on_released: Callable[[Keeper], None]) -> None:
        self.by_name: dict[Name, Keeper] = {}
        self.by_session: dict[str, Keeper] = {}
        self.lane = Lane(out, pools.term)
        self.has_discarded = False
        self.has_followed = False  # so a fork may be ready for its place
        self.lead_s = 0.0  # by which named streams are early, in case a commit is slow
        self._pools = pools
        self._out = out
        self._settings = pools.first.registry.settings
        self._on_released = on_released
        self._due: dict[Keeper, None] = {}
        self._ticket: Ticket | None = None
        self._batch: _Batch = []
        self._apart: dict[Keeper, Ticket] = {}  # the writes of a commit that has failed
        self._is_flush_due = False
        for pool in pools.values():
            pool.lifecycle.hold, pool.lifecycle.follow = self._hold, self._follow
            pool.lifecycle.listeners.append(self._hear)

    def add(self, keeper: Keeper) -> None:
        self.by_name[keeper.name] = self.by_session[keeper.holder.session] = keeper

    def make_due(self, keeper: Keeper) -> None:
        """The flush comes after the messages that are waiting, which can then share its commit."""
        self._due[keeper] = None
        if not (self._is_flush_due or self._ticket):
            self._is_flush_due = True
            self._out.send(DIRECTOR, local.Flush())

    def flush(self) -> None:
        self._is_flush_due = False
        if self._ticket:
            return
        due, self._due, self._batch, room_bytes = self._due, {}, [], _BACKLOG_BYTES
        for keeper in sorted(due, key=lambda keeper: len(keeper.backlog)):
            if keeper.holding and keeper.journal.is_open and keeper not in self._apart:
                suspicion = self._pool_of(keeper.session).blame.lasting(keeper.session)
                write = keeper.next_write(room_bytes, suspicion)
                room_bytes -= sum(row.record.nbytes for row in write.rows) * bool(keeper.backlog)
                keeper.written_at = self._out.now
                self._batch.append((keeper, write))
        if self._batch:
            commit = Commit([write for _, write in self._batch])
            then = partial(self._confirm_batch, self._out.now)
            self._ticket = self.lane.ask(commit, then, math.inf)

    def end(self, keeper: Keeper, reason: client.CloseReason, error: Error) -> None:
        """At once, without the store. What it holds is never delivered."""
        self.release(keeper)
        session = keeper.session
        if session.state is not State.ENDED:
            self._pool_of(session).lifecycle.end(session, reason, error)
        else:
            self._out.send(session.link, client.Closed(session.id, reason, *error.args))

    def release(self, keeper: Keeper) -> None:
        del self.by_name[keeper.name], self.by_session[keeper.holder.session]
        self._due.pop(keeper, None)
        if ticket := self._apart.pop(keeper, None):  # it may never succeed, as on a full disk
            ticket.then = None
        self._on_released(keeper)
        keeper.drop_held()

    def is_kept(self, keeper: Keeper) -> bool:
        return self.by_name.get(keeper.name) is keeper

    def tick(self) -> None:
        self.lead_s *= 0.5 ** (TICK_S / _LEAD_HALF_LIFE_S)
        touch_s = min(self._settings.lease_s / _TOUCHES_PER_LEASE, _LONGEST_TOUCH_S)
        for keeper in list(self.by_name.values()):
            if keeper.held or keeper.closed:
                self._watch(keeper)
            if keeper.session.owner is None and keeper.session.state is not State.ENDED:
                self._watch_for_workers(keeper)
            if self.is_kept(keeper) and self._out.now >= keeper.written_at + touch_s:
                self.make_due(keeper)
        if self._ticket and self._ticket.failure:
            self._ticket.then = None
            self._split_batch()
        self.lane.tick()

    def _hear(self, session: Session, event: Event, _: object) -> None:
        if event is Event.LOSE and (keeper := self.by_session.get(session.id)):
            keeper.snapshot_wait_s = 0.0  # a failed worker's silence says nothing of the next

    def _split_batch(self) -> None:
        """The fault may be in one session's rows, which must not hold up the others."""
        for keeper, write in self._batch:
            if self.is_kept(keeper):
                then = partial(self._confirm_apart, keeper, write)
                self._apart[keeper] = self.lane.ask(Commit([write]), then, math.inf)
        self._ticket = None
        self.flush()

    def _watch(self, keeper: Keeper) -> None:
        """Something waits to be delivered."""
        session, settings = keeper.session, self._settings
        if keeper.awaits_snapshot and keeper.journal.draft is None:
            self._pool_of(session).snapshots.consider(session)
            keeper.snapshot_wait_s += TICK_S * bool(session.owner and not session.target)
            if keeper.snapshot_wait_s > settings.transfer_timeout_s:
                self.end(keeper, *_NO_SNAPSHOT)
            return
        if keeper.awaits_snapshot:
            self.make_due(keeper)
        keeper.snapshot_wait_s = 0.0
        keeper.store_wait_s += TICK_S
        obstacle = self.lane.obstacle(self._apart.get(keeper))
        if keeper.store_wait_s > settings.store_timeout_s:
            self.end(keeper, "store_failed", obstacle)
        elif keeper.store_wait_s > TICK_S and not keeper.closed:
            self._out.send(session.link, client.Queued(session.id, obstacle.message))

    def _watch_for_workers(self, keeper: Keeper) -> None:
        """They may have gone to another hub, which must first be able to read of any blame."""
        session, pool = keeper.session, self._pool_of(keeper.session)
        has_worker = any(each.in_service for each in pool.registry.workers.values())
        is_stranded = session.state is State.UNPLACED or not has_worker
        if not is_stranded or self._out.now < session.since + self._settings.worker_timeout_s:
            return
        is_stored = keeper.written_at > session.since and keeper.committed == keeper.writes
        if is_stored or not keeper.has_head or session not in pool.blame.suspects:
            lack = f"the model {pool.name!r} has no worker{' with room for it' * has_worker}"
            self._out.send(session.link, client.Queued(session.id, lack, "loading"))

    def _pool_of(self, session: Session) -> Pool:
        return self._pools[session.spec.model or ""]

    def _hold(self, session: Session, message: Message) -> None:
        keeper = self.by_session.get(session.id)
        needs_write = isinstance(message, client.Chunk | client.Assigned | client.Closed)
        if keeper is None or not (needs_write or keeper.held):
            self._out.send(session.link, message)
            return
        keeper.session = session
        if keeper.is_first_holder and isinstance(message, client.Assigned):
            message = replace(message, resumed=False)  # even if its Open had to be repeated
        if not isinstance(message, client.Closed):
            keeper.held.append(Held(session.link, message, needs_write * (keeper.writes + 1), []))
        elif keeper.has_head:
            is_passing = keeper.was_open and message.reason == "refused"
            keeper.closed = replace(message, reason="parked") if is_passing else message
            keeper.closed = keeper.explain(keeper.closed)
        else:
            self.release(keeper)
            self._out.send(session.link, message)
            return
        if needs_write:
            self.make_due(keeper)

    def _follow(self, session: Session, follower: Follower) -> None:
        if (keeper := self.by_session.get(session.id)) and keeper.held:
            keeper.held[-1].followers.append(follower)
        else:
            follower(None)

    def _confirm_batch(self, asked_at: float, fenced: _Fenced) -> None:
        # A chunk waits for the commit under way, and then for its own.
        self.lead_s = max(self.lead_s, min(2 * (self._out.now - asked_at), _MOST_LEAD_S))
        for keeper, write in self._batch:
            self._confirm(keeper, write, fenced)
        self._ticket = None
        self.flush()

    def _confirm_apart(self, keeper: Keeper, write: Write, fenced: _Fenced) -> None:
        del self._apart[keeper]
        self.make_due(keeper)  # flushes have passed it over
        self._confirm(keeper, write, fenced)

    def _confirm(self, keeper: Keeper, write: Write, fenced: _Fenced) -> None:
        self.has_discarded |= bool(write.discarded)
        if not self.is_kept(keeper):
            return
        if isinstance(fenced, Error):
            self.end(keeper, "store_failed", fenced)
        elif write.id in fenced:
            ending = why_not_held(keeper.holder, fenced[write.id])
            # Nobody can delete a name that has no session yet. Another opener has given it up.
            was_unwritten = keeper.holding and not (keeper.holding.head or keeper.committed)
            self.end(keeper, *(TAKEN_OVER if ending is DELETED and was_unwritten else ending))
        else:
            self._deliver(keeper, write)

    def _deliver(self, keeper: Keeper, write: Write) -> None:
        held, is_stopped = keeper.held, keeper.awaits_snapshot
        keeper.committed, keeper.store_wait_s = keeper.writes, 0.0
        if not is_stopped:
            keeper.snapshot_wait_s = 0.0
        while held and held[0].after_write <= keeper.committed and not is_stopped:
            link, message, _, followers = held.popleft()
            self._out.send(link, message)
            for follower in followers:
                self.has_followed = True
                follower(None)
        if keeper.backlog:
            self._due[keeper] = None
        elif keeper.closed and write.head and write.head.is_parked:
            self.release(keeper)
            self._out.send(keeper.session.link, keeper.closed)


def why_not_held(ours: Holder, stored: Holder | None) -> Ending:
    return DELETED if stored is None else OUTRUN if stored.is_same(ours) else TAKEN_OVER
