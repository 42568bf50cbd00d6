#!/usr/bin/env bash
# Installs the committed tree in the ways that users do, outside the checkout, and runs it there.
# Not a pytest test, because it downloads packages.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
tools=$checkout/.venv/bin
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

git clone --quiet "$checkout" source
"$tools/python" -m build --wheel --outdir . source >build.log 2>&1 || { cat build.log; exit 1; }
wheel=$(echo "$scratch"/tempoact-*.whl)

echo "== the wheel holds every file of the package"
(cd source && find -L tempoact -type f -not -path '*/__pycache__/*' | sort) >expected
"$tools/python" -c 'import sys, zipfile; print(*zipfile.ZipFile(sys.argv[1]).namelist(), sep="\n")' \
    "$wheel" | grep -v dist-info | sort | diff expected -

echo "== the base install, with NumPy 1 and no torch"
"${OLDEST_PYTHON:-$tools/python}" -m venv base
base/bin/pip install --quiet "$wheel" 'numpy<2'
base/bin/python --version
cp source/examples/counter.py .
base/bin/python counter.py | tee counter.out
grep -qx 'chunk 2 on w1: 12' counter.out
base/bin/python -c 'import importlib.util, sys; sys.exit(bool(importlib.util.find_spec("torch")))'
if base/bin/tempoact demo 2>demo.err; then exit 1; fi
grep "'server' extra" demo.err

for origin in "$wheel" "git+file://$checkout"; do
    echo "== the demo, from $origin"
    rm -rf full
    "$tools/python" -m venv full
    full/bin/pip install --quiet --no-deps "$origin"
    # Borrow the dependencies, which spares a second copy of torch.
    site='import sysconfig; print(sysconfig.get_path("purelib"))'
    "$tools/python" -c "$site" >"$(full/bin/python -c "$site")/borrowed.pth"
    full/bin/python -c 'import tempoact; print(tempoact.__file__)' | grep "^$scratch/full/"
    full/bin/tempoact demo --sessions 2 --seconds 1
done
