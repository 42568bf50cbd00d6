"""The client actor by itself, on a node without a socket."""

from functools import partial
from itertools import count

import pytest

from tempoact.actors.actor import CLIENT
from tempoact.actors.messages import client
from tempoact.actors.node import Dialler
from tempoact.sdk.actor import ClientActor, Invoke
from tempoact.sdk.arguments import new_spec
from tempoact.transport.wire.codec import Packet, Reset


@pytest.fixture
def node():
    tokens = (number.to_bytes(16, "big") for number in count())
    node = Dialler({CLIENT: ClientActor()}, CLIENT, {}, partial(next, tokens))
    node.advance(0.0)
    node.outgoing.clear()
    return node


def test_a_request_made_as_the_link_is_lost_goes_out_on_the_next_link(node):
    actor = node.actors[CLIENT]
    node.receive(b"", None, Packet(bytes(16), 0, 0, Reset()), 0.1)
    node.tell(CLIENT, Invoke(lambda: actor.ask(client.Status)))
    node.advance(0.1)
    assert [packet.message for _, packet in node.outgoing] == [client.Hello(), client.Status(1)]
    assert actor.replies == {1: None}


def test_a_session_ends_if_the_hub_that_reset_its_link_is_never_heard_again(node):
    actor, welcome = node.actors[CLIENT], client.Welcome(8, 4, 2**20, lease_s=1)
    node.receive(b"", None, Packet(bytes(16), 1, 1, welcome), 0.0)
    node.tell(CLIENT, Invoke(lambda: actor.open(new_spec())))
    node.advance(0.0)
    [session] = actor.sessions.values()
    assigned = client.Assigned(session.id, 1, "open", "w0", 0, 1.0, 1)
    node.receive(b"", None, Packet(bytes(16), 2, 2, assigned), 0.0)
    node.receive(b"", None, Packet(bytes(16), 0, 0, Reset()), 0.0)
    node.advance(0.0)
    assert not session.closed
    for tick in range(1, 7):
        node.advance(tick / 4)
    assert (session.closed.reason, session.closed.code) == ("lost", "disconnected")


def test_timers_fire_in_order_and_an_action_has_only_its_latest(node):
    actor, fired = node.actors[CLIENT], []
    first, second, moved = (partial(fired.append, name) for name in ("first", "second", "moved"))
    for at, action in ((0.01, moved), (0.03, second), (0.02, first), (0.2, moved)):
        node.tell(CLIENT, Invoke(partial(actor.call_at, at, action)))
    assert node.advance(0.0) == 0.02
    assert (node.advance(0.1), fired) == (0.2, ["first", "second"])
