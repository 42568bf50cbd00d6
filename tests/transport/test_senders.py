"""Who sent a message, by the kernel's word."""

import os
import socket

import pytest
import zmq
from support import PATIENCE_S, wait_for

from tempoact.transport.curve import STRANGER
from tempoact.transport.sockets import Context, Socket
from tempoact.transport.users import is_own_user


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_a_connection_is_its_users_until_it_closes(host):
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, 0), family=family) as listener:
        with socket.create_connection(listener.getsockname()[:2]):
            accepted, _ = listener.accept()
            assert is_own_user(accepted.fileno())
        with accepted:
            assert not is_own_user(accepted.fileno())


def test_a_descriptor_that_is_no_connection_is_nobodys():
    with open(os.devnull) as file, socket.socket() as unconnected:  # noqa: PTH123
        assert not is_own_user(file.fileno()) and not is_own_user(unconnected.fileno())


def test_a_message_is_not_credited_to_the_next_holder_of_its_descriptor():
    listener = Socket(Context(), listens=True)
    sources = listener.screen(())
    address = listener.bind("tcp://127.0.0.1:*", 1024)

    def serve_until(condition):
        def turn():
            for source, on_readable in sources.items():
                if source.poll(0):
                    on_readable()
            return condition()

        return wait_for(turn)

    with zmq.Context() as context:
        with context.socket(zmq.DEALER) as first:
            first.connect(address)
            first.send(b"first")
            serve_until(listener.readable)
        [monitor] = (each for each in sources if each.type == zmq.PAIR)
        assert monitor.poll(PATIENCE_S * 1000)
        frames = listener._socket.recv_multipart(copy=False)
        # The descriptor goes to a connection of this user's before the message is looked at.
        descriptor = frames[1].get(zmq.SRCFD)
        wait_for(lambda: not os.path.exists(f"/proc/self/fd/{descriptor}"))  # noqa: PTH110
        pairs = [socket.socketpair()]
        while max(each.fileno() for each in pairs[-1]) < descriptor:
            pairs.append(socket.socketpair())
        assert is_own_user(descriptor)
        assert listener._senders.identify(frames[1]) == STRANGER
        for pair in pairs:
            for each in pair:
                each.close()
        with context.socket(zmq.DEALER) as second:
            second.connect(address)
            second.send(b"second")
            assert serve_until(listener.receive)[1:] == (None, [b"second"])
    listener.close()
