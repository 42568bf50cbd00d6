"""The host joins its worker to the hub, spawns sessions and hands them their messages."""

import logging
import math
from collections.abc import Callable
from itertools import count

from msgspec.structs import replace

from tempoact.actors.actor import BATCHER, DRIVER, HUB, Actor, Spawn, Wake
from tempoact.actors.messages import client, cluster, local
from tempoact.actors.node import Expect, LinkDown, LinkUp
from tempoact.actors.policies.costs import Costs
from tempoact.actors.policies.policy import Policy
from tempoact.actors.settings import Settings
from tempoact.actors.worker.batcher import Batcher
from tempoact.actors.worker.inputs import CheckInput
from tempoact.actors.worker.session import SessionActor
from tempoact.transport.wire.codec import Fault, Message, Unreadable

_log = logging.getLogger("tempoact.worker")

_ForSession = (
    client.Input
    | client.Report
    | client.Piece
    | client.Refused
    | cluster.Activate
    | cluster.Drop
    | cluster.Export
    | cluster.Entry
    | cluster.Made
    | cluster.Standby
    | cluster.SendEntries
    | cluster.SwapIn
    | cluster.Suspend
)


class Host(Actor):
    def __init__(
        self,
        join: cluster.Join,
        settings: Settings,
        policy: Policy,
        check_input: CheckInput,
        accepts: Callable[[str], object],
    ) -> None:
        super().__init__()
        limits = {key: getattr(settings, key) for key in cluster.SHARED_LIMITS}
        self._join = replace(join, limits=limits)
        self._settings = settings
        self._policy = policy
        self._check_input = check_input
        self._model_accepts = accepts
        self._ready: cluster.Ready | None = None
        self._costs = Costs(settings.max_batch)  # the batcher learns them, and sessions read them
        # A session that returns gets a new address, where no result for its past self arrives.
        self._addresses: dict[str, str] = {}
        self._unnamed: set[str] = set()  # only this hub can go on with these
        self._groups: set[str] = set()  # the tensor channels that this hub has had it use
        self._numbers = count()
        self._suspect_named = False
        self._is_answered = self._is_accepted = False  # by the hub at the other end of this link
        self._standing = cluster.Standing()
        self._leave_by = math.inf

    @property
    def obstacle(self) -> str | None:
        """Why the hub would give it no session."""
        if self._leave_by < math.inf:
            return "it is leaving"
        if self._ready is None:
            return "it is loading its model"
        return None if self._is_accepted else "the hub has not accepted it"

    def loyalty_s(self) -> float:
        return self._settings.lease_s if self._unnamed else 0.0

    def receive(self, message: Message, sender: str) -> None:
        if isinstance(message, _ForSession):
            if type(message) is cluster.Export and message.group:
                self._groups.add(message.group)
            if address := self._addresses.get(message.session):
                if self._suspect_named and isinstance(message, client.Input):
                    self.out.send(address, local.Unchecked(message))
                else:
                    self.out.send(address, message)
            return
        match message:
            case cluster.Place():
                self._spawn(message)
            case local.Retired(session) if self._addresses.get(session) == sender:
                del self._addresses[session]
                self._unnamed.discard(session)
                self._leave_if_done()
            case cluster.Leave(grace_s):
                self._leave_by = min(self._leave_by, self.out.now + grace_s)
                self._announce_leaving()
                self.out.wake_at(self._leave_by)
                self._leave_if_done()
            case Wake():
                self._leave_if_done()
            case cluster.Accepts(fingerprint):
                self.out.send(HUB, replace(message, answer=self._accepts(fingerprint)))
            case cluster.Standing():
                self._standing = message
                if not self._is_answered:
                    self._is_answered = True
                    self._say_ready()
            case cluster.Allowance():
                self._is_accepted = True
                self.out.send(BATCHER, message)
            case cluster.Suspect():
                self.out.send(BATCHER, message)
            case local.SuspectNamed():
                self._suspect_named = message.active
            case cluster.WantHeartbeat(link):
                self.out.send(DRIVER, replace(self._join, heartbeat_of=link))
            case cluster.ChannelKey():
                self.out.send(DRIVER, message)
            case cluster.ForgetChannel(group):
                self._groups.discard(group)
                self.out.send(DRIVER, message)
            case LinkDown(moves=True):  # the next hub is none of this one's successors
                self._standing = cluster.Standing(draining=self._standing.draining)
                for session in sorted(self._unnamed):
                    self.out.send(self._addresses[session], cluster.Drop(session))
            case LinkDown(silent=True) if self._leave_by < math.inf:
                self.out.send(DRIVER, local.Left(len(self._addresses)))
            case LinkUp():
                # A send reads the state itself, which may step again under the next hub.
                for group in sorted(self._groups):
                    self.receive(cluster.ForgetChannel(group), sender)
                self._is_answered = self._is_accepted = False
                self._join = replace(self._join, standing=self._standing)
                self.out.send(HUB, self._join)
                if self._leave_by < math.inf:
                    self._announce_leaving()
                for address in self._addresses.values():
                    self.out.send(address, local.Reconnected())
            case local.Loaded():
                self._ready = message.ready
                model = message.ready.model
                self._costs.take_priors(message)
                batcher = Batcher(self._settings, self._policy, self._costs, model.chunk_s)
                self.out.effects.append(Spawn(BATCHER, batcher))
                self._say_ready()
            case cluster.Failed(code, text) | Fault(code, text) | Unreadable(code, text):
                self.out.send(HUB, cluster.Failed(code, text))
                self.out.send(DRIVER, cluster.Failed(code, text))

    def _announce_leaving(self) -> None:
        self.out.send(HUB, cluster.Leave(self._leave_by - self.out.now))
        # A grace can be an hour, but no client waits that long for a hub.
        self.out.send(HUB, Expect(3 * self._settings.lease_s))

    def _say_ready(self) -> None:
        """Only to a hub that has answered: a stopped one may read the greeting much too late."""
        if self._ready and self._is_answered:
            self.out.send(HUB, self._ready)
            self.out.send(BATCHER, LinkUp())

    def _leave_if_done(self) -> None:
        """It need not ask: if a session is on its way here, the hub will find it another place."""
        if self._leave_by < math.inf and (not self._addresses or self.out.now >= self._leave_by):
            self.out.send(DRIVER, local.Left(len(self._addresses)))

    def _spawn(self, place: cluster.Place) -> None:
        assert self._ready is not None
        address = self._addresses[place.session] = f"session {next(self._numbers)}"
        if place.group:
            self._groups.add(place.group)
        if place.spec.name is None:
            self._unnamed.add(place.session)
        model = self._ready.model.for_rows(place.spec.rows)
        check = (lambda *_: None) if place.spec.rows else self._check_input  # its step checks rows
        session = SessionActor(address, place, model, self._settings, self._costs, check)
        self.out.effects.append(Spawn(address, session))
        if place.saved_by and not self._accepts(place.saved_by):
            text = f"the file is of another model: {place.saved_by!r}, not {model.fingerprint!r}"
            self.out.send(
                address, local.Broken("bad_snapshot", f"{text}, which does not accept it")
            )

    def _accepts(self, fingerprint: str) -> bool:
        try:
            return bool(self._model_accepts(fingerprint))
        except Exception:
            _log.warning("the model's `accepts` failed on %r", fingerprint, exc_info=True)
            return False
