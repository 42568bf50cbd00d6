"""`store_bytes` is exact, and its cost does not grow with the sessions that are parked."""

import random
import time
from contextlib import closing

from tempoact.actors.messages.store import (
    Ask,
    Commit,
    Delete,
    Expire,
    Holder,
    Name,
    Sweep,
    Take,
    Write,
)
from tempoact.store.databases import Location, PostgreSQL, SQLite
from tempoact.store.size import stored_bytes
from tempoact.store.store import answer_from
from tempoact.store.tables import Tables


class Sizes:
    def __init__(self, database):
        self.now = time.time()
        self.tables = Tables(database, lambda: self.now)

    def ask(self, request):
        answer = answer_from(self.tables, Ask(0, request))
        assert answer.code is None, answer.message
        return answer.result

    def take(self, name):
        return self.ask(Take(Name("", str(name)), Holder("session", "hash", 0), "new", 2**40))

    def write(self, holding, nbytes):
        holding.last_write += 1
        write = Write(*holding.stamp, holding.last_write, 0, nbytes, None, [], None, [])
        assert self.ask(Commit([write])) == {}

    def rest(self):
        self.now += 60
        while self.ask(Sweep()):
            pass


def test_the_size_follows_every_write_and_deletion(store):
    database, chance = Location(store.address).connect(create=True), random.Random(0)
    with closing(database.connection):
        sizes, holdings, expected = Sizes(database), {}, {}
        for _ in range(80):
            holding = holdings[name] = holdings.get(name := chance.randrange(4)) or sizes.take(name)
            if chance.random() < 0.2:
                assert sizes.ask(Delete(*holdings.pop(name).stamp))
                expected[name] = 0
            else:
                expected[name] = chance.randrange(10**10)
                sizes.write(holding, expected[name])
            if chance.random() < 0.3:
                sizes.rest()
            assert stored_bytes(database) == sum(expected.values())
            database.connection.commit()


def test_a_new_name_reads_no_parked_session():
    def instructions_with(parked):
        sizes, instructions = Sizes(database := SQLite(None)), []
        with closing(database.connection):
            for name in range(parked):
                sizes.write(sizes.take(name), 1000)
            sizes.rest()
            database.connection.set_progress_handler(lambda: instructions.append(None), 1)
            sizes.take("new")
        return len(instructions)

    assert instructions_with(250) == instructions_with(5)


def test_upkeep_takes_as_few_round_trips_for_many_sessions_as_for_one(postgres):
    def statements_with(parked):
        def run(*statement):
            statements.append(statement)
            return PostgreSQL.run(database, *statement)

        database, statements = Location(postgres.new_store()).connect(create=True), []
        with closing(database.connection):
            database.run = run
            sizes = Sizes(database)
            for name in range(parked):
                sizes.write(sizes.take(name), 1000)
            statements.clear()
            sizes.rest()
            sizes.ask(Expire(0, 30.0))
            assert stored_bytes(database) == 0
        return len(statements)

    assert statements_with(20) == statements_with(1)
