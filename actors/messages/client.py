"""What a client and the hub say to each other. This is public: see docs/reference/protocol.md."""

from typing import Annotated, ClassVar, Literal

from msgspec import Meta, Struct, field

from tempoact.errors import Code
from tempoact.transport.wire.codec import Message
from tempoact.transport.wire.payload import Payload, has_other_keys
from tempoact.validation import Finite

_BULK_INIT_BYTES = 2**20
EVENT_WINDOW = 1024  # a session's events that no chunk has applied; also within max_message_bytes
MOST_ROWS = 4096  # of a vector
MOST_SAVED_RECORDS = 4096
REVISION = 3  # of the protocol's version; it grows when a release adds to the protocol
ROBOTS_REVISION = 3  # which added `Ping` and `speed`

Delivery = Literal["latest", "lossless"]
Encoding = Literal["raw", "jpeg", "h264"]
Quality = Annotated[int, Meta(ge=1, le=100)]
Label = Annotated[str, Meta(max_length=128)]  # any text, so quote it wherever it is shown
Name = Annotated[str, Meta(min_length=1, max_length=256)]  # any text too
Attempt = Annotated[int, Meta(ge=0, le=2**28)]  # which keeps epochs exact in JavaScript
Indices = Annotated[list[int], Meta(max_length=MOST_SAVED_RECORDS)]
Priority = Literal["high", "normal", "bulk"]

# hold: apply to every chunk until replaced. once: the same pacing, but for one chunk at most.
# step: make one chunk now. pause: make no more. event: add this to exactly one chunk's input.
InputMode = Literal["hold", "once", "step", "pause", "event"]

# Why a session has a new epoch. After "snapshot" and "reopen" its state has gone back in time.
Cause = Literal["open", "handoff", "resume", "replay", "snapshot", "reopen"]

CloseReason = Literal[
    # Its client closed it, or left.
    "closed",
    # The model returned `Final`.
    "end_of_stream",
    # The hub heard nothing from its client for `lease_s`. A client that was cut off sees `lost`
    # instead.
    "lease_expired",
    # It could not be rebuilt, or the server was silent for `lease_s`. Later calls raise `lost` or
    # `disconnected`.
    "lost",
    # It repeatedly crashed or hung a worker, or failed to rebuild. Later calls raise `model_error`.
    "poisoned",
    # It never opened. `open`, `restore` or `fork` raises the cause.
    "refused",
    # The server stopped.
    "shutdown",
    # It has a name, which was deleted.
    "deleted",
    # It has a name, and the server stopped or the lease expired. Only the server shows this reason,
    # because the client asks for the session again.
    "parked",
    # It has a name, and could not be stored. What it had delivered is kept. Later calls raise
    # `store_failed` or `too_large`.
    "store_failed",
    # It has a name, which was opened again.
    "taken_over",
]


# From the client.


class Hello(Message):
    pass


class Control(Struct):
    """Marks a session as a control loop's. Each of its inputs gets a Grant as it arrives."""

    horizon: int | None = None  # how many of a chunk's actions the robot plays; None is all
    weight: Finite = 1.0  # what its starved ticks count for, beside other robots'
    waits: bool = False  # its step stands still while it starves
    speed: Annotated[float, Meta(ge=1e-6, le=1e3)] = 1.0  # its `rate` over the model's


class Observed(Struct):
    """When a control loop made an observation."""

    at_s: Finite  # by the clock of Report.clock_s
    step: int
    left: int  # actions from that step on, in the chunks below the input's `received`
    stale_s: Finite | None = None  # at a greater age on arrival, it is not worth running
    confirm: bool = True  # otherwise it gets no Grant, and only its answer acknowledges it


class Open(Message):
    session: str
    token: bytes  # the secret that Resume must show
    init: Payload
    seed: int = 0
    delivery: Delivery = "latest"
    encoding: Encoding = "raw"
    priority: Priority = "normal"
    rate: Finite | None = None
    parent: str | None = None  # fork this session
    snapshot_bytes: int = 0  # or restore from the Pieces that follow
    at: int | None = None  # fork as it was before this chunk, or go on there from a compact save
    chunks: Indices = field(default_factory=list)  # whose records then follow, as Pieces
    fingerprint: str = ""  # of the model that made them
    adaptive: bool = False  # the server may choose the form of each streamed chunk
    quality: Quality | None = None  # of JPEG or H.264
    control: Control | None = None
    model: str | None = None  # the name of a pool; None is the first
    reopen: bool = False  # the hub may start it afresh, also on another version of the model
    label: Label = ""  # by which an operator knows it
    replaces: str | None = None  # a session of this link, which ends and leaves it its place
    name: Name | None = None  # under which the store keeps it
    attempt: Attempt = 0  # grows with each Open and Resume of a named session
    rebuilt: bool = False  # as a compact save's reply said
    rows: Annotated[int, Meta(ge=0, le=MOST_ROWS)] = 0  # if it is a vector
    reseed: int | None = None  # of a fork, which then has a future of its own

    @property
    def is_copy(self) -> bool:
        """Whether it is a fork or a restore."""
        return self.parent is not None or self.at is not None or bool(self.snapshot_bytes)

    @property
    def bulk(self) -> bool:  # type: ignore[override]
        """Or many at once would hold up the link's beats, and its other sessions."""
        return self.init.nbytes >= _BULK_INIT_BYTES


def describe_rows(rows: int) -> str:
    return f"a vector of {rows} rows" if rows else "a plain session"


class Piece(Message):
    """The next bytes of a snapshot."""

    bulk: ClassVar[bool] = True
    session: str
    transfer: int
    data: Payload


