"""What actors say within one node, and to its driver."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from msgspec import Struct, field

from tempoact.actors.messages.client import Input
from tempoact.actors.messages.cluster import Call, Ready, Reset
from tempoact.errors import Code
from tempoact.transport.curve import Role
from tempoact.transport.wire.codec import Message
from tempoact.transport.wire.payload import Payload

Work = Literal["open", "restore", "redo", "step"]


class Staged(Message):
    """A decoded state, which goes to its session and from there to the executor's "restore"."""

    skeleton: str
    buffers: list[Any]
    next_index: int = 0
    meets_other_weights: bool = False  # as far as is known


class Prepared(Message):
    """A session's task has not run, but its slow part has, off the executor. Offer it again."""

    address: str
    result: Any = None  # which the model counts on staying alive until the task has run


class Task(Struct):
    """One session's share of a job. The executor files states under the session's address."""

    address: str
    session: str
    value: Payload | None = None  # the input, the record, or `init`
    seed: int = 0
    output: Literal["raw", "jpeg", "h264"] = "raw"
    unchecked: bool = False  # the executor has yet to check the input
    staged: Staged | None = None
    prepared: Prepared | None = None
    is_copy: bool = False  # it is opened for a fork or a restore
    events: list[Payload] = field(default_factory=list)
    evidence: bytes = b""  # of what a redo must come to
    compress: Callable[["Stepped"], None] | None = None  # puts the output in its encoding
    rows: int = 0  # of a vector
    reseed: int | None = None  # as in Place
    room_bytes: int | None = None


# Between a session and the batcher.


class Need(NamedTuple):
    """What a control loop's next chunk is worth depends on these."""

    horizon_s: float
    weight: float
    waits: bool
    observed_at: float
    left_s: float  # of actions, from that observation on
    starved_at: float  # by when its last chunk must have run out


class Playback(NamedTuple):
    """How far a client can play."""

    dry_at: float = -math.inf  # when it will have played all that was made
    reserve_s: float = 0.0  # by which the next chunk should be early

    @property
    def deadline(self) -> float:
        return self.dry_at - self.reserve_s

    def after(self, sent_at: float, duration_s: float) -> "Playback":
        return Playback(max(self.dry_at, sent_at) + duration_s, self.reserve_s)


class Offer(Message):
    """What a session would run next, and by when. It replaces that session's last offer."""

    task: Task
    work: Work
    deadline: float
    chunk_s: float
    eager: bool  # run as soon as possible, rather than just in time
    earliest: float = 0.0  # any sooner would overfill the client's buffer
    playback: Playback = Playback()
    index: int = 0
    batch_key: str = ""
    rank: int = 1  # of its priority; lower goes first
    on_probation: bool = False
    connection: str = ""
    backlog_share: float | None = None  # of the connection's allowance, beyond which it must wait
    form: int = 0  # its position among the model's forms
    adaptive: bool = False  # the policy may give it another
    adapts_later: bool = False  # an adaptive stream's first chunk, which has the usual form
    wants_credit: bool = False  # to last through a copy of its state
    lost_effort: float = 0.0  # what its recent chunks lacked of the most, on average
    need: Need | None = None  # of a control loop
    is_continued: bool = False  # the batcher's own, for the next slice of a vector's work

    @property
    def is_rebuild(self) -> bool:
        return self.work == "redo"


class Unreported(Message):
    """The bytes of a session's chunks that its client has not reported."""

    connection: str
    nbytes: int


class Encoded(Message):
    """How long one chunk's frames took to compress."""

    elapsed_s: float


class Withdraw(Message):
    pass


class Dispatched(Message):
    """The session's offer is running."""


# To the executor. The batcher gives it one job at a time.


class Run(Message):
    work: Work
    tasks: list[Task]
    form: int = 0


class Slice(Run):
    """Begin the one task of a vector, or go on with it, for a short time."""

    max_batch: int = 1
    on_probation: bool = False
    is_continued: bool = False


class CopyOut(Message):
    address: str
    transfer: int
    next_index: int
    group: str | None
    suspect: str | None = None  # the session, if the call must be named to the hub
    nbytes: int = 0  # the state's size, as last measured
    buffer: Any = None  # from CopyPrepared
    reset: Reset | None = None  # that no chunk has told of


class Free(Message):
    address: str
    suspect: str | None = None


# From the executor.


