"""What the hub asks of its store, and what the store holds. The latter is a stored format."""

from typing import Any, Generic, Literal, TypeVar

from msgspec import Struct

from tempoact.actors.messages.client import Control, Delivery, Encoding, Priority
from tempoact.actors.messages.cluster import Handover, Record, Recovery
from tempoact.errors import Code, Error
from tempoact.transport.wire.codec import Message

Result = TypeVar("Result")


# A session is a head, and rows. Rows come in series: its `init`, its entries, and each snapshot.


class Options(Struct):
    """How its holder asked to be served."""

    delivery: Delivery
    encoding: Encoding
    priority: Priority
    rate: float | None
    adaptive: bool
    quality: int | None
    label: str
    control: Control | None


class JournalKind(Struct):
    """What gives entries their meaning. Two models of one version may differ in it."""

    recovery: Recovery
    has_records: bool
    kept_records: tuple[int, int] | None
    forms: list[tuple[int, int]]


class Origin(Struct):
    """How a session began."""

    series: int  # of the one row that holds `init`
    seed: int
    is_copy: bool
    snapshot_bytes: int
    rows: int = 0


class Base(Struct):
    series: int
    next_index: int
    nbytes: int
    reseed: int | None = None


class Head(Struct):
    """It says which rows count. Each write replaces it, together with the rows that it adds."""

    model: str
    version: str
    kind: JournalKind
    origin: Origin
    options: Options
    next_index: int
    from_init: bool
    saved: tuple[int, int]  # the range of a compact save's latest records
    carried_at: int | None  # the chunk before which other weights made it
    entry_series: int
    run_start: int  # entries are unbroken from here to `next_index`
    first_entries: int  # how many it has before that
    bases: list[Base]
    draft: Base | None  # a snapshot that is being written, or that the client has yet to reach
    is_draft_whole: bool
    handovers: list[Handover]
    worker: str | None
    is_parked: bool
    has_ended: bool
    only_holder: str | None  # its token's hash, if no other has held it since it began
    strikes: list[str] | None = None  # if it is suspected of killing workers: in these calls
    # The last inputs that were waiting when a worker died in its step, and when it lost its state.
    fatal_input_id: int = 0
    probation_input_id: int = 0


class Row(Struct):
    series: int
    number: int
    record: Record


def first_series(fence: int) -> int:
    """Each holder numbers its series from here, so that none meets what another has left."""
    return fence << 32


def damage(what: str) -> Error:
    return Error("bad_snapshot", f"the stored session is damaged: {what}")


# Requests.


class Name(Struct, frozen=True):
    owner: str  # a public key, or "" for the server's user
    text: str


class Holder(Struct):
    """The client's session that has opened a name last."""

    session: str
    token_hash: str
    attempt: int  # of its latest Open or Resume. An earlier one that comes late is refused

    def is_same(self, other: "Holder") -> bool:
        return (self.session, self.token_hash) == (other.session, other.token_hash)

    def is_behind(self, other: "Holder") -> bool:
        return self.is_same(other) and self.attempt <= other.attempt


class Holding(Struct):
    id: int
    fence: int  # every Take raises it, and every other change is conditional on it
    holder: Holder
    head: Head | None  # None until the session has opened for the first time
    last_write: int = 0  # after a Take: the number that its Writes count on from

    @property
    def stamp(self) -> tuple[int, int]:
        return self.id, self.fence


class Request(Message, Generic[Result]):
    """Gets one Answer. It may be repeated if the store has failed, whether or not it was done."""


class Find(Request[Holding | None]):
    """It locks the name, so that no holder is displaced while the store takes no writes."""

    name: Name


class Take(Request[Holding | None]):
    """Become a name's holder. The result has the one before, and is None if this came too late."""

    name: Name
    holder: Holder
    expects: tuple[int, int] | Literal["new"] | None  # the stamp that Find saw, or no session
    most_bytes: int | None  # beyond which the store takes no new name


class Read(Request[list[Row] | None]):
    """The next rows of a series. None if the fence has moved."""

    id: int
    fence: int
    series: int
    start: int


class Write(Struct):
    """It has only what is new since the one before, so the store takes it only after that one."""

    id: int
    fence: int
    number: int
    attempt: int
    nbytes: int
    head: Head | None
    rows: list[Row]
    pruned: tuple[int, int, int] | None  # a series, and the range of its rows to delete
    discarded: list[int]  # whole series


class Commit(Request[dict[int, Holder | None]]):
    """The result has the writes that were fenced off, with each one's holder unless it is gone."""

    writes: list[Write]


class Abandon(Request[None]):
    """Give up a name whose session never opened."""

    id: int
    fence: int


class Listed(Struct):
    name: Name
    used_at: float  # Unix time
    idle_s: float
    nbytes: int
    head: Head | None  # None if it is damaged


class List(Request[list[Listed]]):
    """The next few, in the order of owners and names."""

    owner: str | None  # None for all
    after: Name


class Located(Struct):
    name: Name
    id: int
    fence: int


class Locate(Request[Located]):
    """Unlike Find, it reads nothing that may be damaged."""

    owner: str | None  # None for whoever has the name
    text: str


class Delete(Request[bool]):
    """The result says whether the session is gone. It stays if it has been taken meanwhile."""

    id: int
    fence: int


class Expire(Request[int]):
    """Look at the next few sessions after this id. The result is where to go on."""

    after_id: int
    expiry_s: float | None
    # For holders that cannot reach the store. One that is not parked lasts this much longer, and
    # none expires until the store has been asked this for so long, without a break.
    grace_s: float = 0.0


class Sweep(Request[bool]):
    """Delete a few discarded rows, or count a few sizes. The result says if there may be more."""


class Ask(Message):
    number: int
    request: Request[Any]


class Answer(Message):
    """The code "store_failed" means that the request may succeed later."""

    number: int
    result: Any = None
    code: Code | None = None
    message: str = ""
