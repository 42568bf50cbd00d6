"""Who sits where. A tab that has gone keeps its seat for a lease: it may only be reloading."""

import asyncio
import math
from secrets import compare_digest
from typing import Literal

from tempoact.bridges.tasks import Tasks
from tempoact.bridges.web.context import Context
from tempoact.bridges.web.phrases import IN_ANOTHER_TAB, PLACE_TAKEN
from tempoact.bridges.web.recorder import Recorder
from tempoact.bridges.web.seats import Seat, Viewer
from tempoact.bridges.web.shelf import Shelf, new_watch_id
from tempoact.bridges.web.tickets import Visitor
from tempoact.errors import Error
from tempoact.store.worlds import name_of

Parting = Literal["for now", "sent away", "for good"]


class Seating:
    """The hub's admission and the limit on connections bound the number of seats."""

    def __init__(self, context: Context, recorder: Recorder | None) -> None:
        self.context = context
        self.shelf = Shelf(context)
        self._recorder = recorder
        self._tabs: dict[Seat, tuple[str, str]] = {}  # each seat's player and tab
        self._vacancies: dict[Seat, asyncio.TimerHandle] = {}  # oldest first
        self._tasks = Tasks()

    def of_tab(self, visitor: Visitor, tab: str) -> Seat | None:
        own = (seat for seat, key in self._tabs.items() if key == (visitor.player, tab))
        return next((seat for seat in own if seat.visitor.model == visitor.model), None)

    def holding(self, name: str) -> Seat | None:
        return next((seat for seat in self._tabs if seat.holds(name)), None)

    def at_link(self, watch_id: str) -> Seat | None:
        seats = [seat for seat in self._tabs if seat.watch_id == watch_id and seat.has_world]
        return max(seats, key=lambda seat: bool(seat.player), default=None) if watch_id else None

    def is_relay(self, watch_id: str, secret: str) -> bool:
        secrets = (seat.relay_secret for seat in self._tabs if seat.watch_id == watch_id)
        return any(compare_digest(secret.encode(), each.encode()) for each in secrets)

    def is_taken(self, secret: str, world_id: str, tab: str) -> bool:
        """Whether another tab is playing that world, in the seat that has this relay secret."""
        return any(
            compare_digest(secret.encode(), seat.relay_secret.encode())
            for seat, (player, own_tab) in self._tabs.items()
            if seat.player and own_tab != tab and seat.holds(name_of(player, world_id))
        )

    def create(self, visitor: Visitor, tab: str, player: Viewer) -> Seat:
        for seat in [each for each in self._vacancies if self._tabs[each] == (visitor.player, tab)]:
            self._release(seat)  # the tab has gone on to another model

        def on_entered(rewound_name: str) -> None:
            self._trim(visitor.player, rewound_name, has_rewound=bool(rewound_name))

        seat = Seat(self.context, self.shelf, self._recorder, visitor, on_entered)
        self.take(seat, tab, player)
        return seat

    def take(self, seat: Seat, tab: str, player: Viewer) -> None:
        if timer := self._vacancies.pop(seat, None):
            timer.cancel()
        if seat.player:  # a browser may also notice a dead socket before we do
            seat.player.dismiss(Error("closed", IN_ANOTHER_TAB))
        seat.player, self._tabs[seat] = player, (seat.visitor.player, tab)
        if seat.session:
            seat.session.report(math.inf, 0.0)  # what the last socket had not delivered is gone

    def make_room(self, visitor: Visitor, seat: Seat, name: str, *, insists: bool) -> None:
        """Hold a player to the ticket's quota, before the world of this name enters their seat."""
        others = [
            each
            for each, (player, _) in self._tabs.items()
            if player == visitor.player and each is not seat and each.has_world
            if not each.holds(name)  # which it is about to lose
        ]
        if seat.has_world or len(others) < visitor.max_sessions:
            return
        # A tab that was closed must not keep its own player out.
        yielding = [each for each in self._vacancies if each in others]
        yielding += [each for each in others if insists and each.player and each.is_kept]
        if len(others) - len(yielding) >= visitor.max_sessions:
            text = f"the player {visitor.name} is already playing as many worlds as the ticket"
            raise Error("forbidden", f"{text} allows ({visitor.max_sessions:g})")
        for each in yielding[: len(others) + 1 - int(visitor.max_sessions)]:
            if each.player:
                each.player.dismiss(Error("closed", PLACE_TAKEN))
                each.player = None
            self._release(each)

    def join(self, seat: Seat, watcher: Viewer) -> None:
        if len(seat.watchers) >= (most := self.context.options.max_watchers):
            raise Error("at_capacity", f"this world has its limit of {most} watchers")
        seat.watchers.add(watcher)

    async def revoke(self, old_watch_id: str) -> None:
        await self.shelf.relink(old_watch_id, watch_id := new_watch_id())
        for seat in self._tabs:
            if seat.watch_id == old_watch_id:
                seat.relink(watch_id)

    def leave(self, seat: Seat, viewer: Viewer, parting: Parting) -> None:
        seat.watchers.discard(viewer)
        if seat.player is not viewer:
            return
        seat.player = None
        if parting == "for now" and seat.has_world:
            seat.pause()
            lease_s, loop = self.context.config.lease_s, asyncio.get_running_loop()
            self._vacancies[seat] = loop.call_later(lease_s, self._release, seat)
        else:
            self._release(seat, for_good=parting == "for good")

    def _trim(self, player: str, left_name: str, *, has_rewound: bool) -> None:
        def spared() -> set[str]:
            held = (seat.world for seat in self._tabs if seat.has_world)
            return {left_name, *(world.name for world in held if world)}

        self._tasks.spawn(self.shelf.trim(player, spared, has_rewound=has_rewound))

    def _release(self, seat: Seat, *, for_good: bool = False) -> None:
        if timer := self._vacancies.pop(seat, None):
            timer.cancel()
        del self._tabs[seat]
        seat.close(for_good=for_good)
        if seat.world and seat.is_kept:  # it was spared while it had a seat, and may have grown
            self._trim(seat.visitor.player, seat.world.name, has_rewound=False)
