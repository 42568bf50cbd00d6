"""Every test that takes `store` runs on SQLite and on PostgreSQL."""

import pytest
from support import require

pytest.register_assert_rewrite("store_support")

from store_support import PostgresStore, SQLiteStore  # noqa: E402

from tempoact.bench.postgres import find_programs, running_postgres  # noqa: E402


@pytest.fixture(scope="session")
def postgres():
    require(find_programs(), "PostgreSQL: apt-get install postgresql")
    with running_postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgres"])
def store(request, tmp_path):
    if request.param == "sqlite":
        return SQLiteStore(tmp_path / "the store")
    return PostgresStore(request.getfixturevalue("postgres"))
