"""Why a tick has no action.

The worker confirms each input. If it does not, a ping follows the input up the link, and the hub
answers that itself. So a ping that is late blames the link, and one that is not blames the worker.
"""

import math
from typing import Literal, NamedTuple

from tempoact.actors.messages import client
from tempoact.errors import Error
from tempoact.sdk.actor import ClientActor
from tempoact.sdk.remote import RemoteSession

Reason = Literal[
    "starting",
    "stalled",
    "unanswered",
    "slow_link",
    "slow_model",
    "dead_worker",
    "lost_server",
    "bad_observation",
    "model_error",
]

_PING_AFTER_S = 0.02
_WORKER_SILENCE_S = 0.25
_LINK_DELAY_S = 0.5  # by when a server that is gone has also missed a beat
_MISSED_BEAT_S = 0.5
_FAULT_LASTS_S = 1.0  # beyond a call of the model, unless it comes again
_REASONS: dict[str, Reason] = {
    "bad_input": "bad_observation",
    "bad_message": "bad_observation",
    "too_large": "bad_observation",
    "model_error": "model_error",
    "lost": "dead_worker",
}
_CERTAINTY: dict[Reason, int] = {"unanswered": 0, "slow_link": 1, "slow_model": 1}  # others have 2


class Stall(NamedTuple):
    reason: Reason
    error: Error

    @classmethod
    def of(cls, error: Error) -> "Stall":
        return cls(_REASONS.get(error.code, "lost_server"), error)

    def explains(self, earlier: "Stall") -> bool:
        """Whether it says more of the same outage, whose cause may show only after it began."""
        return _CERTAINTY.get(self.reason, 2) > _CERTAINTY.get(earlier.reason, 2)


STARTING = Stall("starting", Error("loading", "the first actions are still on their way"))
STALLED = Stall("stalled", Error("timeout", "the loop did not tick until its actions were too old"))
_UNANSWERED = Stall("unanswered", Error("timeout", "the model's worker has not answered in time"))


class Diagnosis:
    """What one session's feed has seen. A tick may call `explain`, which only reads."""

    def __init__(self, actor: ClientActor, remote: RemoteSession, allowed_s: float) -> None:
        """A loop starves if its chunks take longer than `allowed_s` from their observations."""
        self.well_at = -math.inf  # of the last observation whose chunk came in time
        self._actor = actor
        self._remote = remote
        self._allowed_s = allowed_s
        self._fault: tuple[Stall, float] | None = None  # and when it last came
        self._link_s = self._model_s = 0.0  # as last measured
        self._held_at = math.inf  # since when the worker has had an observation to run
        self._awaited_id = 0
        self._unconfirmed_at = self._reached_hub_at = math.inf  # of that input
        self._worker_delay_s = 0.0  # from the hub to the last confirmation, as far as is known
        self._ping: int | None = None

    def explain(self, now: float, excuse: Stall | None, silent_s: float) -> Stall:
        """`excuse` is the loop's own reason, if nothing is wrong with the others."""
        if (fault := self._fault) and now < fault[1] + _FAULT_LASTS_S + self._model_s:
            return fault[0]
        link_s, held_s = self._link_s, now - self._held_at
        if (unconfirmed_s := now - self._unconfirmed_at) > _PING_AFTER_S + 2 * link_s:
            is_on_link = self._reached_hub_at > now and silent_s < _MISSED_BEAT_S
            if not (is_on_link and unconfirmed_s > _PING_AFTER_S + _LINK_DELAY_S):
                return excuse or _UNANSWERED
            link_s, held_s = unconfirmed_s, 0.0
        model_s = max(self._model_s, held_s)
        if link_s + model_s <= self._allowed_s and (excuse or held_s < 0):
            return excuse or _UNANSWERED
        allowed = f"an action must come within {self._allowed_s:.3g} s"
        if link_s > max(model_s, self._allowed_s / 2):
            text = f"the link is too slow: it takes {link_s:.3g} s, and {allowed}"
            return Stall("slow_link", Error("timeout", text))
        if link_s + model_s <= self._allowed_s:
            allowed = "the actions have run out"
        text = f"the model is too slow or too busy: it has taken {model_s:.3g} s, and {allowed}"
        return Stall("slow_model", Error("timeout", text))

    def note_fault(self, error: Error, now: float) -> None:
        self._fault, self._held_at = (Stall.of(error), now), math.inf

    def note_held(self, now: float) -> None:
        self._held_at = min(self._held_at, now)

    def note_upload(self, upload_s: float) -> None:
        self._link_s = max(self._link_s, upload_s - self._worker_delay_s)

    def note_chunk(self, link_s: float, model_s: float, observed_at: float) -> None:
        """Call this before the guard sees it."""
        delay_s, self._worker_delay_s = min(self._worker_delay_s, link_s), 0.0
        self._link_s, self._model_s, self._held_at = link_s - delay_s, model_s + delay_s, math.inf
        if link_s + model_s <= self._allowed_s:
            self.well_at, self._fault = observed_at, None
        elif self._fault and self._fault[0].reason != "dead_worker":
            self._fault = None

    def rest(self) -> None:
        """The worker has no observation to run."""
        self._held_at = math.inf

    def restart(self) -> None:
        self._fault, self._held_at = None, math.inf

    def follow(self, last_id: int, now: float) -> None:
        """Call this before and after sending."""
        remote = self._remote
        is_settled = remote.has_delivered_all
        if remote.delay:
            self.note_fault(Error("lost", f"it waits for another worker: {remote.delay}"), now)
        if self._unconfirmed_at < math.inf:
            if not (is_settled or remote.delay or remote.is_acknowledged(self._awaited_id)):
                if now >= self._unconfirmed_at + _PING_AFTER_S:
                    self._follow_ping(now)
                return
            self._worker_delay_s = max(0.0, now - self._reached_hub_at)
            self.forget_ping()
        self._awaited_id, self._unconfirmed_at = last_id, math.inf if is_settled else now

    def forget_ping(self) -> None:
        if self._ping is not None:
            del self._actor.replies[self._ping]
        self._ping, self._reached_hub_at = None, math.inf

    def _follow_ping(self, now: float) -> None:
        actor = self._actor
        if not self._remote.attached:
            self.forget_ping()
        elif self._ping is None:
            if actor.limits and actor.limits.revision >= client.ROBOTS_REVISION:
                self._ping = actor.ask(client.Ping)
        elif (reply := actor.replies[self._ping]) is None:
            return
        elif reply.code:
            self.forget_ping()
        else:
            self._reached_hub_at = min(self._reached_hub_at, now)
        if now >= self._reached_hub_at + _WORKER_SILENCE_S and (assigned := self._remote.assigned):
            text = f"worker {assigned.worker} does not answer: it is dead or frozen"
            self.note_fault(Error("lost", text), now)
