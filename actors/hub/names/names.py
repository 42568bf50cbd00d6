"""The director's part for named sessions: it takes their messages, and runs their openings."""

from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from typing import Any
from unicodedata import normalize

from tempoact.actors.actor import Outbox
from tempoact.actors.hub.core.states import State
from tempoact.actors.hub.names.catalog import Catalog, owner_of
from tempoact.actors.hub.names.commits import OUTRUN, TAKEN_OVER, Commits
from tempoact.actors.hub.names.keeper import Keeper
from tempoact.actors.hub.names.lane import Lane, Ticket
from tempoact.actors.hub.names.loading import Ended, Steps
from tempoact.actors.hub.names.opening import Context, Opening, begin, check_id
from tempoact.actors.hub.names.pauses import Pauses
from tempoact.actors.hub.pools.adoption import Adoption
from tempoact.actors.hub.pools.pool import Pools
from tempoact.actors.messages import client, local
from tempoact.actors.messages.store import Answer, Holder, Holding, Name, Take
from tempoact.errors import Error
from tempoact.transport.wire.link import TICK_S

_PASSING = ("at_capacity", "busy", "loading")  # a client that had its session asks again
_NAME_CHARACTERS = 256  # as in a message, but normalizing can make more of them


@dataclass(eq=False)
class _Running:
    opening: Opening
    steps: Steps[None]
    ticket: Ticket | None = None


