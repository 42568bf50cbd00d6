"""A queue of requests to the store. One is under way at a time, and is repeated if that fails."""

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
    asked_at: float
    patience_s: float


class Lane:
    def __init__(self, out: Outbox, term: Term) -> None:
        self._out = out
        self._serials = term.serials
        self._tickets: deque[Ticket] = deque()
        self._number: int | None = None  # of the first, while the store has it
        self._failure: str | None = None  # since the store last did anything
        self._clock_s = 0.0  # in ticks, so that the hub's own pause is not the store's delay
        self._answered_at = -math.inf

    @property
    def is_held_up(self) -> bool:
        since = max(self._tickets[0].asked_at, self._answered_at) if self._tickets else math.inf
        return self._clock_s > since + TICK_S

    @property
    def obstacle(self) -> Error:
        """Why a request may be waiting."""
        return Error("store_failed", self._failure or "the store is slow to answer")

    def ask(
        self, request: Request[Result], then: Callable[[Result | Error], None], patience_s: float
    ) -> Ticket:
        """It fails once the store has done nothing for `patience_s`."""
        self._tickets.append(ticket := Ticket(request, then, self._clock_s, patience_s))
        if len(self._tickets) == 1:
            self._send()
        return ticket

    def take(self, answer: Answer) -> None:
        if answer.number != self._number:
            return
        self._number = None
        if answer.code == "store_failed":
            is_new, self._failure = self._failure is None, answer.message
            if is_new:  # it may only have been an old connection
                _log.warning("%s", answer.message, extra={"event": "store_failed"})
                self._send()
            return
        self._failure, self._answered_at = None, self._clock_s
        ticket = self._tickets.popleft()
        self._send()
        if ticket.then:
            ticket.then(Error(answer.code, answer.message) if answer.code else answer.result)

    def tick(self) -> None:
        self._clock_s += TICK_S
        for ticket in list(self._tickets):
            waited_s = self._clock_s - max(ticket.asked_at, self._answered_at)
            if (then := ticket.then) and waited_s > ticket.patience_s:
                ticket.then = None
                then(self.obstacle)
        is_out = self._number is not None
        self._tickets = deque(
            each for place, each in enumerate(self._tickets) if each.then or (is_out and not place)
        )
        self._send()

    def _send(self) -> None:
        while self._number is None and self._tickets:
            if self._tickets[0].then is None:
                self._tickets.popleft()
            else:
                self._number = next(self._serials)
                self._out.send(STORE, Ask(self._number, self._tickets[0].request))
