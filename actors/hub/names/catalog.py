"""The store's upkeep: listing and deleting names, expiry, and sweeping what has been discarded."""

import math
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any
from unicodedata import normalize

import msgspec

from tempoact.actors.actor import Outbox
from tempoact.actors.hub.core.registry import Requester
from tempoact.actors.hub.names.commits import DELETED, Commits
from tempoact.actors.hub.names.lane import Lane
from tempoact.actors.hub.names.pauses import Pauses
from tempoact.actors.hub.pools.pool import Pools
from tempoact.actors.messages import client, local, store
from tempoact.actors.messages.store import Holding, Listed, Located, Name, Request, Result
from tempoact.errors import Error
from tempoact.transport.wire.payload import pack

_PATIENCE_S = 2.0  # no session depends on these requests, so they fail early, with their cause
_MOST_REQUESTS = 8  # of one client
_EXPIRE_EVERY_S = 1.0
_GRACE_S = 600.0  # for holders to come back, which may take the loading of a large model
_TIDY_EVERY_S = 60.0  # without an expiry, there are only the leavings of hubs that have died


class Catalog:
    def __init__(
        self, pools: Pools, out: Outbox, lane: Lane, commits: Commits, pauses: Pauses
    ) -> None:
        self._hub = pools.first.registry
        self._out = out
        self._lane = lane
        self._commits = commits
        self._pauses = pauses
        self._expiry_s = self._hub.settings.store_expiry_s
        self._requests = Counter[str]()  # by link
        self._expire_at = -math.inf if self._expiry_s else math.inf  # or the store is left alone
        self._is_busy = False
        self._after_id = 0

    def note_use(self) -> None:
        self._expire_at = min(self._expire_at, self._out.now + _TIDY_EVERY_S)

    def list_names(self, requester: Requester, who: local.Identity, request: client.Names) -> None:
        owner = None if who.role == "operator" else owner_of(who)
        self._serve(requester, store.List(owner, Name(*request.after)), self._describe)

    def delete(self, requester: Requester, who: local.Identity, request: client.Delete) -> None:
        owner = request.owner if who.role == "operator" else owner_of(who)
        if request.owner not in (None, owner):
            raise Error("forbidden", "only an operator may delete another's session")
        locate = store.Locate(owner, normalize("NFC", request.name))
        self._serve(requester, locate, partial(self._delete, self._out.now))

    def abandon(self, holding: Holding | None) -> None:
        """Give a name back, if its session has never opened."""
        if holding and holding.head is None:
            self._lane.ask(store.Abandon(holding.id, holding.fence), self._want_sweep, _PATIENCE_S)

    def discard(self, holding: Holding) -> None:
        patience_s = self._hub.settings.store_timeout_s
        self._lane.ask(store.Delete(*holding.stamp), self._want_sweep, patience_s)

    def tick(self) -> None:
        if self._is_busy:
            return
        if self._out.now >= self._expire_at:
            self._expire_at = self._out.now + (_EXPIRE_EVERY_S if self._expiry_s else _TIDY_EVERY_S)
            self._tidy(store.Expire(self._after_id, self._expiry_s, _GRACE_S), self._expired)
        elif self._commits.has_discarded:
            self._commits.has_discarded = False
            self._tidy(store.Sweep(), self._swept)

    def _serve(
        self,
        requester: Requester,
        request: Request[Result],
        finish: Callable[[Requester, Result], None],
    ) -> None:
        def answer(result: Result | Error) -> None:
            self._requests -= Counter([requester.link])
            if isinstance(result, Error):
                self._hub.answer(requester, result)
            else:
                finish(requester, result)

        if self._requests[requester.link] >= _MOST_REQUESTS:
            raise Error("busy", f"{_MOST_REQUESTS} of this client's requests wait for the store")
        self._requests[requester.link] += 1
        self._lane.ask(request, answer, _PATIENCE_S)

    def _describe(self, requester: Requester, page: list[Listed]) -> None:
        described = [_describe(each, self._hub.settings.lease_s) for each in page]
        self._hub.answer(requester, pack(msgspec.json.encode(described)))

    def _delete(self, asked_at: float, requester: Requester, found: Located) -> None:
        if self._pauses.may_be_stale(asked_at):
            self._hub.answer(requester, Error("busy", "the server has just been paused: ask again"))
        else:
            self._serve(requester, store.Delete(found.id, found.fence), partial(self._end, found))

    def _end(self, found: Located, requester: Requester, is_gone: bool) -> None:
        if not is_gone:
            self._hub.answer(requester, Error("busy", "the name has just been opened: ask again"))
            return
        self._want_sweep(None)
        keeper = self._commits.by_name.get(found.name)
        if keeper and keeper.holding and keeper.holding.id == found.id:
            self._commits.end(keeper, *DELETED)
        self._hub.answer(requester)

    def _tidy(self, request: Request[Result], finish: Callable[[Result | Error], None]) -> None:
        def answer(result: Result | Error) -> None:
            self._is_busy = False
            finish(result)

        self._is_busy = True
        self._lane.ask(request, answer, _PATIENCE_S)

    def _expired(self, after_id: int | Error) -> None:
        if not isinstance(after_id, Error):
            self._after_id = after_id
            self._want_sweep(None)

    def _swept(self, has_more: bool | Error) -> None:
        if has_more is True:
            self._tidy(store.Sweep(), self._swept)

    def _want_sweep(self, _: object) -> None:
        self._commits.has_discarded = True


def owner_of(who: local.Identity) -> str:
    if who.key is None and who.role != "operator":
        text = "without keys, names belong to the user who runs the server"
        raise Error("forbidden", f"{text}: be that user, or use keys (see tempoact keygen)")
    return who.key or ""


def _describe(listed: Listed, lease_s: float) -> dict[str, Any]:
    about: dict[str, Any] = {"name": listed.name.text, "owner": listed.name.owner}
    if (head := listed.head) is None:
        return about | {"state": "damaged"}
    is_held = not head.is_parked and listed.idle_s < lease_s
    return about | {
        "state": "ended" if head.has_ended else "held" if is_held else "parked",
        "model": head.model,
        "version": head.version,
        "next_index": head.next_index,
        "bytes": listed.nbytes,
        "used_at": listed.used_at,
    }
