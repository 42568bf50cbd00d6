"""Programs written for the release run against today's hub, with its SDK and with today's."""

import pytest

import tempoact

PROGRAMS = [
    "lock_step",
    "streams",
    "control",
    "save_restore_and_fork",
    "migrate_and_drain",
    "errors",
    "with_asyncio",
]


@pytest.fixture(scope="module", params=["thread", "process"])
def address(request):
    with serve("Tally", request.param) as runtime:
        yield runtime.address


@pytest.fixture(params=["released", "today"])
def run(request):
    run_script = request.getfixturevalue(f"run_{request.param}")

    def run(program, address):
        assert run_script("released_programs.py", program, address, f"--{request.param}") == ""

    return run


def serve(model, isolation):
    return tempoact.serve(model=f"contract_models:{model}", workers=2, isolation=isolation)


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_released_program_works(run, address, program):
    run(program, address)


@pytest.mark.parametrize(
    ("model", "program"),
    [
        ("Tally", "worker_death"),
        ("Forgetful", "worker_death_with_reopening"),
        ("Rebuilding", "worker_death_with_rebuilding"),
    ],
)
def test_a_released_program_outlives_a_worker(run, model, program):
    with serve(model, "process") as runtime:
        run(program, runtime.address)
