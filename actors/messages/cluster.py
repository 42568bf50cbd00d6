"""What a worker and the hub say to each other, beside the client messages that the hub relays."""

from collections.abc import Sequence
from typing import ClassVar, Literal, get_args

from msgspec import Struct, field
from msgspec.structs import replace

from tempoact.actors.messages.client import Assigned, Chunk, Input, Open, Refused
from tempoact.actors.messages.client import Cause as ClientCause
from tempoact.errors import Code
from tempoact.transport.wire.codec import Message
from tempoact.transport.wire.payload import Payload
from tempoact.validation import Finite
from tempoact.version import __version__

RELEASE = __version__  # a worker and its hub may differ only in the last number
SHARED_LIMITS = ("buffer_chunks", "input_window", "max_message_bytes")  # both ends enforce them

CallName = Literal["open", "restore", "replay", "step", "export", "close"]  # a redo is a replay
Cause = Literal[ClientCause, "rebuild"]
# The client must hear that its state has changed. Of several, it hears the one that is first here.
Reset = Literal["reopen", "snapshot", "rebuild"]
RESETS: tuple[Reset, ...] = get_args(Reset)
ChildState = Literal["started", "down", "gone"]
WorkerState = Literal["down", "loading", "ready", "draining", "drained"]
Recovery = Literal["replay", "rebuild", "snapshot", "reopen"]
LateCause = Literal["queue", "model", "encoding", "move", "recovery", "client"]


def gravest(*causes: Cause | None) -> Reset | None:
    return next((each for each in RESETS if each in causes), None)


class ModelInfo(Struct):
    fingerprint: str
    rate: Finite
    chunk_items: int
    recovery: Recovery
    about: Payload  # for clients: its examples, and the fields of `init`
    has_records: bool = False
    kept_records: tuple[int, int] | None = None
    forms: list[tuple[int, int]] = field(default_factory=list)  # others name one by its position
    shapes: dict[str, str] = field(default_factory=dict)  # and dtypes, of its example and output
    # Whether its trials made the same states and outputs twice. None: it has no examples to try.
    repeats: bool | None = None
    spared: list[str] = field(default_factory=list)  # what they saw a copy renew, to no effect
    retries: bool = False  # they saw no step change the state that it was given
    parts: dict[str, str] = field(default_factory=dict)  # of which its fingerprint was made
    # Other fingerprints whose saves it takes, and whether a snapshot is known to go on unchanged.
    accepted: dict[str, bool] = field(default_factory=dict)
    may_accept: bool = False  # others too, of which it has to be asked
    rows_take_slots: bool = False  # one for each row of a vector, which otherwise takes one in all
    actions: dict[str, list[tuple[str, int]]] | None = None  # what a policy's columns are

    def for_rows(self, rows: int) -> "ModelInfo":
        """A vector's journal has its inputs, since no model's records tell of resets and copies."""
        if not rows:
            return self
        recovery = "replay" if self.has_journal else self.recovery
        return replace(self, recovery=recovery, has_records=False, kept_records=None, forms=[])

    @property
    def has_journal(self) -> bool:
        """Whether a recovery goes on from the last chunk, and so needs an entry for each."""
        return self.recovery in ("replay", "rebuild")

    @property
    def chunk_s(self) -> float:
        return self.chunk_items / self.rate


class Call(Struct):
    """One call of the model's `step`, with its `commit`, by the worker's clock."""

    start: Finite
    end: Finite
    sessions: list[str]
    items: list[int]
    mode: str
    outcome: Literal["ok", "error"]
    reduced: bool = False  # its form had less than the most effort


class Pending(Struct):
    """What a session takes along to its next owner, beside its state."""

    held: Input | None
    credit_s: Finite
    jitter_s: Finite = 0.0


class Delay(Struct):
    """What a chunk lost on its worker, beyond what its deadline allowed."""

    cause: LateCause  # the stage that lost the most
    cause_s: Finite
    total_s: Finite


class Record(Struct):
    """What repeats one step: the model's own record of it, or by default all that it was given."""

    value: Payload
    events: list[Payload] = field(default_factory=list)
    form: int = 0
    evidence: bytes = b""  # of what the step must come to, which only workers read

    @property
    def nbytes(self) -> int:
        nbytes = self.value.nbytes + len(self.evidence)
        for event in self.events:
            nbytes += event.nbytes
        return nbytes


