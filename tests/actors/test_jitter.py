"""A stream's reserve follows its own link, under the virtual clock."""

from dataclasses import replace

import pytest
from simulated_rig import FAST, Rig

from tempoact.actors.messages import client
from tempoact.sdk.paced import FarPlayback

SHORT = replace(FAST, batch_s=[0.02, 0.03, 0.04])
RATE, CHUNK_S = 36, 1 / 3
LEAST_S = 0.05  # the default `reserve_s`


class Program:
    """The SDK, showing each frame when it is due. `left_s` is what each chunk found to play."""

    def __init__(self, rig):
        self.rig, self.left_s, self.reads_from = rig, [], 0
        self.session = rig.open(rate=RATE)
        self.hold_s = self.dry_at = self._held_until = 0
        self._receive, rig.actor.receive = rig.actor.receive, self._take

    def hold_up(self, seconds):
        """The next chunk, and so all behind it. Return for how long the picture then stood."""
        self.hold_s, start = seconds, len(self.left_s)
        self.rig.run(seconds + 3)
        return -sum(min(0, each) for each in self.left_s[start:])

    @property
    def reserve_s(self):
        return self.left_s[-1]

    def _take(self, message, sender):
        if isinstance(message, client.Chunk) and message.session == self.session.id:
            now = self.rig.world.now
            self._held_until, self.hold_s = max(self._held_until, now + self.hold_s), 0
            self._pass_on(message)
        else:
            self._receive(message, sender)

    def _pass_on(self, chunk):
        self.rig.actor.call_at(self._held_until, lambda: self._arrive(chunk))

    def _arrive(self, chunk):
        self._play(self.rig.world.now)
        self._receive(chunk, "hub")
        self._show()

    def _play(self, now):
        dry_at = self.dry_at or now
        self.left_s.append(dry_at - now)
        self.dry_at = max(dry_at, now) + CHUNK_S

    def _show(self):
        playback, now = self.session.playback, self.rig.world.now
        if playback and now >= max(playback.due_at, self.reads_from):
            playback.take_frame(now)
            self.session.note_taken()
        if playback:
            self.rig.actor.call_at(max(playback.due_at, self.reads_from), self._show)


class Page(Program):
    """A player behind a gateway, which itself gets every chunk on time."""

    def __init__(self, rig):
        super().__init__(rig)
        self.session.playback = FarPlayback(RATE, 4)

    def _pass_on(self, chunk):
        self._receive(chunk, "hub")
        self.session.playback.take_chunk(self.rig.world.now)
        super()._pass_on(chunk)

    def _arrive(self, chunk):
        self._play(now := self.rig.world.now)
        self.session.playback.take_report(chunk.index, self.dry_at - now)
        self.session.report(credit_s=self.session.playback.credit_s(now))


@pytest.fixture(params=[Program, Page])
def player(request):
    player = request.param(Rig(SHORT, workers=2))
    player.rig.run(5)
    assert player.reserve_s == pytest.approx(LEAST_S, abs=0.005)
    return player


@pytest.mark.parametrize("hold_s", [0.2, 0.45])
def test_one_freeze_teaches_the_reserve(player, hold_s):
    assert player.hold_up(hold_s) == pytest.approx(hold_s - LEAST_S, abs=0.01)
    assert 0.9 * hold_s < player.reserve_s < hold_s + 0.005
    assert player.hold_up(0.85 * hold_s) == 0


def test_the_reserve_fades_slowly(player):
    player.hold_up(0.12)
    player.rig.run(15)
    assert 0.085 < player.reserve_s < 0.1
    player.rig.run(45)
    assert player.reserve_s == pytest.approx(LEAST_S, abs=0.005)


def test_what_the_least_reserve_covers_costs_no_quickness(player):
    assert player.hold_up(0.04) == 0
    assert player.reserve_s == pytest.approx(LEAST_S, abs=0.005)


def test_a_steady_delay_costs_no_quickness(player):
    player.rig.world.network.delay_s = 0.008
    player.rig.run(10)
    assert player.reserve_s == pytest.approx(LEAST_S, abs=0.005)


def test_an_outage_leaves_a_bounded_reserve(player):
    player.hold_up(5)
    assert player.reserve_s < 0.51


def test_a_pause_forgets_nothing(player):
    player.hold_up(0.3)
    player.rig.submit(player.session, "pause")
    player.rig.run(30)
    player.rig.submit(player.session, "hold")
    player.rig.run(2)
    assert player.hold_up(0.25) == 0


def test_a_handoff_forgets_nothing(player):
    player.hold_up(0.3)
    source = player.session.assigned.worker
    player.rig.ask(client.Drain(0, source))
    player.rig.run(3)
    assert player.session.assigned.worker != source
    assert player.hold_up(0.25) == 0


def test_a_small_message_follows_each_chunk_only_on_a_link_with_jitter():
    program, grants = Program(rig := Rig(SHORT)), []
    rig.run(5)
    rig.world.taps[client.Grant] = lambda source, _: grants.append(source is rig.cluster.hub)
    rig.run(3)
    assert not grants
    program.hold_up(0.1)
    grants.clear()
    rig.run(9 * CHUNK_S)
    assert sum(grants) == 9


def test_another_stream_of_the_worker_keeps_its_quickness():
    rig = Rig(SHORT)
    troubled, clean = Program(rig), Program(rig)
    rig.run(5)
    troubled.hold_up(0.3)
    assert troubled.reserve_s > 0.27 and clean.reserve_s < 2 * LEAST_S


def test_a_reader_that_falls_behind_is_not_taken_for_jitter():
    program = Program(rig := Rig(SHORT))
    rig.run(5)
    program.reads_from = rig.world.now + 0.6
    rig.run(5)
    assert rig.actor.credits_s[program.session.id][-1] == pytest.approx(LEAST_S, abs=0.005)
