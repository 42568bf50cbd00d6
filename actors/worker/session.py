"""The session actor: after each message, it offers the batcher the one thing that it would do next.

Its model state lives with the executor, under this actor's address. `lifecycle` has the table of
its states. The builder, the streamer and the copier each do one kind of its work.

    Place -> TARGET -> Standby, once built -> STANDBY -> Activate -> OWNER
                                                 ^                    |
                                                 +--------------------+  a handoff, or a new hub
"""

from tempoact.actors.actor import BATCHER, HOST, HUB, Actor, Retire, Wake
from tempoact.actors.messages import client, cluster, local
from tempoact.actors.policies.costs import Costs
from tempoact.actors.settings import Settings
from tempoact.actors.worker.builder import Builder
from tempoact.actors.worker.copier import Boundary, Copier
from tempoact.actors.worker.inputs import CheckInput
from tempoact.actors.worker.lifecycle import Event, Lifecycle, Role, State
from tempoact.actors.worker.pacer import Pacer
from tempoact.actors.worker.stream import Stream
from tempoact.actors.worker.streamer import Streamer
from tempoact.transport.wire.codec import Message

_BUSY = (State.OPENING, State.RESTORING, State.WORKING, State.COPYING, State.SUSPENDING)


class SessionActor(Actor):
    def __init__(
        self,
        address: str,
        place: cluster.Place,
        model: cluster.ModelInfo,
        settings: Settings,
        costs: Costs,
        check_input: CheckInput,
    ) -> None:
        super().__init__()
        out, stream = self.out, Stream(settings.buffer_chunks)
        self.id = place.session
        self.epoch = 0
        self.role = Role.TARGET
        self._place = place
        self._fingerprint = model.fingerprint
        has_base = place.snapshot_bytes or place.group
        self._lifecycle = Lifecycle(State.ARRIVING if has_base else State.UNOPENED)
        self._pacer = pacer = Pacer(out, place.spec, model, settings, costs, stream)
        self._builder = Builder(out, address, place, model, settings, pacer)
        self.streamer = Streamer(out, address, place, model, settings, check_input, stream, pacer)
        self._copier = Copier(out, address, place, self._lifecycle)

        self._standby: cluster.Standby | None = None
        self._placed: cluster.Placed | None = None  # what the hub has last heard of a target
        self._handovers: list[cluster.Handover] = []
        self._batch_key = ""
        self._has_offer = False
        self._prepared: local.Prepared | None = None  # for the task that was last dispatched

    def receive(self, message: Message, sender: str) -> None:
        streamer = self.streamer
        match message:
            case client.Input():
                streamer.take_input(message, check=True)
            case local.Dispatched():
                self._lifecycle.apply(Event.DISPATCH)
                self._has_offer, self._prepared = False, None
                self._pacer.note_dispatch()
                return
            case local.Stepped():
                self._finish_call(message.batch_key)
                made = streamer.emit(message)
                if message.record and made.record:
                    self._builder.keep(made.chunk.index, made.record)
            case client.Report():
                self._pacer.take_report(message)
            case Wake() if self.role is Role.OWNER:
                streamer.inbox.grant()  # the pacer wants a small message to follow the last chunk
                return
            case local.Broken(code, text, guilty):
                self.out.send(HUB, cluster.Lost(self.id, self._place.transfer, code, text, guilty))
                self._retire()
                return
            case local.Built(differs=True) if self.role is not Role.TARGET:
                # Only a new owner can tell the client, and its journal may do better.
                text = "its state came back changed from a suspension"
                self.receive(local.Broken("lost", text, guilty=False), sender)
                return
            case cluster.Drop():
                self._retire()
                return
            case local.Reconnected() if self.role is Role.TARGET:
                self._retire()
                return
            case _ if sender == HOST:
                self._take_order(message)
            case _:
                self._take_result(message)
        streamer.declare_unreported(streamer.stream.backlog_bytes)
        if self._lifecycle.state not in _BUSY:
            self._advance()

    def _take_order(self, message: Message) -> None:
        """From the hub, by way of the host."""
        builder, copier, transfer = self._builder, self._copier, self._place.transfer
        match message:
            case local.Unchecked():
                self.streamer.take_input(message.input, check=False)
            case client.Refused():  # by the hub, so the awaited input will not come
                self.streamer.inbox.awaited_id = 0
            case client.Piece() if message.transfer == transfer:
                builder.add_piece(message.data)
            case cluster.Entry() if message.transfer == transfer:
                (builder.add_entry if self.role is Role.TARGET else builder.keep_older)(message)
            case cluster.Made():
                self.streamer.stream.inherit(message, self.out.now)
                self.streamer.inbox.inherit(message.refusals)
            case cluster.Standby():
                self._standby = message
            case cluster.Activate():
                assert message.epoch >= self.epoch, "an epoch only grows"
                self.role, self.epoch, self._handovers = (
                    Role.OWNER,
                    message.epoch,
                    message.handovers,
                )
                copier.export = None
                self.streamer.start_epoch(message)
            case cluster.SendEntries():
                builder.send_kept(message.before)
            case cluster.Export():
                copier.export = message
                self._pacer.expect_copy()
            case cluster.Suspend():
                copier.wants_suspension = True
                self.streamer.drop_encoder()
            case cluster.SwapIn() if self._lifecycle.state is State.SUSPENDED:
                self._place.suspected |= message.suspected
                builder.stage(copier.take_suspended())
            case local.Reconnected():
                self.role, copier.export, copier.wants_suspension = Role.STANDBY, None, False
                self._claim()

    def _take_result(self, message: Message) -> None:
        """From the executor and the side threads."""
        copier = self._copier
        match message:
            case local.StepFailed():
                self._finish_call(self._batch_key)
                self.streamer.fail(message)
            case local.Prepared():
                self._lifecycle.apply(Event.PUT_OFF)
                self._prepared = message
            case local.Staged():
                self._lifecycle.apply(Event.DECODED)
                self._builder.take_staged(message)
            case local.Built():
                self._finish_call(message.batch_key)
                self._builder.finish_base(message)
                copier.nbytes = message.state_bytes
            case local.Redone():
                self._finish_call(message.batch_key)
                self._builder.finish_entry(message)
            case local.Measured(nbytes) if nbytes > copier.nbytes:
                copier.nbytes = nbytes
                self.out.send(HUB, cluster.Grown(self.id, nbytes))
            case local.CopyPrepared():
                copier.take_buffer(message)
                self._pacer.expect_copy()
            case local.Copied():
                copier.release()
            case local.CopiedOut() | local.CopyFailed():
                copier.finish(message, self._boundary())

    def _finish_call(self, batch_key: str) -> None:
        self._lifecycle.apply(Event.DONE)
        self._batch_key = batch_key

    def _advance(self) -> None:
        """A copy goes first, unless the stream must get ahead to last through it."""
        copier, offer = self._copier, self._next_offer()
        if copier.is_due() and not (offer and self._gets_ahead(offer)):
            if copier.export and copier.export.freeze:
                self.role = Role.STANDBY
            copier.start(self._boundary())
            offer = None if self._lifecycle.state in _BUSY else self._next_offer()
        if offer:
            # A suspect does all its work in the call itself, where a crash can be blamed on it.
            in_call = local.Prepared(offer.task.address) if offer.on_probation else None
            offer.task.prepared, offer.batch_key = self._prepared or in_call, self._batch_key
            self.out.send(BATCHER, offer)
        elif self._has_offer:
            self.out.send(BATCHER, local.Withdraw())
        self._has_offer = offer is not None

    def _next_offer(self) -> local.Offer | None:
        state = self._lifecycle.state
        if state is State.IDLE and self.role is Role.OWNER:
            return self.streamer.offer(is_prepared=self._prepared is not None)
        if state is State.IDLE and self.role is Role.TARGET and self._builder.is_level:
            self._report_placed()
            return None
        if state in (State.ARRIVING, State.SUSPENDED):
            return None
        if not self._has_offer:
            self._pacer.wake()
        return self._builder.offer(state)

    def _gets_ahead(self, offer: local.Offer) -> bool:
        export, chosen = self._copier.export, self.streamer.selection
        return bool(export and chosen and self._pacer.get_ahead(offer, chosen.head, export.hold_s))

    def _report_placed(self) -> None:
        index, standby = self._builder.next_index, self._standby
        if standby:
            index = index if standby.next_index is None else standby.next_index
            self.role, self.epoch, self._handovers = Role.STANDBY, standby.epoch, standby.handovers
            self.streamer.stream.next_index = index
            self._builder.finish(index)
            # Unless it is opening, the hub knows of all that befell the session before.
            inherited = self._builder.inherited if standby.next_index is None else None
            found = inherited or ("rebuild" if self._builder.differs else None)
            if found and cluster.gravest(found, self._untold_reset) != self._untold_reset:
                earlier = [each for each in self._handovers if each.index < index]
                self._handovers = [*earlier, cluster.Handover(index, found, self._fingerprint)]
        transfer, nbytes = self._place.transfer, self._copier.nbytes
        placed = cluster.Placed(self.id, transfer, index, nbytes, bool(standby), self._handovers)
        if placed != self._placed:
            self._placed = placed
            self.out.send(HUB, placed)

    def _claim(self) -> None:
        stream = self.streamer.stream
        claim = cluster.Claim(
            spec=self._place.spec,
            transfer=self._place.transfer,
            epoch=self.epoch,
            oldest_index=stream.oldest_index,
            next_index=stream.next_index,
            suspended=self._lifecycle.state is State.SUSPENDED,
            handovers=self._handovers,
            state_bytes=self._copier.nbytes,
            has_ended=self.streamer.has_ended,
        )
        self.out.send(HUB, claim)

    def _retire(self) -> None:
        self.out.send(BATCHER, local.Withdraw())
        self.streamer.declare_unreported(0)
        self._copier.free()
        self.out.send(HOST, local.Retired(self.id))
        self.out.effects.append(Retire())

    @property
    def _untold_reset(self) -> cluster.Reset | None:
        here = [x.cause for x in self._handovers if x.index == self.streamer.stream.next_index]
        return cluster.gravest(*here)

    def _boundary(self) -> Boundary:
        inbox, next_index = self.streamer.inbox, self.streamer.stream.next_index
        pending = cluster.Pending(inbox.portable, self._pacer.credit_s, self._pacer.jitter.worst_s)
        return Boundary(self.epoch, next_index, pending, inbox.is_empty, self._untold_reset)
