"""What a client is told if it resumes a session that ended while its link was broken."""

from collections import OrderedDict
from dataclasses import dataclass
from functools import partial

from tempoact.actors.actor import Outbox
from tempoact.actors.hub.core.lifecycle import REMEMBERED_CLOSES, Lifecycle
from tempoact.actors.hub.core.members import Session
from tempoact.actors.hub.core.states import Event
from tempoact.actors.hub.pools.pool import Pools
from tempoact.actors.messages import client
from tempoact.actors.node import Salvage
from tempoact.transport.wire.codec import Message

_Key = tuple[str, bytes]  # a session and its token, since anyone may resume any id


@dataclass
class _Ending:
    closed: client.Closed
    epoch: int
    next_index: int
    link: str  # which holds the last chunks until they are acknowledged, or it fails


class Endings:
    def __init__(self, pools: Pools, out: Outbox) -> None:
        self._out = out
        self._endings = OrderedDict[_Key, _Ending]()
        for pool in pools.values():
            pool.lifecycle.listeners.append(partial(self._hear, pool.lifecycle))

    def __contains__(self, spec: client.Open) -> bool:
        return (spec.session, spec.token) in self._endings

    def can_answer(self, resume: client.Resume) -> bool:
        """A later epoch than ours is a later hub's, under which the session has gone on."""
        ending = self._endings.get((resume.session, resume.token))
        return ending is not None and resume.epoch <= ending.epoch

    def answer(self, link: str, resume: client.Resume) -> None:
        ending = self._endings[resume.session, resume.token]
        if ending.closed.reason == "end_of_stream" and not resume.may_skip:
            self._out.send(link, Salvage(ending.link, partial(_rest_of_stream, ending, resume)))
            ending.link = link
        else:
            self._out.send(link, ending.closed)

    def end_waiting(self, link: str, resume: client.Resume, closed: client.Closed) -> None:
        """For a session that this hub knows only from its client."""
        ending = _Ending(closed, resume.epoch, resume.received, link)
        self._remember((resume.session, resume.token), ending)
        self._out.send(link, closed)

    def _hear(self, lifecycle: Lifecycle, session: Session, event: Event, _: object) -> None:
        if event is Event.END:
            closed = next(each for each in reversed(lifecycle.closed) if each.session == session.id)
            ending = _Ending(closed, session.epoch, session.ledger.next_index, session.link)
            self._remember((session.id, session.spec.token), ending)

    def _remember(self, key: _Key, ending: _Ending) -> None:
        self._endings[key] = ending
        self._endings.move_to_end(key)
        if len(self._endings) > REMEMBERED_CLOSES:
            self._endings.popitem(last=False)


def _rest_of_stream(
    ending: _Ending, resume: client.Resume, undelivered: list[Message]
) -> list[Message]:
    rest: list[Message] = []
    index = resume.received
    for message in undelivered:
        if index == ending.next_index:  # what follows only refuses inputs that came too late
            break
        match message:
            case client.Chunk(resume.session) if message.index == index:
                rest.append(message)
                index += 1
            case client.Assigned(resume.session) if message.epoch > resume.epoch:
                rest.append(message)
            case client.Refused(resume.session):
                rest.append(message)
    if index == ending.next_index:
        return [*rest, ending.closed]
    text = f"chunk {index} can no longer be sent again"
    return [client.Closed(resume.session, "lost", "lost", text)]