class Loaded(Message):
    ready: Ready
    batch_s: list[float]  # a prior for batches of 1, 2, ...; 0 where nothing is known
    open_s: float = 0.0
    forms_batch_s: list[list[float]] = field(default_factory=list)  # of each form but the first


class Finished(Message):
    """To the batcher: the device is free again."""

    calls: list[Call]
    elapsed_s: float
    out_of_memory: bool = False
    put_off: list[str] = field(default_factory=list)  # the addresses that will hear Prepared
    is_partial: bool = False  # this Slice, or this CopyOut of a vector, needs another


class Gauges(Message):
    states: int = 0
    graph_fallbacks: int = 0
    memory_bytes: int = 0


class Built(Message):
    batch_key: str
    state_bytes: int
    differs: bool = False  # from the state that was copied
    reset: Reset | None = None  # as in its CopyOut


class Measured(Message):
    state_bytes: int


class Redone(Message):
    batch_key: str
    differs: bool = False  # from what the step came to


class Stepped(Message):
    data: Payload | None
    items: int
    final: bool
    batch_key: str
    started_at: float
    compute_s: float
    batch_size: int
    jpeg: list[str] = field(default_factory=list)
    record: Payload | None = None  # the model's own
    form: int = 0
    encode_s: float = 0.0
    encoder_wait_s: float = 0.0  # behind other chunks
    h264: list[str] = field(default_factory=list)
    delta: bool = False
    paused: bool = False
    evidence: bytes = b""


class StepFailed(Message):
    code: Code
    message: str
    spoilt: bool = False  # Broken follows. Otherwise the state is as it was


class Broken(Message):
    """The state is gone."""

    code: Code
    message: str
    guilty: bool = True  # by a call for this session alone


class Copied(Message):
    """The state may change again. CopiedOut or CopyFailed follows."""

    transfer: int


class CopiedOut(Message):
    transfer: int
    pieces: list[Payload]
    skeleton: str = ""  # if it went over a tensor channel


class CopyFailed(Message):
    transfer: int
    code: Code
    message: str


# From a session to its driver.


class PrepareCopy(Message):
    """Do what can be done before a large state is held for a CopyOut, and answer CopyPrepared."""

    address: str
    nbytes: int


class CopyPrepared(Message):
    buffer: Any = None  # whoever drops it gives it back


class Stage(Message):
    """Decode a state from pieces, or receive it from a tensor channel, and answer Staged."""

    address: str
    fingerprint: str
    pieces: list[Payload]
    group: str | None = None
    skeleton: str = ""
    accepted: dict[str, bool] = field(default_factory=dict)  # as in ModelInfo
    is_carried: bool = False  # as in Place


# Between a worker's host and its other actors.


class SuspectNamed(Message):
    """Whether the hub may now blame a session for this worker's death."""

    active: bool


class Unchecked(Message):
    """An input whose check must wait for its step, lest another session take the blame."""

    input: Input


class Reconnected(Message):
    """The link to the hub was replaced: stop, and wait to be taken back."""


class Left(Message):
    """To the driver: a leaving worker has no more sessions, or no more time."""

    sessions: int  # that it still has


class Retired(Message):
    session: str


# Between the supervisor and its driver.


class StartWorker(Message):
    worker: str
    incarnation: int
    pool: str


class StopWorker(Message):
    worker: str


class WorkerExited(Message):
    worker: str
    incarnation: int
    cause: str
    code: Code = "start_failed"  # which users see only if it was still starting


# Between the director, the gateway and their driver.


class Identity(Message):
    """To the director, from a client's link, ahead of all that the client says."""

    key: str | None  # its public key
    role: Role  # without a key, "operator" for those who may also join, and else "client"
    is_own_user: bool  # it has no key, and runs on this host as the server's own user


class RolesChanged(Message):
    """To the gateway, from its driver."""


class ExpectResends(Message):
    """To the gateway, as from a client's link: one of its sessions has a new epoch."""


class Flush(Message):
    """The director's note to itself: commit what named sessions have made."""


class Shutdown(Message):
    """To the director, which sends it back once every named session is parked."""


class StartOver(Message):
    """A later hub has existed, so all that this one knows may be false. Begin again, empty."""

    term: int


class Called(Message):
    """To the observer: a worker's calls, by the hub's clock."""

    worker: str
    calls: list[Call]


class Delivered(Message):
    """To the observer: a streamed chunk has reached its client."""

    credit_s: float  # that was left just before it arrived
    action_s: float | None  # from its input reaching the hub until it plays, if that input is new
