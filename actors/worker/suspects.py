"""Naming to the hub the session whose call may kill this worker, before that call starts."""

from tempoact.actors.actor import HOST, HUB, Outbox
from tempoact.actors.messages.cluster import Suspect, SuspectCall
from tempoact.actors.messages.local import SuspectNamed


class SuspectReporter:
    """No call starts while the hub may believe anything but the truth about it."""

    def __init__(self, out: Outbox) -> None:
        self._out = out
        self._suspect_call: SuspectCall | None = None
        self._sent = 0
        self._confirmed = 0

    def announce(self, suspect_call: SuspectCall | None, *, survived: bool = False) -> bool:
        """Return whether the hub knows. With `survived`, the call named before has returned."""
        if suspect_call != self._suspect_call:
            self._suspect_call = suspect_call
            self._sent += 1
            self._out.send(HOST, SuspectNamed(True))
            self._out.send(HUB, Suspect(self._sent, suspect_call, survived))
        return self._confirmed == self._sent

    def confirm(self, echo: Suspect) -> None:
        if echo.number == self._sent:
            self._confirmed = self._sent
            self._out.send(HOST, SuspectNamed(self._suspect_call is not None))

    def reset(self) -> None:
        """The hub at the end of a new link suspects nobody."""
        self._suspect_call, self._confirmed = None, self._sent
        self._out.send(HOST, SuspectNamed(False))