class Handover(Struct):
    """Where a session's chunks began to come from another copy of its state."""

    index: int
    cause: Cause
    earlier_version: str


class SuspectCall(Struct, frozen=True):
    """A call into the model for one session alone."""

    session: str
    call: CallName


# About a worker.


class Standing(Message):
    """What a hub has said of a worker, which the worker says again to the next one."""

    term: int = 0  # of that hub. A later hub has a greater one
    seniority: int = 0  # the order in which workers first became ready, under any hub
    draining: bool = False


class Join(Message):
    worker: str
    incarnation: int  # by which a supervisor knows this start of it, or else 0
    pid: int
    heartbeat_of: str | None = None  # this link only echoes beats, for the worker on that one
    pool: str | None = None
    upgrade: bool = False  # its version replaces the pool's
    release: str = ""
    limits: dict[str, int] = field(default_factory=dict)  # its values of `SHARED_LIMITS`
    is_thread: bool = False  # of the hub's process, so that it can be slow but never unreachable
    standing: Standing = field(default_factory=Standing)


class WantHeartbeat(Message):
    """Open a second link that echoes the hub's beats, in place of any earlier one."""

    link: str


class Allowance(Message):
    """This worker's share of `max_connection_bytes`."""

    nbytes: int


class Ready(Message):
    model: ModelInfo
    slots: int
    state_bytes: int  # as the model declares it, or 0
    budget_bytes: int  # for all states together
    device: str
    hardware: str
    channel_backend: str | None = None
    channel_loopback: str | None = None  # which host's it is on; None on a trusted network
    fast_paths: dict[str, str] = field(default_factory=dict)
    handoff_s: Finite | None = None  # by its profile


class Accepts(Message):
    """Whether the model takes over that version's states. The worker sends it back, answered."""

    fingerprint: str
    answer: bool = False


class Failed(Message):
    """The worker cannot go on. The hub says the same to one that it will not take."""

    code: Code
    message: str


class Leave(Message):
    """From a worker's driver to its host, and on to the hub: take my sessions within this time."""

    grace_s: Finite


class Stats(Message):
    sent_at: Finite
    calls: list[Call]  # since the last Stats
    step_s: Finite  # a safe estimate for a batch of one
    capacity: Finite  # how many sessions it could stream in real time
    max_batch: int
    waiting: int  # sessions in the batcher's queue
    states: int  # held by the executor
    graph_fallbacks: int
    memory_bytes: int


class Suspect(Message):
    """If this worker dies, blame this call. The hub echoes it before the job may start."""

    number: int
    suspect_call: SuspectCall | None
    survived: bool = False  # the call that was named before has returned


class ChannelKey(Message):
    """A rendezvous value of a tensor channel, relayed to its other end."""

    group: str
    key: str
    value: bytes


class ChannelFailed(Message):
    group: str
    cause: str


class ForgetChannel(Message):
    group: str


# Between the hub and a supervisor.


class Supervise(Message):
    """A supervisor's greeting."""


class Child(Message):
    worker: str
    pool: str
    incarnation: int  # that runs, or that will be started next
    state: ChildState
    exit: tuple[Code, str] | None = None  # of the one that has just ended
    draining: bool = False  # as its predecessor was, which a new hub may never have met


class StartFailed(Message):
    pool: str
    code: Code
    message: str


class Listed(Struct):
    worker: str
    incarnation: int
    state: WorkerState
    is_current: bool  # it is ready, with its pool's current version
    sessions: int
    failure: tuple[Code, str] | None  # for which the hub has given it up
    draining: bool  # on request, and not because it is leaving


class Roster(Message):
    workers: list[Listed]
    trends: dict[str, int]  # by pool: 1 if it needs another worker, and -1 if it can spare one
    convictions: dict[str, int]  # by pool: the sessions that were found to kill its workers


# From the hub, about a session.