class Names:
    def __init__(self, pools: Pools, adoption: Adoption, out: Outbox) -> None:
        self.commits = Commits(pools, out, self._note_released)
        self.is_stopping = False
        self._lane = Lane(out, pools.term)
        self._hub = Context(pools, adoption, self.commits, Pauses(out), started_at=float("inf"))
        self.catalog = Catalog(pools, out, self._lane, self.commits, self._hub.pauses)
        self._out = out
        self._settings = pools.first.registry.settings
        self._most_openings = 2 * sum(x.registry.settings.max_sessions for x in pools.values())
        self._openings: dict[Name, _Running] = {}
        self._by_link: dict[str, dict[str, _Running]] = {}
        self._naming: dict[Keeper, Ticket] = {}  # copies that wait for their names
        self._released: list[Name] = []
        self._has_changed = False

    def open(self, link: str, who: local.Identity, asked: client.Open | client.Resume) -> None:
        assert asked.name is not None
        name = Name(owner_of(who), normalize("NFC", asked.name))
        holder = Holder(asked.session, sha256(asked.token).hexdigest(), asked.attempt)
        try:
            if self.is_stopping:
                raise Error("loading", "the server is stopping")
            if len(name.text) > _NAME_CHARACTERS:
                text = f"a name has at most {_NAME_CHARACTERS} characters in Unicode's form NFC"
                raise Error("bad_input", f"{text}, but this one has {len(name.text)}")
            if isinstance(asked, client.Open) and asked.is_copy:
                self._open_copy(link, name, holder, asked)
            elif isinstance(asked, client.Open) or not self._reattach(link, name, holder, asked):
                self._start(Opening(self._hub, link, name, holder, asked))
        except (Ended, Error) as obstacle:
            self._tell_end(link, asked, obstacle)

    def forget_client(self, link: str, session_id: str | None = None) -> None:
        waiting = self._by_link.get(link, {})
        for each in list(waiting) if session_id is None else waiting.keys() & {session_id}:
            self._stop(waiting[each])

    def has_begun(self, link: str, session_id: str) -> bool:
        """Whether this client's session has made its name, which nobody else has held."""
        keeper = self.commits.by_session.get(session_id)
        return bool(keeper and keeper.is_first_holder and keeper.session.link == link)

    def undo(self, session_id: str) -> None:
        keeper = self.commits.by_session[session_id]
        if keeper.holding:  # first, so that the name's next opener does not find it
            self.catalog.discard(keeper.holding)
        self.commits.end(keeper, "closed", Error("closed", "the client gave up opening it"))

    def take_answer(self, answer: Answer) -> None:
        self.commits.lane.take(answer)
        self._lane.take(answer)

    def check_id(self, session_id: str) -> None:
        check_id(self._hub, session_id)

    def settle(self) -> bool:
        """Return whether a session may have come or gone since the last call."""
        while self._released:
            running = self._openings.get(self._released.pop())
            if running and running.ticket is None:
                self._advance(running, None)
        has_changed = self._has_changed or self.commits.has_followed
        self._has_changed = self.commits.has_followed = False
        return has_changed

    def stop(self) -> None:
        self.is_stopping = True
        for running in list(self._openings.values()):
            self._stop(running, Error("loading", "the server is stopping"))

    def retry_waiting(self) -> None:
        self._released += self._openings

    def tick(self) -> None:
        now = self._out.now
        self._hub.started_at = min(self._hub.started_at, now)
        self._hub.pauses.tick()
        self.commits.tick()
        self._lane.tick()
        self.catalog.tick()
        self.retry_waiting()
        for each in self._openings.values():
            if each.ticket and self._lane.waited_s(each.ticket) > TICK_S:
                cause = self._lane.obstacle(each.ticket).message
                self._out.send(each.opening.link, client.Queued(each.opening.holder.session, cause))

    def _reattach(self, link: str, name: Name, holder: Holder, resume: client.Resume) -> bool:
        """Return whether the session is still here, and goes on as an unnamed one would."""
        keeper, adoption = self.commits.by_name.get(name), self._hub.adoption
        if keeper is None or not keeper.holder.is_same(holder) or name in self._openings:
            return False
        session, pool = keeper.session, self._hub.pools.of_session(holder.session)
        if session.state is State.ENDED or session in pool.parking.sessions:
            return False
        if resume.epoch > session.epoch:  # it has been to another hub since
            return False
        if holder.is_behind(keeper.holder) or not adoption.is_rested(session):
            raise Ended(OUTRUN)
        keeper.holder = holder
        keeper.drop_held()
        adoption.reattach(session, link, resume)
        return True

    def _open_copy(self, link: str, name: Name, holder: Holder, spec: client.Open) -> None:
        """At once, since its pieces follow. Nothing reaches its client before it has its name."""
        if name in self.commits.by_name or name in self._openings:
            raise Error("bad_input", f"a session is named {name.text!r} already")
        check_id(self._hub, spec.session)
        begin(self._hub, keeper := Keeper(name, holder), link, spec)
        if self.commits.is_kept(keeper):
            take = Take(name, holder, "new", self._settings.store_bytes)
            self.catalog.note_use()
            then, patience_s = partial(self._name_copy, keeper), self._settings.store_timeout_s
            self._naming[keeper] = self._lane.ask(take, then, patience_s)

    def _name_copy(self, keeper: Keeper, holding: Holding | Error | None) -> None:
        del self._naming[keeper]
        if isinstance(holding, Error):
            self.commits.end(keeper, "refused", holding)
        elif holding:
            keeper.take(holding)
            self.commits.make_due(keeper)

    def _start(self, opening: Opening) -> None:
        if rival := self._openings.get(opening.name):
            theirs, is_open = rival.opening.holder, isinstance(opening.asked, client.Open)
            is_own = theirs.is_same(opening.holder)
            if opening.holder.is_behind(theirs) or not (is_own or is_open):
                raise Ended(OUTRUN)
            is_displaced = not is_own and isinstance(rival.opening.asked, client.Open)
            self._stop(rival, Ended(TAKEN_OVER if is_displaced else OUTRUN))
        if len(self._openings) >= self._most_openings:
            raise Error("busy", "too many named sessions are opening")
        if opening.holder.session in self._by_link.get(opening.link, ()):
            raise Error("bad_message", f"the session id {opening.holder.session} is in use")
        running = self._openings[opening.name] = _Running(opening, opening.steps())
        self._by_link.setdefault(opening.link, {})[opening.holder.session] = running
        self.catalog.note_use()
        self._advance(running, None)

    def _advance(self, running: _Running, result: Any) -> None:
        running.ticket = None
        try:
            if isinstance(result, Error):
                raise Error(*result.args)
            request = running.steps.send(result)
        except StopIteration:
            self._stop(running)
        except (Ended, Error) as obstacle:
            self._stop(running, obstacle)
        except Exception as bug:
            self._stop(running, self._hub.pools.first.lifecycle.contain(bug, None))
        else:
            if request is not None:
                then, patience_s = partial(self._advance, running), self._settings.store_timeout_s
                running.ticket = self._lane.ask(request, then, patience_s)

    def _stop(self, running: _Running, obstacle: Ended | Error | None = None) -> None:
        opening, self._has_changed = running.opening, True
        if running.ticket:
            running.ticket.then = None
        running.steps.close()
        del self._openings[opening.name], self._by_link[opening.link][opening.holder.session]
        if not self._by_link[opening.link]:
            del self._by_link[opening.link]
        self.catalog.abandon(opening.holding)
        if obstacle:
            self._tell_end(opening.link, opening.asked, obstacle)

    def _tell_end(self, link: str, asked: client.Open | client.Resume, why: Ended | Error) -> None:
        if isinstance(why, Ended):
            reason, error = why.ending
        elif isinstance(asked, client.Open):
            reason, error = "refused", why
        elif why.code == "store_failed":
            reason, error = "store_failed", why
        else:
            reason, error = "parked" if why.code in _PASSING else "lost", why
        self._out.send(link, client.Closed(asked.session, reason, *error.args))

    def _note_released(self, keeper: Keeper) -> None:
        self._released.append(keeper.name)
        self._has_changed = True
        if ticket := self._naming.pop(keeper, None):  # or it could take the name from the next
            ticket.then = None
        if not keeper.has_head:
            self.catalog.abandon(keeper.holding)
