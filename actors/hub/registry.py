"""What all of a pool's parts need: its settings, its versions, its workers and the outbox."""

from collections import Counter
from itertools import count
from typing import NamedTuple

from tempoact.actors.actor import Outbox
from tempoact.actors.hub.versions import Version
from tempoact.actors.hub.workers import Worker
from tempoact.actors.messages import client
from tempoact.actors.policies.policy import Policy
from tempoact.actors.settings import Settings
from tempoact.errors import Error
from tempoact.transport.wire.codec import Message
from tempoact.transport.wire.payload import Payload


class Requester(NamedTuple):
    """Who is owed a Reply."""

    link: str
    request: int


class Registry:
    def __init__(
        self, settings: Settings, policy: Policy, out: Outbox, counters: Counter[str]
    ) -> None:
        self.settings = settings
        self.policy = policy
        self.out = out
        self.versions: list[Version] = []  # empty only until the first worker is ready
        self.start_failure: Error | None = None
        self.workers: dict[str, Worker] = {}
        self.counters = counters
        self.transfers = count(1)

    @property
    def is_ready(self) -> bool:
        return any(worker.ready for worker in self.workers.values())

    @property
    def current(self) -> Version:
        """The version for new sessions: the latest of those that have a worker in service."""
        return max(self.versions, key=self._rank) if len(self.versions) > 1 else self.versions[0]

    def version_of(self, fingerprint: str) -> Version | None:
        matching = (each for each in self.versions if each.model.fingerprint == fingerprint)
        return max(matching, key=self._rank, default=None)

    def in_service(self, version: Version) -> list[Worker]:
        workers = self.workers.values()
        return [worker for worker in workers if worker.version is version and worker.in_service]

    def tell(self, worker: Worker | None, message: Message) -> None:
        if worker and worker.link:
            self.out.send(worker.link, message)

    def answer(self, requester: Requester | None, outcome: Payload | Error | None = None) -> None:
        if requester and isinstance(outcome, Error):
            self.out.send(requester.link, client.Reply(requester.request, None, *outcome.args))
        elif requester and not isinstance(outcome, Error):
            self.out.send(requester.link, client.Reply(requester.request, outcome))

    def _rank(self, version: Version) -> tuple[bool, float, float]:
        return bool(self.in_service(version)), version.upgraded_at, version.started_at
