"""The one way to read a user's text file, and the one way to write over a file."""

import io
import json
import logging
import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO

from tempoact.errors import Code, explaining_os_errors

StrPath = str | os.PathLike[str]

_log = logging.getLogger("tempoact")


def read_text(path: StrPath, errors: str = "strict") -> str:
    """Read UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, and any line ending."""
    data = Path(path).read_bytes()
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors).read()


def warn_if_public(path: Path) -> None:
    """For a file with a secret. A folder above it may keep other users out just as well."""
    real = path.resolve()
    is_reachable = all(folder.stat().st_mode & stat.S_IXOTH for folder in real.parents)
    if is_reachable and real.is_file() and real.stat().st_mode & stat.S_IROTH:
        _log.warning("every user of this host can read the secret in %s: chmod o-r it", path)


def encode_json(document: object) -> bytes:
    """Indented, for a file that people read."""
    return json.dumps(document, indent=2).encode() + b"\n"


def write_file(path: Path, data: bytes, code: Code) -> None:
    """Also makes the file's folder."""
    with explaining_os_errors(code, f"write {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path, code) as file:
        file.write(data)


@contextmanager
def replacing(path: StrPath, code: Code, *, private: bool = False) -> Iterator[BinaryIO]:
    """Put all that the block writes at `path`, or else leave what was there.

    A private file is for its owner alone. Any other keeps the permissions of the old one.
    """
    with explaining_os_errors(code, f"write {path}"):
        if Path(path).exists() and not Path(path).is_file():  # such as /dev/null, or a pipe
            with Path(path).open("wb") as file:
                yield file
            return
        target = Path(os.path.realpath(path))  # a link stays a link
        draft = target.with_name(f".tempoact-{secrets.token_hex(8)}")
        opener = partial(os.open, mode=0o600 if private else 0o666)
        try:
            with open(draft, "xb", opener=opener) as file:
                if target.exists() and not private:
                    shutil.copymode(target, draft)
                yield file
                file.flush()
                os.fsync(file)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
