from tempoact.actors.hub.core.journal import Add, AddBase, Cut, Journal
from tempoact.actors.messages.cluster import ModelInfo, Record
from tempoact.actors.pieces import Snapshot
from tempoact.actors.settings import Settings
from tempoact.transport.wire.payload import pack


def test_a_young_session_keeps_the_snapshot_that_makes_up_for_its_first_record():
    """A hub has adopted it at chunk 1, from a worker that was never sent that record."""
    model = ModelInfo("", 1, 1, "rebuild", pack(None), has_records=True, kept_records=(1, 2))
    journal = Journal(model, Settings(buffer_chunks=4), from_init=True)
    journal.apply(Cut(1))
    journal.apply(Add(1, Record(pack(1))))
    assert journal.recipe(2) is None
    journal.apply(AddBase(Snapshot(0, 2)))
    for index in range(2, 10):
        journal.apply(Add(index, Record(pack(index))))
        assert journal.recipe(index + 1), index
