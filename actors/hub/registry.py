"""What all of the director's parts need: the settings, the model, the workers and the outbox."""

from collections import Counter
from itertools import count
from typing import NamedTuple

from tempoact.actors.actor import Outbox
from tempoact.actors.hub.transfer_costs import TransferCosts
from tempoact.actors.hub.workers import Worker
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


class Registry:
    model: cluster.ModelInfo  # once `has_model`, which is before there is any session

    def __init__(self, settings: Settings, policy: Policy, out: Outbox) -> None:
        self.settings = settings
        self.policy = policy
        self.out = out
        self.has_model = False
        self.start_failure: Error | None = None
        self.workers: dict[str, Worker] = {}
        self.counters: Counter[str] = Counter()
        self.transfers = count(1)
        self.costs = TransferCosts()

    def worker_named(self, worker_id: str) -> Worker:
        if worker_id not in self.workers:
            known = ", ".join(self.workers) or "none"
            raise Error("unknown_worker", f"no worker {worker_id!r:.80}; there are: {known:.500}")
        return self.workers[worker_id]

    def tell(self, worker: Worker | None, message: Message) -> None:
        if worker and worker.link:
            self.out.send(worker.link, message)

    def answer(self, requester: Requester | None, outcome: Payload | Error | None = None) -> None:
        if requester and isinstance(outcome, Error):
            self.out.send(requester.link, client.Reply(requester.request, None, *outcome.args))
        elif requester and not isinstance(outcome, Error):
            self.out.send(requester.link, client.Reply(requester.request, outcome))
