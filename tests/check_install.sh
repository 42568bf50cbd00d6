#!/usr/bin/env bash
# Installs the committed tree in the ways that users do, outside the checkout, and runs it there.
# Not a pytest test, because it downloads packages. OLDEST_PYTHON and NEWEST_PYTHON name the
# interpreters for the base install; each defaults to that of .venv.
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

cp source/examples/counter.py .
check_base_install() {  # a Python, and then more arguments for pip
    rm -rf base
    "$1" -m venv base
    base/bin/pip install --quiet "$wheel" "${@:2}"
    base/bin/python --version
    [[ $wheel == */tempoact-"$(base/bin/tempoact --version)"-* ]]
    PYTHONWARNINGS=error::DeprecationWarning base/bin/python counter.py | tee counter.out
    grep -qx 'chunk 2 on w1: 12' counter.out
    base/bin/python -c 'import importlib.util, sys; sys.exit(bool(importlib.util.find_spec("torch")))'
    if base/bin/tempoact demo 2>demo.err; then exit 1; fi
    grep "'server' extra" demo.err
}

echo "== the base install on the oldest Python, with NumPy 1 and no torch"
oldest=${OLDEST_PYTHON:-$tools/python}
if "$oldest" -c 'import sys; sys.exit(sys.version_info >= (3, 13))'; then
    check_base_install "$oldest" 'numpy<2'
else
    echo "skipped: NumPy 1 ends at Python 3.12, so set OLDEST_PYTHON to one that it supports"
    [ -z "${CI:-}" ]
fi

echo "== the base install on the newest Python, with the locked versions"
check_base_install "${NEWEST_PYTHON:-$tools/python}" --constraint source/constraints.txt

echo "== the locked versions have wheels for that Python"
# Some indexes would send the whole of torch and triton for this.
grep -Ev '^(torch|triton)==' source/constraints.txt >locked.txt
base/bin/pip install --quiet --dry-run --no-deps --only-binary :all: --requirement locked.txt
base/bin/pip install --quiet --dry-run --no-deps --only-binary :all: \
    --requirement source/tests/requirements-openpi.txt

# The README's program serves a named session, and then serves it again.
sed -n '/^```python$/,/^```$/{/^```/!p}' source/README.md >named.py

for origin in "$wheel" "git+file://$checkout"; do
    echo "== the demo and a named session, from $origin"
    rm -rf full sessions
    "$tools/python" -m venv full
    full/bin/pip install --quiet --no-deps "$origin"
    # Borrow the dependencies, which spares a second copy of torch.
    site='import sysconfig; print(sysconfig.get_path("purelib"))'
    "$tools/python" -c "$site" >"$(full/bin/python -c "$site")/borrowed.pth"
    full/bin/python -c 'import tempoact; print(tempoact.__file__)' | grep "^$scratch/full/"
    full/bin/tempoact demo --sessions 2 --seconds 1
    [ "$(full/bin/python named.py | xargs)" = "5 10" ]
done
