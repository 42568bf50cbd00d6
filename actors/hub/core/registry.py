"""What all of a pool's parts need: its settings, its versions, its workers and the outbox."""

from collections import Counter
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

from tempoact.actors.actor import Outbox
from tempoact.actors.hub.core.members import Worker
from tempoact.actors.hub.core.versions import Version
from tempoact.actors.messages import client, cluster
from tempoact.actors.policies.policy import Policy
from tempoact.actors.settings import Settings
from tempoact.errors import Error
from tempoact.transport.wire.codec import Message
from tempoact.transport.wire.payload import Payload


class Requester(NamedTuple):
    """Who is owed a Reply."""

    link: str
    request: int


class Term:
    """A hub's place in the order of hubs: the Unix time of its start, in milliseconds.

    All that a hub numbers begins above what any earlier one has numbered.
    """

    def __init__(self, number: int) -> None:
        self.number = number
        self.first_epoch = number * 1000  # of an adopted session. JavaScript holds it exactly
        self.serials: Iterator[int] = count(number << 20)


class Registry:
    def __init__(
        self, settings: Settings, policy: Policy, out: Outbox, counters: Counter[str], term: Term
    ) -> None:
        self.settings = settings
        self.policy = policy
        self.out = out
        self.versions: list[Version] = []  # empty only until the first worker is ready
        self.start_failure: Error | None = None
        self.workers: dict[str, Worker] = {}
        self.counters = counters
        self.term = term

    @property
    def is_ready(self) -> bool:
        return any(worker.ready for worker in self.workers.values())

    @property
    def current(self) -> Version:
        """The version for new sessions: the latest of those that have a worker in service."""
        return max(self.versions, key=self._rank) if len(self.versions) > 1 else self.versions[0]

    def version_of(self, fingerprint: str) -> Version | None:
        """The one that takes a save of that fingerprint."""
        own = [each for each in self.versions if each.model.fingerprint == fingerprint]
        accepting = [each for each in self.versions if fingerprint in each.model.accepted]
        return max(own or accepting, key=self._rank, default=None)

    def accepts(self, version: Version, fingerprint: str) -> bool | None:
        """None until one of its workers has answered. Call it again if that takes long."""
        if (answer := version.accepts.get(fingerprint)) is not None:
            return answer
        workers = [each for each in self.workers.values() if each.version is version and each.ready]
        newest = max(workers, key=lambda worker: worker.seniority, default=None)
        if newest and newest.ready and not newest.ready.model.may_accept:
            return False
        self.tell(newest, cluster.Accepts(fingerprint))
        return None

    def is_gone(self, version: Version) -> bool:
        """Whether it has been replaced, and no worker of it is to be expected."""
        has_worker = any(worker.version is version for worker in self.workers.values())
        return version.has_left and not has_worker and version is not self.current

    def in_service(self, version: Version) -> list[Worker]:
        workers = self.workers.values()
        return [worker for worker in workers if worker.version is version and worker.in_service]

    def tell(self, worker: Worker | None, message: Message) -> None:
        if worker and worker.link:
            self.out.send(worker.link, message)

    def tell_standing(self, worker: Worker) -> None:
        self.tell(worker, cluster.Standing(self.term.number, worker.seniority, worker.keeps_drain))

    def answer(self, requester: Requester | None, outcome: Payload | Error | None = None) -> None:
        if requester and isinstance(outcome, Error):
            self.out.send(requester.link, client.Reply(requester.request, None, *outcome.args))
        elif requester and not isinstance(outcome, Error):
            self.out.send(requester.link, client.Reply(requester.request, outcome))

    def _rank(self, version: Version) -> tuple[bool, int, int]:
        return bool(self.in_service(version)), version.upgraded, version.seniority
