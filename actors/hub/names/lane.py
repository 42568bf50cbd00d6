"""A queue of requests to the store. One is under way at a time.

One that fails is set aside, since the fault may be in its own rows. Those set aside take turns to
be repeated, one at each tick, and all come back when one of them succeeds.
"""

import logging
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tempoact.actors.actor import STORE, Outbox
from tempoact.actors.hub.core.registry import Term
from tempoact.actors.messages.store import Answer, Ask, Request, Result
from tempoact.errors import Error
from tempoact.transport.wire.link import TICK_S

_log = logging.getLogger("tempoact.hub")


@dataclass(eq=False)
class Ticket:
    request: Request[Any]
    then: Callable[[Any], None] | None  # set it to None if the answer is no longer wanted
    since: float
    patience_s: float
    failure: str | None = None


class Lane:
    def __init__(self, out: Outbox, term: Term) -> None:
        self._out = out
        self._serials = term.serials
        self._tickets: deque[Ticket] = deque()
        self._failed: deque[Ticket] = deque()
        self._number: int | None = None  # of the first ticket, while the store has it
        self._failure: str | None = None  # since the store last did anything
        self._clock_s = 0.0  # in ticks, so that the hub's own pause is not the store's delay
        self._answered_at = -math.inf

    def waited_s(self, ticket: Ticket) -> float:
        """A wait behind others does not count while the store is serving them."""
        is_set_aside = ticket.failure and ticket in self._failed
        since = ticket.since if is_set_aside else max(ticket.since, self._answered_at)
        return self._clock_s - since

    def obstacle(self, ticket: Ticket | None = None) -> Error:
        """Why a request may be waiting."""
        failure = (ticket and ticket.failure) or self._failure
        return Error("store_failed", failure or "the store is slow to answer")

    def ask(
        self, request: Request[Result], then: Callable[[Result | Error], None], patience_s: float
    ) -> Ticket:
        """It fails once it has waited for `patience_s`."""
        self._tickets.append(ticket := Ticket(request, then, self._clock_s, patience_s))
        self._send()
        return ticket

    def take(self, answer: Answer) -> None:
        if answer.number != self._number:
            return
        self._number, ticket = None, self._tickets.popleft()
        if answer.code == "store_failed":
            self._fail(ticket, answer.message)
            self._send()
            return
        self._failure, self._answered_at = None, self._clock_s
        if ticket.failure:
            self._tickets += self._failed
            self._failed.clear()
        self._send()
        if ticket.then:
            ticket.then(Error(answer.code, answer.message) if answer.code else answer.result)

    def tick(self) -> None:
        self._clock_s += TICK_S
        for ticket in (*self._tickets, *self._failed):
            if (then := ticket.then) and self.waited_s(ticket) > ticket.patience_s:
                ticket.then = None
                then(self.obstacle(ticket))
        is_out = self._number is not None
        self._tickets = deque(
            each for place, each in enumerate(self._tickets) if each.then or (is_out and not place)
        )
        self._failed = deque(each for each in self._failed if each.then)
        if self._failed:
            self._tickets.append(self._failed.popleft())
        self._send()

    def _fail(self, ticket: Ticket, failure: str) -> None:
        if ticket.failure or self._failure:
            self._failed.append(ticket)
        else:  # it may only have been an old connection
            _log.warning("%s", failure, extra={"event": "store_failed"})
            self._tickets.appendleft(ticket)
        ticket.since = self._clock_s - self.waited_s(ticket)
        ticket.failure = self._failure = failure

    def _send(self) -> None:
        while self._number is None and self._tickets:
            if self._tickets[0].then is None:
                self._tickets.popleft()
            else:
                self._number = next(self._serials)
                self._out.send(STORE, Ask(self._number, self._tickets[0].request))
