import pytest

pytest.register_assert_rewrite("durable_support")

from durable_support import open_account, ready_workers  # noqa: E402


@pytest.fixture
def client(server):
    """A client of the module's `server`, whose two workers have recovered from the last test."""
    ready_workers(server, 2)
    return server


@pytest.fixture
def bystanders(client):
    """Sessions on both workers, which must come through the test unharmed."""
    accounts = [open_account(client, seed=seed) for seed in range(4)]
    for account in accounts:
        account.step(2)
    yield accounts
    for account in accounts:
        assert account.step(2).reset is None
        account.session.close()
