"""What has befallen each name, under any hub, and so whether a named session's end was fair."""

import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

from tempoact.actors.messages import client, cluster, store
from tempoact.config import Config
from tempoact.sdk.remote import RemoteSession
from tempoact.sim.checking import Tracked
from tempoact.sim.cluster import Cluster, director_of
from tempoact.sim.names.story import Story
from tempoact.sim.witness import Witness
from tempoact.sim.world import Process
from tempoact.transport.wire.link import TICK_S

Hub = Process[Any]

_REFUSALS = ("at_capacity", "bad_input", "busy", "loading", "model_error", "rate_limited")
_SLACK_S = 1.0  # as waits are timed only at ticks


@dataclass
class Visit:
    """One client's session under a name."""

    remote: RemoteSession
    asked_at: float
    opened_at: float = math.inf
    story: Story | None = None  # that it has last taken
    fence: int = 0
    copy: Tracked | None = None  # if it is a fork or a restore

    @property
    def spec(self) -> client.Open:
        return self.remote.spec


class Chronicle:
    def __init__(self, home: Cluster, config: Config, witness: Witness) -> None:
        self.stories: dict[int, Story] = {}  # by the store's id
        self.current: dict[str, Story] = {}  # by name
        self.visits: dict[str, Visit] = {}
        self.counts = Counter[str]()
        self.woke_at = defaultdict[Hub, float](lambda: -math.inf)  # from a long pause
        self.paused_at = defaultdict[Hub, float](lambda: math.inf)
        self._world = world = home.world
        self._config = config
        self._histories = witness.histories
        self._outage = (-math.inf, -math.inf)  # of the store
        self._taken: dict[str, tuple[float, Hub]] = {}  # by name: when and where
        self._sent_at: dict[tuple[str, int], float] = {}  # by session and attempt
        self._deleting_at: dict[str, float] = {}  # when a client has last asked, by name
        self._excuses: dict[tuple[str, str], str] = {}  # by session and code
        self._unexported: set[str] = set()  # the sessions of which an export has failed
        home.store.tap = self._note_served
        world.taps[cluster.Made] = self._note_made
        world.taps[cluster.ExportFailed] = lambda _, failed: self._unexported.add(failed.session)
        world.taps[cluster.Suspended] = self._note_suspended
        world.taps[client.Closed] = self._note_closed

    def note_outage(self, until: float) -> None:
        since, last_until = self._outage
        is_new = self._world.now > last_until + _SLACK_S
        self._outage = (self._world.now if is_new else since, max(until, last_until))

    def note_asked(self, message: client.Open | client.Resume | client.Delete) -> None:
        now = self._world.now
        if isinstance(message, client.Delete):
            self._deleting_at[message.name] = now
        else:
            self._sent_at[message.session, message.attempt] = now

    def note_opened(self, assigned: client.Assigned) -> tuple[Story, int]:
        visit = self.visits[assigned.session]
        story, visit.opened_at = visit.story, self._world.now
        assert story, "a session has opened that the store knows nothing of"
        is_later = any(fence < visit.fence for fence in story.starts)
        assert assigned.resumed or not is_later, "a name that was received was forgotten"
        story.note_start(visit.fence, assigned.next_index)
        self.counts["names that went on"] += is_later
        return story, visit.fence

    def is_carried(self, story: Story) -> bool:
        """Whether workers with different weights have built its state."""
        held = [name for name, visit in self.visits.items() if visit.story is story]
        return len({each for name in held for each in self._histories[name].weights}) > 1

    def check_end(self, closed: client.Closed) -> bool:
        """Of a session that its client has not closed. Return False if the Witness must judge."""
        visit = self.visits[closed.session]
        name, story = visit.spec.name or "", visit.story
        is_open = visit.opened_at < math.inf
        assert "the store has only" not in closed.message, "a chunk that was received was forgotten"
        excuse = self._excuses.get((closed.session, closed.code))
        match closed.reason:
            case "closed" | "poisoned":
                return False
            case "lost" if closed.code == "disconnected":
                return False
            case "taken_over":
                rivals = [x for x in self.visits.values() if x.spec.name == name and x is not visit]
                is_fair = any(each.opened_at >= visit.asked_at for each in rivals)
                excuse = "another had opened its name" if is_fair else None
            case "deleted":
                is_fair = story.is_deleted if story else name in self._deleting_at
                excuse = "its name was deleted" if is_fair else None
            case "end_of_stream":
                stories = [story] if is_open else self.stories.values()
                is_fair = any(x and x.name == name and x.may_have_ended for x in stories)
                excuse = "its stream had ended" if is_fair else None
            case "parked" if not is_open and visit.spec.is_copy:
                excuse = "a copy was interrupted"
            case "lost" if "its parent gave no snapshot" in closed.message:
                return False
            case "refused" if not is_open and (closed.code in _REFUSALS or visit.spec.is_copy):
                excuse = "it was refused"
        assert excuse, f"a named session ended for no cause: {closed}"
        self.counts[f"names ended as {excuse}"] += 1
        return True

    def _note_served(self, hub: Hub, request: store.Request[Any], result: Any) -> None:
        if isinstance(request, store.Take) and result:
            holder = request.holder
            if result.head:
                asked_at = self._sent_at[holder.session, holder.attempt]
                self._check_fresh(hub, request.name.text, asked_at)
            self._note_taken(self.visits[holder.session], request.name.text, result)
            self._taken[request.name.text] = self._world.now, hub
        elif isinstance(request, store.Delete) and result:
            if (story := self.stories[request.id]).is_deleted:
                return
            self._check_fresh(hub, story.name, self._deleting_at[story.name])
            self.current.pop(story.name).is_deleted = True
            self.counts["deletions"] += 1

    def _check_fresh(self, hub: Hub, name: str, asked_at: float) -> None:
        taken_at, taker = self._taken.get(name, (-math.inf, hub))
        is_stale = taker is not hub and asked_at < taken_at < self.woke_at[hub]
        assert not is_stale, f"a hub that woke has undone what came after its request: {name}"

    def _note_taken(self, visit: Visit, name: str, holding: store.Holding) -> None:
        story = visit.story = self.stories.setdefault(holding.id, Story(name))
        last, self.current[name] = self.current.get(name, story), story
        is_kept = last is story and holding.head
        assert is_kept or not last.starts, f"a name that was received was forgotten: {name}"
        if holding.head is None:
            story.origin = None if visit.spec.is_copy else (0, visit.spec.seed)
        visit.fence = holding.fence

    def _note_made(self, _: Process[Any], made: cluster.Made) -> None:
        if (visit := self.visits.get(made.chunk.session)) and visit.story:
            visit.story.made[made.chunk.index].append(made.chunk.data)
            visit.story.may_have_ended |= made.chunk.final

    def _note_suspended(self, _: Process[Any], suspended: cluster.Suspended) -> None:
        if suspended.failed:
            self._unexported.add(suspended.session)

    def _note_closed(self, hub: Hub, closed: client.Closed) -> None:
        """Causes pass, so they are looked for as the hub speaks."""
        if (visit := self.visits.get(closed.session)) and (why := self._cause(hub, visit, closed)):
            self._excuses[closed.session, closed.code] = why

    def _cause(self, hub: Hub, visit: Visit, closed: client.Closed) -> str | None:
        now, (since, until) = self._world.now, self._outage
        if closed.code == "store_failed":
            has_lasted = min(now, until) - since >= self._config.store_timeout_s - _SLACK_S
            if self.paused_at[hub] <= until:  # it could not see the outage end
                until = max(until, self.woke_at[hub])
            return "the store was away" if has_lasted and now <= until + _SLACK_S else None
        if closed.code == "too_large":
            if closed.session in self._unexported:
                return "its exports failed"
            is_late = now - self._histories[closed.session].exporting_since >= 2 * TICK_S
            return "its worker left an export unanswered" if is_late else None
        if closed.code == "unknown_model":
            workers = director_of(hub).pools.workers()
            served = {x.ready.model.fingerprint for x in workers if x.ready}
            needed = re.search("needs the version '(.*?)'", closed.message)
            return "its version was gone" if needed and needed[1] not in served else None
        return None
