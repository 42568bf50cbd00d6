"""What a page may open a world with: a prompt, a picture or a save. None of them is trusted."""

from typing import IO, Any

import numpy as np

from tempoact.bridges.web import pictures
from tempoact.bridges.web.phrases import megabytes, plainly
from tempoact.errors import Error
from tempoact.kernels.state import snapshot
from tempoact.sdk import saves
from tempoact.transport.wire.payload import pack

MAX_PROMPT_CHARACTERS = 2000

_MAX_SAVE_HEADER_BYTES = 2**20  # parsing holds the GIL, which every player's stream needs
_NOT_OF_A_PAGE = "the saved world began with settings that this page cannot give"
_NEEDS = {"image": "a picture to start from", "prompt": "a prompt to start from"}


def check_prompt(prompt: Any) -> str:
    if not isinstance(prompt, str):
        raise Error("bad_input", "a prompt must be text")
    if len(prompt) > MAX_PROMPT_CHARACTERS:
        raise Error("too_large", f"a prompt may have {MAX_PROMPT_CHARACTERS} characters at most")
    return prompt


def required_fields(about: dict[str, Any]) -> list[str]:
    return list(about.get("required_init_fields", ()))


def offered_fields(about: dict[str, Any]) -> list[str]:
    return list(dict.fromkeys([*about["init_fields"], *required_fields(about)]))


def defaults(about: dict[str, Any]) -> dict[str, Any]:
    """The example's value for a required field is only for timing, and makes no good world."""
    example = about["example_init"] if isinstance(about["example_init"], dict) else {}
    return {key: value for key, value in example.items() if key not in required_fields(about)}


def make_init(about: dict[str, Any], prompt: str | None, picture: IO[bytes] | None) -> Any:
    given: dict[str, Any] = {}
    if prompt is not None and "prompt" in offered_fields(about):
        given["prompt"] = check_prompt(prompt)
    if picture and "image" in offered_fields(about):
        given["image"] = pictures.decode_upload(picture)
    for field in required_fields(about):
        if field not in given:
            need = _NEEDS.get(field, f"{field!r} in its init, which a page cannot give")
            raise Error("bad_input", f"this model needs {need}")
    return defaults(about) | given if given else about["example_init"]


def write_save(saved: saves.Saved, limit_bytes: int) -> bytes:
    """A save that could not be opened again is refused while its world is still there."""
    file = b"".join(saves.encode(saved))
    if len(file) > limit_bytes:
        text = f"the save would have {megabytes(len(file))}, and this server opens at most"
        raise Error("too_large", f"{text} {megabytes(limit_bytes)}")
    return file


def read_save(about: dict[str, Any], file: IO[bytes] | None) -> saves.Saved:
    if file is None:
        raise Error("bad_snapshot", "the file is empty")
    file.seek(0)
    data = file.read()
    header_bytes = int.from_bytes(data[:8], "little")
    if header_bytes > _MAX_SAVE_HEADER_BYTES or b"tempoact" not in data[: 8 + header_bytes]:
        raise Error("bad_snapshot", "the file is not a saved world")
    try:
        saved = (
            saves.decode([data]) if saves.is_compact(snapshot.read_fingerprint([data])) else None
        )
    except Error as error:
        raise plainly(error) from None
    if saved is None:
        raise Error("bad_snapshot", "the file was saved by a program, in a form that no page opens")
    _check_init(about, saved.fields["init"])
    return saved


def _check_init(about: dict[str, Any], init: Any) -> None:
    """Anyone can write a save, so it must not open a world that the page could not."""
    example = about["example_init"]
    if init is None or _is_same(init, example):
        return
    if not isinstance(init, dict):
        raise Error("bad_snapshot", _NOT_OF_A_PAGE)
    for key, value in init.items():
        if isinstance(example, dict) and key in example and _is_same(value, example[key]):
            continue
        if key == "prompt" and key in offered_fields(about):
            check_prompt(value)
        elif not (key == "image" and key in offered_fields(about) and _is_picture(value)):
            raise Error("bad_snapshot", _NOT_OF_A_PAGE)


def _is_picture(value: Any) -> bool:
    return (
        isinstance(value, np.ndarray)
        and (value.dtype, value.shape[2:]) == (np.uint8, (3,))
        and all(0 < side <= pictures.MAX_IMAGE_SIDE for side in value.shape)
    )


def _is_same(one: Any, other: Any) -> bool:
    first, second = ([each.header, *map(bytes, each.parts)] for each in (pack(one), pack(other)))
    return first == second
