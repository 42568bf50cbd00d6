"""The manual's two hubs: its config and its client, on one PostgreSQL and on loopback."""

from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

from manual import BLOCKS, DOCS, blocks_for

import tempoact
from tempoact import cli


def test_the_count_goes_on_at_the_second_hub(postgres, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TEMPOACT_STORE", postgres.new_store())
    for block in BLOCKS:
        if block.page == DOCS / "server.md" and block.file_name:
            Path(block.file_name).write_text(block.code, "utf-8")
    Path("hub.toml").chmod(0o600)
    assert cli.main(["keygen", "keys"]) == 0
    (program,) = blocks_for(__file__, "python")
    here = {"bind": "tcp://127.0.0.1:*", "workers": 1, "model": f"{tmp_path}/counter.py:Counter"}
    with ExitStack() as cleanup:
        hubs = [cleanup.enter_context(tempoact.serve("hub.toml", **here)) for _ in "ab"]
        for name, hub in zip("ab", hubs, strict=True):
            program = program.replace(f"tcp://hub-{name}.example.org:5870", hub.address)
        assert "example.org" not in program
        pauses = [lambda: None] * 30
        pauses[10] = hubs[0].close
        clock = SimpleNamespace(sleep=lambda _: pauses.pop(0)())
        capsys.readouterr()
        exec(program.replace("import time\n", ""), {"time": clock})
    assert capsys.readouterr().out.split() == [str(count) for count in range(1, 31)]
