"""Another Unix user tries each door of a server, and prints what came of it as JSON."""

import contextlib
import io
import json
import os
import pwd
import sys

from support import RawClient
from websockets.sync.client import connect

import tempoact
from tempoact.actors.messages import cluster, kinds_in
from tempoact.cli import main
from tempoact.transport.wire.codec import Codec, Fault


def outcome(call):
    try:
        call()
    except tempoact.Error as error:
        return error.code
    return "allowed"


def command(*arguments):
    with contextlib.redirect_stderr(io.StringIO()) as said, contextlib.suppress(SystemExit):
        main(arguments)
    return said.getvalue()


def greet_with(message, address):
    with RawClient(address) as raw:
        raw.codec = Codec(kinds_in(cluster))
        raw.send(message)
        return raw.receive(Fault).code


def try_console(url):
    with connect(url.replace("http", "ws") + "watch", proxy=None) as socket:
        socket.send(json.dumps({"type": "hello", "token": ""}))
        socket.send(json.dumps({"type": "drain", "worker": "w0"}))
        said = {each["type"]: each for each in (json.loads(socket.recv()) for _ in range(3))}
    return [said["welcome"]["operator"], said["refused"]["code"]]


def serve_anyone():
    with tempoact.serve(model="any:Model", workers=0, bind="0.0.0.0:5870", insecure=True):
        print("serving", flush=True)
        sys.stdin.read()


def try_hub(address, session_id):
    with tempoact.connect(address) as client:
        own = client.open()
        return {
            "total": int(own.step({"add": 2}).data["total"][0]),
            "sees only its own": [each["id"] for each in client.status()["sessions"]] == [own.id],
            "migrate": outcome(lambda: client.migrate(session_id, "w1")),
            "name": outcome(lambda: client.open(name="ann")),
            "names": outcome(client.names),
            "join": greet_with(cluster.Join("guest", 0, 1), address),
            "supervise": greet_with(cluster.Supervise(), address),
            "drain": command("drain", "w0", "--address", address),
            "worker": command("worker", "--join", address),
        }


if __name__ == "__main__":
    command("--version")  # which imports what it needs: Python may be where that user cannot read
    "localhost".encode("idna")
    nobody = pwd.getpwnam("nobody")
    os.setgroups([])
    os.setgid(nobody.pw_gid)
    os.setuid(nobody.pw_uid)
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
