"""Opening a name, whether it is new, parked, or held here or at another hub.

Parking, a restart, a lost host and a takeover all end here: take the name, load its journal, and
place the session like any recovery. If a worker still has the state, that is used instead.
"""

from dataclasses import dataclass
from functools import partial

from msgspec.structs import asdict, replace

from tempoact.actors.hub.copies.blame import Suspicion
from tempoact.actors.hub.core.members import Session
from tempoact.actors.hub.core.states import State
from tempoact.actors.hub.core.versions import Version
from tempoact.actors.hub.names.commits import OUTRUN, TAKEN_OVER, Commits, Ending, why_not_held
from tempoact.actors.hub.names.keeper import Keeper, suspicion_in
from tempoact.actors.hub.names.loading import (
    Ended,
    Loaded,
    Steps,
    ask,
    check_kind,
    has_memory,
    load,
)
from tempoact.actors.hub.names.pauses import Pauses
from tempoact.actors.hub.pools.adoption import Adoption
from tempoact.actors.hub.pools.opens import end_replaced, open_session
from tempoact.actors.hub.pools.pool import Pool, Pools
from tempoact.actors.messages import client
from tempoact.actors.messages.cluster import Handover, gravest
from tempoact.actors.messages.store import Find, Head, Holder, Holding, Name, Take
from tempoact.errors import Error

# How long a client waits for the worker that had its session, which may be about to join.
_WORKER_PATIENCE_S = 0.5
_FIRST_WORKERS_S = 3.0  # after this hub's start
_NOT_FOUND: Ending = (
    "deleted",
    Error("closed", "its name has been deleted from the store, or this hub has another store"),
)


@dataclass
class Context:
    pools: Pools
    adoption: Adoption
    commits: Commits
    pauses: Pauses
    started_at: float


