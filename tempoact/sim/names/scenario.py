"""A chaos run with names: to the usual faults it adds those that only named sessions outlast."""

import random
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, get_args

from tempoact.actors.actor import DIRECTOR
from tempoact.actors.messages import local, store
from tempoact.actors.node import Dialler, Listener
from tempoact.config import Config
from tempoact.sdk.remote import RemoteSession
from tempoact.sim.cluster import director_of, invoke
from tempoact.sim.conditions import Fault
from tempoact.sim.names.chronicle import Chronicle
from tempoact.sim.names.user import NamingUser
from tempoact.sim.scenario import CROWDED_S, FAULTS_S, HEALING_S, Scenario
from tempoact.sim.user import User
from tempoact.sim.witness import Witness
from tempoact.sim.world import Process

Disaster = Literal[
    "kill client",
    "kill all",
    "lose hub",  # for longer than a lease, or for good if there is another
    "pause hub",
    "shut down",
    "store down",
    "store stalls",
]
_PARKING_S = 10.0  # as a real hub allows
_DAY_S = 86400
_MOST_VISITS = 10
_LASTING = ("unknown_model", "model_error", "too_large")
_TABLES = ("sessions", "rows", "discarded")


class NamedScenario(Scenario):
    """At its end every name is opened once more, and then deleted."""

    users: list[NamingUser]  # type: ignore[assignment]

    def __init__(self, seed: int, **chosen: Any) -> None:
        chance = random.Random(f"names {seed}")
        drawn = chance.choices(get_args(Disaster), k=chance.randrange(5))
        self._disasters: Sequence[Disaster] = chosen.pop("disasters", drawn)
        chosen = {"hubs": chance.choice((1, 2))} | chosen
        if chosen["hubs"] > 1:
            chosen["separate_workers"] = True
        self._named_share = 1.0 if chosen["hubs"] > 1 else chance.choice((0.6, 1.0))
        self._chronicle: Chronicle | None = None
        self._gone: list[NamingUser] = []
        self._calm_at = 0.0
        super().__init__(seed, **chosen)
        self.cluster.store.delay_s = chance.choice((0.001, 0.001, 0.02, 0.1))
        self.cluster.store.failure_rate = chance.choice((0, 0, 0.1))
        self.cluster.on_stop = self._finish_stop

    @property
    def chronicle(self) -> Chronicle:
        self._chronicle = self._chronicle or Chronicle(self.cluster, self._config, self._witness)
        return self._chronicle

    def run(self) -> Counter[str]:
        counts = super().run() + self.chronicle.counts
        return sum((user.counts for user in self._gone), counts)

    def _make_witness(self) -> Witness:
        return Witness(self.world, self._config, has_one_address=self._conditions.hubs == 1)

    def _make_user(self) -> User:
        given = self._conditions
        user = NamingUser(self._chance, self._worker_ids, given.unusual_inputs, self.chronicle)
        user.named_share = self._named_share
        return user

    def _draw_config(self, pools: Mapping[str, Sequence[str]]) -> Config:
        return replace(super()._draw_config(pools), store_timeout_s=4)

    # Faults.

    def _inject_faults(self) -> None:
        for disaster in self._disasters:
            self.world.at(self._chance.uniform(1, FAULTS_S), partial(self._befall, disaster))
        super()._inject_faults()
        self.cluster.store.failure_rate = 0

    def _strike(self, fault: Fault) -> None:
        if self._conditions.hubs > 1 and fault in ("kill hub", "stale hub"):
            self._kill_hub(self._choose_hub(), self._chance.uniform(0.05, 3))
        else:
            super()._strike(fault)

    def _befall(self, disaster: Disaster) -> None:
        chance, now, database = self._chance, self.world.now, self.cluster.store
        hub, lease_s = self._choose_hub(), self._config.lease_s
        if disaster == "kill client":
            self._replace_client(chance.randrange(len(self.users)))
        elif disaster in ("store down", "store stalls"):
            until = self._lasts(chance.choice((0.5, 2, self._config.store_timeout_s + 1)))
            self.chronicle.note_outage(until)
            if disaster == "store down":
                database.down_until = max(database.down_until, until)
            else:
                database.stalled_until = max(database.stalled_until, until)
        elif self._has_stale_hub or not hub.is_reachable:
            pass
        elif disaster == "pause hub":
            hub.freeze(duration_s := chance.choice((2, 3, lease_s + 1)))
            self.chronicle.paused_at[hub] = now
            self.chronicle.woke_at[hub] = self._lasts(duration_s)
            self._note_absence(duration_s)
            self._count_pause()
            self.world.at(now + duration_s, self._count_pause)
        elif disaster == "shut down":
            for user in self.users:
                user.has_seen_stop = True
            hub.later(now, lambda: hub.node.tell(DIRECTOR, local.Shutdown()))
            self.world.at(now + _PARKING_S, partial(self._finish_stop, hub))
        elif disaster == "kill all":
            self._kill_hub(hub, chance.uniform(0.05, 1))
            for worker in list(self.cluster.workers.values()):
                self._strike_worker(worker, "kill")
        elif len(self.cluster.directors) > 1 and not self._is_stopping():
            hub.alive = False
        else:
            self._kill_hub(hub, lease_s + 1)

    def _count_pause(self) -> None:
        self._hub_pauses += 1

    def _choose_hub(self) -> Process[Listener]:
        """One that a client is using."""
        return self.world.hubs[self._chance.choice(self._clients).address]

    def _is_stopping(self) -> bool:
        return any(director.names.is_stopping for director in self.cluster.directors)

    def _lasts(self, duration_s: float) -> float:
        self._calm_at = max(self._calm_at, until := self.world.now + duration_s)
        return until

    def _kill_hub(self, hub: Process[Listener], absent_s: float) -> None:
        if hub.alive:
            hub.alive = False
            self.world.at(self._lasts(absent_s), partial(self.cluster.start_hub, hub.address))
            self._note_absence(absent_s)

    def _finish_stop(self, hub: Process[Listener]) -> None:
        self.world.at(self.world.now + 0.01, partial(self._kill_hub, hub, 0.2))

    def _note_absence(self, duration_s: float) -> None:
        """With another fault before or after it, even half a lease can cost a client its link."""
        for user in self.users if 2 * duration_s >= self._config.lease_s else ():
            self._broken_links[user] += 1
            for remote in (each.remote for each in user.live if each.remote.spec.name is None):
                self._witness.histories[remote.id].is_cut_off = True

    def _supervise(self) -> None:
        super()._supervise()
        if self.world.now > FAULTS_S + CROWDED_S:
            for process, user in zip(self._clients, self.users, strict=True):
                if any(self._is_crowded_out(process, each.remote) for each in user.live):
                    invoke(process, user.close_one_served)
                elif any(each.remote.is_stranded for each in user.live):
                    invoke(process, user.undo_drains)  # of workers that have come here since

    def _is_crowded_out(self, client: Process[Dialler], remote: RemoteSession) -> bool:
        """Its hub's workers are full, since others have gone to another hub for good."""
        pools = director_of(self.world.hubs[client.address]).pools
        session = pools.session(remote.id)
        if not (self._conditions.hubs > 1 and remote.is_stranded and session):
            return False
        pool = pools.of_session(remote.id)
        is_full = not pool.loads.all_free_slots(session.version, 0)
        return is_full and bool(pool.registry.in_service(session.version))

    def _replace_client(self, place: int) -> None:
        old, self._clients[place].alive = self.users[place], False
        self._gone.append(old)
        new = self._prepare(self._make_user())
        assert isinstance(new, NamingUser)
        new.has_seen_stop = old.has_seen_stop
        self._broken_links[new] = self._broken_links[old]
        self.users[place], self._clients[place] = new, self.cluster.add_client(new)

    # Checks.

    def _is_calm(self) -> bool:
        is_over = self.world.now > self._calm_at and not self._is_stopping()
        if self._conditions.hubs > 1:
            return is_over and not self.world.cut
        return is_over and super()._is_calm()

    def _check_release(self) -> None:
        super()._check_release()
        self._check_names()
        super()._check_release()  # and so the hub holds nothing of a parked session
        self._expect_none("names that outlast their deletion", self._delete_all)
        self.cluster.store.clock_ahead_s += _DAY_S  # for what a hub that died has left
        for director in self.cluster.directors:
            director.names.catalog._expire_at = self.world.now
        self._expect_none("rows that outlast their names", lambda _: self._stored_lines())

    def _check_names(self) -> None:
        for name, story in list(self.chronicle.current.items()):
            if story.starts and not story.may_have_ended:
                self._check_name(name)
        for story in self.chronicle.stories.values():
            story.check()

    def _check_name(self, name: str) -> None:
        world, user, closed = self.world, self.users[0], None
        for _ in range(_MOST_VISITS):
            world.run_until(lambda: user.is_welcome, HEALING_S, 0.1)
            self._have_users(lambda each: each is user and user.visit(name))
            visit = [*user.tracked_sessions.values()][-1]
            self._expect_none("unanswered steps", lambda x: [e for e in x.live if not e.answered])
            closed = visit.remote.closed
            self._have_users(User.close_all)
            if closed is None or closed.code in _LASTING:  # as the chronicle has agreed
                return
            self._have_users(User.undo_drains)
            world.run(world.now + 1)
        raise AssertionError(f"a name does not go on: {closed}")

    def _delete_all(self, user: User) -> list[object]:
        if user is self.users[0] and user.is_welcome and all(user.replies.values()):
            for name in self.chronicle.current:
                invoke(self._clients[0], partial(self.users[0].delete, name))
        return [*self.cluster.store.tables.serve(store.List(None, store.Name("", "")))]

    def _stored_lines(self) -> list[object]:
        run = self.cluster.store.tables.database.run
        return [line for x in _TABLES for line in run(f"SELECT * FROM tempoact_{x} LIMIT 1")]

    def _check_ends(self) -> None:
        for user in self.users:
            for session in user.judged:
                del user.tracked_sessions[session]
        super()._check_ends()
