"""The GPU check runs, here on a CPU. Its timings are not judged."""

import json
import subprocess
import sys


def test_the_runtime_check_passes_on_a_cpu(tmp_path):
    # In a process of its own, because profiling sets the thread limits of the one it runs in.
    check = [sys.executable, "-m", "tempoact.bench.gpu_runtime_check", "--small", "--out", "."]
    subprocess.run(check, cwd=tmp_path, check=True)
    steps = json.loads((tmp_path / "runtime.json").read_text())["steps"]
    assert [move["path"] for move in steps["handoff"]["moves"]] == ["gloo", "gloo"]
    profile = json.loads((tmp_path / "profile.json").read_text())
    assert len(profile["batch_s"]) == 3
    assert (tmp_path / "trace" / "report.html").is_file()