class Place(Message):
    """Build a session's state, and answer Placed. It does not serve before Activate.

    Its base comes from the tensor channel `group`, or from Pieces, or else from `Model.open`.
    Then `entries` are applied to it. More may follow, which are answered by another Placed.
    """

    session: str
    transfer: int  # unique under all hubs, unlike an id, which a client may use again
    spec: Open
    snapshot_bytes: int = 0
    group: str | None = None
    skeleton: str = ""
    entries: int = 0
    suspected: bool = False  # name its opens, restores, exports and closes to the hub
    probation_chunks: int = 0  # and the steps of this many chunks, which run alone
    redo_alone: bool = False  # and each of its redos, since something failed the last time
    probation_input_id: int = 0  # and the steps that first apply an input up to this one
    is_carried: bool = False  # other weights may have made its base and entries
    saved_by: str = ""  # their fingerprint, if the model has yet to accept it
    reseed: int | None = None  # its base, once that is restored
    room_bytes: int | None = None  # the most that a new vector may take


class Entry(Message):
    """One chunk's record. Once a session serves, each side sends what the other lacks."""

    bulk: ClassVar[bool] = True
    session: str
    transfer: int
    index: int
    record: Record


class Standby(Message):
    """No more entries will come. Once built, be ready to go on under this hub or the next.

    The Made of each chunk that the client may still lack has come just before.
    """

    session: str
    epoch: int
    next_index: int | None  # None as it opens, when only its worker can tell
    handovers: list[Handover]


class Activate(Message):
    """Serve as the owner of this epoch. The hub expects chunk `next_index` next."""

    session: str
    epoch: int
    next_index: int
    received: int
    limit: int
    connection: str
    last_input_id: int  # the client has sent this one, so stream with none before it
    handovers: list[Handover]  # that the client may not have passed
    pending: Pending | None = None
    applied_id: int = 0  # of the last input or event that made a chunk
    assigned: Assigned | None = None  # send this back first, for the client


class Export(Message):
    """Copy the state out between two chunks, over `group` if it can carry it."""

    session: str
    epoch: int
    transfer: int
    hold_s: Finite = 0.0  # how long that may keep it from making chunks; a stream first gets ahead
    freeze: bool = False  # make no more chunks until Activate
    group: str | None = None
    copy: bool = True  # False if the target has rebuilt the state, and only the freeze is needed


class SendEntries(Message):
    """From a new hub, which lacks those before this chunk."""

    session: str
    before: int


class Suspend(Message):
    session: str
    epoch: int


class SwapIn(Message):
    """A slot is free: bring the suspended state back."""

    session: str
    epoch: int
    suspected: bool = False  # as in Place, since when the target of a handoff may have died of it


class Drop(Message):
    session: str


# From a worker, about a session.


class Placed(Message):
    session: str
    transfer: int
    next_index: int
    state_bytes: int
    stands_by: bool
    handovers: list[Handover] = field(default_factory=list)  # the Standby's, and any reset it found


class Grown(Message):
    """The state is larger than it was last said to be."""

    session: str
    state_bytes: int


class Made(Message):
    chunk: Chunk
    record: Record | None  # for the journal
    delay: Delay
    # Since the last chunk. A client that lacks this one may lack these, under any later owner.
    refusals: Sequence[Refused] = ()
    rests: bool = False  # it paused, and no input up to its `ack` is still held

    @property
    def session(self) -> str:
        return self.chunk.session


class Exported(Message):
    """Pieces of `snapshot_bytes` follow, or else the tensors of `skeleton` are on their way."""

    session: str
    epoch: int
    transfer: int
    next_index: int
    snapshot_bytes: int
    skeleton: str
    pending: Pending | None
    held_s: Finite  # for which the session could make no chunk


class ExportFailed(Message):
    session: str
    epoch: int
    transfer: int
    code: Code
    message: str


class Suspended(Message):
    session: str
    epoch: int
    done: bool
    failed: bool  # its export did, as opposed to an input having come


class Lost(Message):
    """The worker could not build this session's state, or can no longer trust it."""

    session: str
    transfer: int
    code: Code
    message: str
    guilty: bool  # by a call for this session alone


class Claim(Message):
    """After a new link: this session is still here, and can re-emit from `oldest_index`."""

    spec: Open
    transfer: int
    epoch: int
    oldest_index: int
    next_index: int
    suspended: bool
    handovers: list[Handover]
    state_bytes: int
    has_ended: bool  # its last chunk was final
