"""The server's errors in a player's words, without hashes, paths or the names of exceptions."""

import logging
import re

from tempoact.errors import Error

IN_ANOTHER_TAB = "this world is being played in another tab"
PLACE_TAKEN = "another tab has taken this one's place"

_log = logging.getLogger("tempoact.web")
_EXCEPTION = re.compile(r"^[A-Z]\w*(Error|Exception): ")
_PHRASES = (  # a code, what its message has, and the phrase. The first that fits is used
    ("bad_snapshot", "another model", "the world was saved with another model, or version of it"),
    ("bad_snapshot", "this tempoact reads", "the world was saved by another release of tempoact"),
    ("bad_snapshot", "keeps no records", "this model cannot open saved worlds"),
    ("bad_snapshot", "the file ", "the file is damaged or incomplete"),
    ("bad_snapshot", "", "the world is damaged, or this model cannot go on with it"),
    ("bad_input", "a compact save needs", "this model's worlds cannot be saved"),
    ("bad_input", "no compact save", "this world can no longer be saved"),
    ("bad_input", "to go back in time", "this model's worlds cannot be rewound"),
    ("bad_input", "does not go back", "this world cannot go back that far"),
    ("bad_input", "(rewind_chunks", "this world cannot go back that far"),
    ("closed", "opened again, elsewhere", IN_ANOTHER_TAB),
    ("closed", "deleted from the store", "this world has been deleted"),
    ("closed", "has ended the stream", "the model has ended the stream"),
    ("unknown_model", "", "that world needs another version of the model"),
    ("store_failed", "", "the server cannot reach its kept worlds just now"),
    ("model_error", "", "the model has failed"),
    ("lost", "", "the server could not go on with this world"),
)


def plainly(error: Error) -> Error:
    for code, part, phrase in _PHRASES:
        if error.code == code and part in error.message:
            _log.info("a player is told %r for %r", phrase, error.message)
            return Error(error.code, phrase)
    return Error(error.code, _EXCEPTION.sub("", error.message))


def megabytes(nbytes: int) -> str:
    return f"{nbytes / 1e6:.1f} MB"
