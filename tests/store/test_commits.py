"""One commit for several sessions. PostgreSQL does small and large ones in different ways."""

from contextlib import closing

import pytest

from tempoact.actors.messages.cluster import Record
from tempoact.actors.messages.store import Ask, Commit, Holder, Name, Read, Row, Take, Write
from tempoact.store.databases import Location
from tempoact.store.store import Store
from tempoact.transport.wire.payload import pack, unpack


@pytest.mark.parametrize("nbytes", [1, 2**20])
def test_a_commit_does_all_of_each_held_write_and_nothing_of_the_others(store, nbytes):
    def ask(request):
        answer = ours.answer(Ask(0, request))
        assert answer.code is None, answer.message
        return answer.result

    def rows(mark, *numbers):
        return [Row(0, number, Record(pack([mark, bytes(nbytes)]))) for number in numbers]

    def commit(n, *changes):
        return Commit([Write(x.id, 0, x.last_write + n, 0, n, None, *changes) for x in holdings])

    def marks(session, fence):
        pages = (ask(Read(session, fence, 0, start)) for start in range(6))
        return {row.number: unpack(row.record.value)[0] for page in pages for row in page}

    with closing(Store(Location(store.address))) as ours:
        holder = Holder("session", "hash", 0)
        holdings = [ask(Take(Name("", name), holder, "new", None)) for name in "abc"]
        held, taken, gone = (each.id for each in holdings)
        first = commit(1, rows("old", 0, 1, 3), None, [])
        assert ask(first) == ask(first) == {}
        store.run("UPDATE tempoact_sessions SET fence = 1 WHERE id = ?", taken)
        store.run("DELETE FROM tempoact_sessions WHERE id = ?", gone)

        added = rows("first", 4) + rows("new", 2, 3, 4)
        assert ask(commit(2, added, (0, 1, 3), [7])) == {taken: holder, gone: None}
        assert held in ask(first)  # as from a connection that was given up
        assert held in ask(commit(4, rows("after a gap", 5), None, []))
        assert ask(Commit([])) == {}
        assert marks(held, 0) == {0: "old", 3: "new", 4: "new"}
        assert marks(taken, 1) == {0: "old", 1: "old", 3: "old"}
    assert store.run("SELECT nbytes FROM tempoact_sessions ORDER BY id") == [(2,), (1,)]
    assert store.run("SELECT * FROM tempoact_discarded") == [(held, 7, 7)]