class Resume(Message):
    """Carry a session over to this link, from chunk `received` on."""

    session: str
    token: bytes
    epoch: int
    received: int
    may_skip: bool = False  # go on from the session's next chunk, whatever `received` says
    name: Name | None = None
    attempt: Attempt = 0


class Input(Message):
    session: str
    epoch: int
    id: int
    mode: InputMode
    value: Payload
    received: int = 0  # as in Report, which a lock-step client can then leave out
    form: tuple[int, int] | None = None  # of a step's chunk: its items and its effort
    observed: Observed | None = None

    @property
    def is_queued(self) -> bool:
        """Whether it is a step that no later input replaces, as one does a robot's observation."""
        return self.mode == "step" and self.observed is None

    def outlasts(self, later: "Input") -> bool:
        """Whether, if no chunk has used it, part of it still goes into a chunk with `later`."""
        return self.mode == later.mode == "hold" and has_other_keys(self.value, later.value)


class Report(Message):
    session: str
    received: int  # all chunks below this index have arrived
    limit: int  # there is room for streamed chunks below this index
    credit_s: Finite | None = None  # how long the buffer would play, as the last chunk arrived
    hungry: bool = False  # an unpaced consumer is waiting for the next chunk
    wants_key: bool = False  # chunk `received`, or one soon after it, should be a key chunk
    clock_s: Finite | None = None  # a control loop's steady clock, as it sends this


class Close(Message):
    session: str
    undo: bool = False  # its Open is given up, so a name that this began is deleted


class Request(Message):
    """Answered by one Reply with the same number."""

    request: int


class Status(Request):
    large_reply: ClassVar[bool] = True
    own_sessions_only: bool = False
    late_chunks_of: Label | None = None  # add those of the sessions with this id or label


class Describe(Request):
    """Ask for the model's example `init` and inputs, and the fields that its `init` takes."""

    large_reply: ClassVar[bool] = True
    model: str | None = None


class Migrate(Request):
    session: str
    worker: str


class Drain(Request):
    worker: str
    undo: bool = False


class Save(Request):
    """Take a snapshot. The reply is {"save", "pieces"}, for Fetch.

    A compact save's pieces are `init` and then the records. Its reply also has their "chunks",
    and the "seed", "index" and "fingerprint".
    """

    session: str
    compact: bool = False
    at: int | None = None


class Fetch(Request):
    large_reply: ClassVar[bool] = True
    session: str
    save: int
    piece: int

    @property
    def backlog_bytes(self) -> int:  # type: ignore[override]
        return 256 + len(self.session)  # it waits on its link, before the id is checked


class Names(Request):
    """Ask for the next few named sessions after this owner and name."""

    large_reply: ClassVar[bool] = True
    after: tuple[Label, Annotated[str, Meta(max_length=1024)]] = ("", "")


class Delete(Request):
    name: Name
    owner: Label | None = None  # whose, if an operator finds that several have the name


class Configure(Request):
    """Ask for the config that a worker needs in order to join."""

    large_reply: ClassVar[bool] = True
    model: str | None = None
    release: str = "0.1.0"  # of the worker's tempoact


class Ping(Request):
    """Its reply shows that the hub has all that was sent before it."""


class Goodbye(Request):
    pass


# From the hub.


class Welcome(Message):
    input_window: int
    buffer_chunks: int
    max_message_bytes: int
    lease_s: Finite
    revision: int = 0


class Queued(Message):
    session: str
    cause: str = ""  # if it waits for something other than admission
    # "loading" if another hub may do better, and "lost" if a control loop's worker has gone.
    code: Code | None = None


class Assigned(Message):
    """The session has a new epoch. Resend, in order, the inputs that are still in force."""

    session: str
    epoch: int
    cause: Cause
    worker: str
    next_index: int
    rate: Finite
    chunk_items: int
    rebuilt: bool = False  # with the cause "snapshot": from records, and so close to what it was
    model: str = ""  # the name of its pool
    version: str = ""  # the fingerprint of the model that serves this epoch
    resumed: bool | None = None  # whether a named session was found in the store
    actions: dict[str, list[tuple[str, int]]] | None = None  # as the model declares them


class Chunk(Message):
    session: str
    epoch: int
    index: int
    input_id: int
    ack: int  # as in Grant
    items: int
    data: Payload
    queue_s: Finite
    compute_s: Finite
    batch_size: int
    final: bool = False
    jpeg: list[str] = field(default_factory=list)  # the keys of `data` that hold JPEG frames
    form: tuple[int, int] | None = None
    event_id: int = 0  # of the last event that it applied
    h264: list[str] = field(default_factory=list)  # the keys of `data` that hold H.264
    delta: bool = False  # those need the chunk before. Otherwise this is a key chunk
    paused: bool = False  # the model has ended its turn

    @property
    def spent_id(self) -> int:
        """Of the input that its pause has used up, or 0."""
        return self.input_id if self.paused and self.input_id != self.event_id else 0

    @property
    def chunk_bytes(self) -> int:  # type: ignore[override]
        return self.data.nbytes


class Grant(Message):
    """Inputs up to `ack` no longer count against the input window."""

    session: str
    epoch: int
    ack: int


class Refused(Message):
    session: str
    epoch: int
    input_id: int
    code: Code
    message: str
    stopped: bool = False  # no earlier input holds in its place
    by_hub: bool = False  # it never reached the session, so no Grant will cover it
    stale: bool = False  # it took longer to arrive than its Observed allows


class Closed(Message):
    session: str
    reason: CloseReason
    code: Code
    message: str


class Reply(Message):
    request: int
    value: Payload | None = None
    code: Code | None = None
    message: str = ""

    @property
    def reply_bytes(self) -> int:  # type: ignore[override]
        return self.value.nbytes if self.value else 0
