"""CURVE keys, the allow-list, and the handler that admits or refuses a connection."""

import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args
from unicodedata import category, normalize

import zmq
from zmq.utils import z85

from tempoact.errors import Error, explaining_os_errors
from tempoact.files import encode_json, read_text, replacing, warn_if_public, write_file

Role = Literal["client", "operator", "worker"]
ROLES: tuple[Role, ...] = get_args(Role)
STRANGER = "stranger"  # in place of the key of a peer that has none, and is not the server's user

_Z85_KEY = r"[0-9a-zA-Z.\-:+=^!/*?&<>()\[\]{}@%$#]{40}"
_FORMAT = {"format": "tempoact.key", "version": 1}
_ZAP_ADDRESS = "inproc://zeromq.zap.01"


@dataclass(frozen=True)
class Keys:
    """One party's key pair, and the public key of the hub that it trusts."""

    public: str
    secret: str
    hub: str

    def apply(self, socket: zmq.Socket[bytes], *, listens: bool) -> None:
        socket.curve_publickey = self.public.encode()
        socket.curve_secretkey = self.secret.encode()
        if listens:
            socket.curve_server = True
        else:
            socket.curve_serverkey = self.hub.encode()


def generate_key(folder: Path, role: Role, name: str) -> Path:
    """Write NAME.key and allow it in `role`. The folder's first key also creates the hub's."""
    letters = "".join(each for each in name if not category(each).startswith("M"))
    if not re.fullmatch(r"\w[\w.-]*", letters) or name == "hub":
        raise Error("bad_config", f"{name!r} cannot name a key")
    (folder / "allowed" / role).mkdir(parents=True, exist_ok=True)
    if not (folder / "hub.key").exists():
        _write_new_key(folder / "hub.key", hub=None)
    keys = _write_new_key(
        _as_stored(folder / f"{name}.key"), hub=read_keys(folder / "hub.key").public
    )
    write_file(folder / "allowed" / role / f"{name}.pub", f"{keys.public}\n".encode(), "bad_config")
    return folder / f"{name}.key"


def read_keys(path: str | os.PathLike[str]) -> Keys:
    try:
        text = read_text(file := _as_stored(Path(path)))
        if re.fullmatch(_Z85_KEY, text.strip()):
            raise ValueError("it is only a public key. Use the .key file that was made with it")
        stored = json.loads(text)
        warn_if_public(file)
        if any(stored[key] != value for key, value in _FORMAT.items()):
            raise ValueError("it is not a version 1 tempoact key")
        return Keys(*(_checked(stored[name]) for name in ("public", "secret", "hub")))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise Error("bad_config", f"cannot read the key file {path}: {error}") from None


def read_allow_list(folder: Path) -> dict[str, Role]:
    allowed: dict[str, Role] = {}
    for role in ROLES:
        for path in sorted((folder / "allowed" / role).glob("*.pub")):
            try:
                allowed[_checked(read_text(path).strip())] = role
            except (OSError, ValueError) as error:
                raise Error("bad_config", f"cannot read the public key {path}: {error}") from None
    return allowed


class Authenticator:
    """A context's ZAP handler, which ZeroMQ asks about each new connection.

    Without one, CURVE lets any key in. `admit` gets the domain, the peer's address and its public
    key, or "" if it has none. It returns the "User-Id" of the peer's messages, or None to refuse.
    """

    def __init__(
        self,
        context: zmq.Context[zmq.Socket[bytes]],
        admit: Callable[[bytes, bytes, str], str | None],
    ) -> None:
        self._admit = admit
        self.socket = context.socket(zmq.REP)
        self.socket.linger = 0
        self.socket.bind(_ZAP_ADDRESS)

    def answer(self) -> None:
        version, request, domain, address, _, mechanism, *credentials = self.socket.recv_multipart()
        key = z85.encode(credentials[0]) if mechanism == b"CURVE" else b""
        name = self._admit(domain, address, key.decode())
        status = [b"400", b"refused", b""] if name is None else [b"200", b"OK", name.encode()]
        self.socket.send_multipart([version, request, *status, b""])


def _as_stored(path: Path) -> Path:
    """A key's name is the same in every Unicode form, though most file systems disagree."""
    if path.exists():
        return path
    name = normalize("NFC", path.name)
    return next(
        (each for each in path.parent.glob("*") if normalize("NFC", each.name) == name), path
    )


def _checked(key: str) -> str:
    if not re.fullmatch(_Z85_KEY, key):
        raise ValueError("a key is 40 characters of Z85")
    return key


def _write_new_key(path: Path, hub: str | None) -> Keys:
    public, secret = (key.decode() for key in zmq.curve_keypair())
    keys = Keys(public, secret, hub or public)
    with explaining_os_errors("bad_config", f"create {path}"):
        path.touch(0o600, exist_ok=False)  # a key is never written over
    try:
        with replacing(path, "bad_config", private=True) as file:
            file.write(encode_json(_FORMAT | vars(keys)))
    except BaseException:
        path.unlink()  # an empty key would block the next try
        raise
    return keys