class Opening:
    def __init__(
        self,
        hub: Context,
        link: str,
        name: Name,
        holder: Holder,
        asked: client.Open | client.Resume,
    ) -> None:
        self.link, self.name, self.holder, self.asked = link, name, holder, asked
        self.holding: Holding | None = None  # until a keeper has it
        self._hub = hub
        self._pools = hub.pools
        self._registry = hub.pools.first.registry
        self._since = self._now

    @property
    def _now(self) -> float:
        return self._registry.out.now

    def steps(self) -> Steps[None]:
        """Nobody is displaced before it is likely that this can go on."""
        asked, is_resume = self.asked, isinstance(self.asked, client.Resume)
        found = yield from ask(Find(self.name))
        if is_resume and not (found and found.holder.is_same(self.holder)):
            raise Ended(why_not_held(self.holder, found.holder) if found else _NOT_FOUND)
        if found and found.head:
            yield from self._wait_for_worker(found.head, found.holder)
        elif isinstance(asked, client.Open):
            self._pools.to_open(asked).check_ready()
        yield from self._wait_for_memory()
        yield from self._displace()
        most_bytes = self._registry.settings.store_bytes
        take = Take(self.name, self.holder, found.stamp if found else None, most_bytes)
        if self._is_stale() or (holding := (yield from ask(take))) is None:
            raise Ended(OUTRUN)
        self.holding = holding
        if holding.head:
            yield from self._go_on(holding, holding.head)
        elif isinstance(asked, client.Open):
            keeper = self._new_keeper(holding)
            begin(self._hub, keeper, self.link, asked)
        else:
            raise Error("lost", "the store has nothing of this session")

    def _wait_for_worker(self, head: Head, last_holder: Holder) -> Steps[None]:
        pool, version = yield from self._choose(head)
        check_kind(head, version.model, self._index(head))
        is_claimed = partial(self._hub.adoption.is_claimed, last_holder.session)
        if isinstance(self.asked, client.Resume):
            until = max(self._since + _WORKER_PATIENCE_S, self._hub.started_at + _FIRST_WORKERS_S)
            while head.worker and self._now < until and not is_claimed():
                if (worker := self._pools.worker(head.worker)) and worker.ready:
                    break
                yield None
        elif head.is_parked or self.asked.replaces or pool.registry.settings.admission_queue:
            return  # nobody would be displaced, or it may get in although the hub is full
        if not (is_claimed() or self.name in self._hub.commits.by_name):
            pool.placement.admission.check_room(version)

    def _wait_for_memory(self) -> Steps[None]:
        """A session that has ended has no place, but keeps its snapshot until the store has it."""
        pools, keepers = self._pools.values(), self._hub.commits.by_name.values()
        while not all(map(has_memory, pools)) and any(each.closed for each in keepers):
            yield None

    def _is_stale(self) -> bool:
        """A Resume's attempt shows that, but an Open may meet another holder."""
        return isinstance(self.asked, client.Open) and self._hub.pauses.may_be_stale(self._since)

    def _displace(self) -> Steps[None]:
        """For a Resume, the store has spoken: any other holder here has yet to hear of that."""
        while keeper := self._hub.commits.by_name.get(self.name):
            is_own = keeper.holder.is_same(self.holder)
            if self.holder.is_behind(keeper.holder) or self._is_stale():
                raise Ended(OUTRUN)
            if (session := keeper.session).state is not State.ENDED:
                parking = self._pools.of_session(session.id).parking
                parking.release(session, *(OUTRUN if is_own else TAKEN_OVER))
            if self._hub.commits.is_kept(keeper):
                yield None

    def _choose(self, head: Head) -> Steps[tuple[Pool, Version]]:
        asked, name = self.asked, self.name.text
        if head.has_ended and self._index(head) == head.next_index:
            text = f"the model has ended the stream of {name!r}"
            raise Ended(("end_of_stream", Error("closed", text)))
        if isinstance(asked, client.Open) and asked.rows != head.origin.rows:
            found, wanted = map(client.describe_rows, (head.origin.rows, asked.rows))
            raise Error("bad_input", f"{name!r} is {found}, not {wanted}")
        pool = self._pools.get(head.model)
        if isinstance(asked, client.Open) and asked.model is not None:
            if pool not in (None, named := self._pools.named(asked.model)):
                text = f"{name!r} is a session of the model {head.model!r}, not {asked.model!r}"
                raise Error("bad_input", text)
            pool = named
        pool = pool or self._pools.having(head.version)  # its pool may have been renamed
        hub = pool.registry
        while True:  # a worker of its own version may join while the current one is asked
            pool.check_ready()
            version = hub.version_of(head.version)
            if version and hub.in_service(version):
                return pool, version
            if (is_accepted := hub.accepts(hub.current, head.version)) is not None:
                break
            yield None
        if is_accepted:
            return pool, hub.current
        if version and any(w.version is version for w in hub.workers.values()):
            return pool, version
        text = f"{name!r} needs the version {head.version!r:.200}, but the server has "
        text += f"{hub.current.model.fingerprint!r:.200}; it waits in the store"
        is_early = self._now < self._hub.started_at + hub.settings.lease_s
        if is_early and isinstance(asked, client.Resume):  # its workers may yet join
            raise Error("loading", text)
        raise Error("unknown_model", text)

    def _index(self, head: Head) -> int:
        """Of the first chunk that this client lacks."""
        if isinstance(self.asked, client.Open) or self.asked.may_skip:
            return head.next_index
        if not 0 <= (received := self.asked.received) <= head.next_index:
            text = f"the store has only {head.next_index} of the {received} chunks received"
            raise Error("lost", f"{text}: it may have been put back from a backup")
        return received

    def _go_on(self, holding: Holding, head: Head) -> Steps[None]:
        index, (pool, version) = self._index(head), (yield from self._choose(head))
        loaded = yield from load(pool, version.model, holding, index)
        if (yield from self._choose(head)) != (pool, version):
            raise Error("loading", "its workers have changed")
        recalled = _recall(self._pools, self.asked, head.next_index)
        keeper = self._new_keeper(holding)
        keeper.take_over(head, index, loaded.snapshots, has_entries=loaded.has_entries)
        session = keeper.session = self._create(pool, version, head, loaded)
        self._hub.commits.add(keeper)
        session.ledger.start_at(index)
        if version.model.fingerprint != head.version:
            pool.lifecycle.carry_over(session, version)
        # A new holder hears of a reset that the last one may have missed.
        is_new = isinstance(self.asked, client.Open)
        if reset := gravest(*(x.cause for x in head.handovers if is_new or x.index == index)):
            session.ledger.handovers = [Handover(index, reset, version.model.fingerprint)]
        is_own = holding.holder.token_hash == self.holder.token_hash
        for past in filter(None, (recalled, suspicion_in(head) if is_own else None)):
            pool.blame.inherit(session, past)
        with pool.lifecycle.guard(session):
            self._place(pool, session, holding.holder)

    def _create(self, pool: Pool, version: Version, head: Head, loaded: Loaded) -> Session:
        asked, origin = self.asked, head.origin
        if isinstance(asked, client.Resume):
            asked = client.Open(asked.session, asked.token, loaded.init, **asdict(head.options))
        spec = replace(asked, name=self.name.text, model=pool.name, init=loaded.init)
        spec = replace(spec, seed=origin.seed, snapshot_bytes=origin.snapshot_bytes)
        spec = replace(spec, at=0 if origin.is_copy else None, chunks=[], fingerprint="")
        spec = replace(spec, attempt=self.holder.attempt, rows=origin.rows)
        return pool.lifecycle.unpark(spec, self.link, version, loaded.journal)

    def _place(self, pool: Pool, session: Session, last_holder: Holder) -> None:
        asked, adoption = self.asked, self._hub.adoption
        if isinstance(asked, client.Resume):
            resume = replace(asked, received=session.ledger.next_index, may_skip=False)
            if adoption.adopt_if_claimed(session, resume):
                return
        adoption.dismiss(last_holder.session)
        try:
            pool.placement.admission.request(session)
        except Error as error:
            pool.lifecycle.end(session, "refused", error)
        else:
            if isinstance(asked, client.Open):
                end_replaced(self._pools, adoption, self.link, asked, pool)

    def _new_keeper(self, holding: Holding) -> Keeper:
        check_id(self._hub, self.holder.session)
        keeper = Keeper(self.name, self.holder, was_open=isinstance(self.asked, client.Resume))
        keeper.take(holding)
        self.holding = None
        return keeper


def check_id(hub: Context, session_id: str) -> None:
    if hub.pools.session(session_id) or session_id in hub.commits.by_session:
        raise Error("bad_message", f"the session id {session_id} is in use")


def begin(hub: Context, keeper: Keeper, link: str, spec: client.Open) -> None:
    """Open a session that is new to the store."""
    hub.commits.add(keeper)
    try:
        recalled = _recall(hub.pools, spec, 0)
        open_session(hub.pools, hub.adoption, link, spec)
    except BaseException:
        hub.commits.release(keeper)
        raise
    if session := hub.pools.session(spec.session):
        keeper.session = session
        if recalled:
            hub.pools.of_session(session.id).blame.inherit(session, recalled)


def _recall(pools: Pools, asked: client.Open | client.Resume, next_index: int) -> Suspicion | None:
    """What this hub holds against a session that has been here before."""
    for pool in pools.values():
        if suspicion := pool.blame.recall(asked.token, next_index):
            if suspicion.is_convicted:
                error = Error("model_error", "it failed 2 times while running alone")
                raise Ended(("poisoned", error))
            return suspicion
    # The last try of an Open may be killing a worker even now.
    return Suspicion() if isinstance(asked, client.Open) and asked.attempt else None
