"""Carries the GPU check's packages to a host with no network, as wheels.

`make gpu-wheels` gathers them, and `make gpu-check` runs on them. This file is run as a script and
imports only the standard library, since tempoact's dependencies may be what the host lacks.
"""

import argparse
import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Collection, Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import unquote, urlsplit

import tomllib

CHECKOUT = Path(__file__).resolve().parents[3]

_LARGEST = ("torch", "transformers", "numpy", "matplotlib")  # worth leaving out if a host has them
_OLD_MANYLINUX = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}  # by glibc


def requirements(extra: str = "abot") -> list[str]:
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text("utf-8"))["project"]

    def expand(name: str) -> Iterator[str]:
        for each in project["optional-dependencies"][name]:
            own = re.fullmatch(r"tempoact\[(\w+)\]", each)
            yield from expand(own[1]) if own else [each]

    return [*project["dependencies"], *expand(extra)]


def platform_tags(tag: str) -> list[str]:
    """pip takes a manylinux tag literally, though a host also runs wheels for an older glibc."""
    if not (found := re.fullmatch(r"manylinux_2_(\d+)_(\w+)", tag)):
        return [tag]
    glibcs = range(int(found[1]), 4, -1)
    names = [f"manylinux_2_{each}" for each in glibcs]
    names += [name for each, name in _OLD_MANYLINUX.items() if each in glibcs]
    return [f"{name}_{found[2]}" for name in names]


def gather(
    wanted: Sequence[str], folder: Path, host_has: Collection[str], python: str, tag: str
) -> None:
    """Replace the wheels in `folder`. pip is one of them, since the host may have none."""
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
    command += ["--constraint", str(CHECKOUT / "constraints.txt")]
    command += [f"--python-version={python}"] if python else []
    command += [f"--platform={each}" for each in platform_tags(tag)] if tag else []
    skipped = set(map(_name, host_has))
    with TemporaryDirectory() as fresh:
        names = [each for each in wanted if _name(each) not in skipped]
        if subprocess.run([*command, "--dest", fresh, "pip", *names]).returncode:
            sys.exit("pip could not gather the wheels, and said why above")
        folder.mkdir(exist_ok=True)
        for stale in folder.glob("*.whl"):
            stale.unlink()
        for wheel in Path(fresh).iterdir():
            if _name(wheel.name.partition("-")[0]) not in skipped:  # others may depend on it
                shutil.move(wheel, folder)
    sizes = [wheel.stat().st_size for wheel in folder.glob("*.whl")]
    print(f"{folder} has {len(sizes)} wheels, {sum(sizes) / 2**20:.1f} MiB in all")


def install(wanted: Sequence[str], folder: Path, site: Path) -> None:
    """Unpack into `site` only what this Python lacks, so that its own packages stay in use."""
    if not (pip := max(folder.glob("pip-*.whl"), default=None)):
        sys.exit(f"{folder} has no wheel of pip. {_cure('')}")
    # With neither an index nor the host's settings, pip knows of no address to try.
    command = [sys.executable, str(pip / "pip"), "--isolated", "install", "--no-index", "--quiet"]
    command += ["--disable-pip-version-check", "--no-cache-dir"]

    def pip_install(*arguments: str) -> str:
        environment = os.environ | {"PIP_CONFIG_FILE": os.devnull}
        done = subprocess.run(
            [*command, *arguments], env=environment, capture_output=True, encoding="utf-8"
        )
        if done.returncode:
            sys.exit(_explain(done.stderr, folder))
        return done.stdout

    report = pip_install("--dry-run", "--report=-", f"--find-links={folder}", *wanted)
    urls = [each["download_info"]["url"] for each in json.loads(report)["install"]]
    if files := [unquote(urlsplit(url).path) for url in urls]:
        pip_install("--no-deps", "--no-compile", f"--target={site}", *files)
    print(f"running without a network, on {sys.executable} and {len(files)} wheels", flush=True)


def run(wanted: Sequence[str], folder: Path, arguments: Sequence[str]) -> int:
    """Run this Python with tempoact and the wheels on its path. Nothing stays installed."""
    with TemporaryDirectory() as site:
        install(wanted, folder, Path(site))
        # A link, since the checkout's own `kernels` would hide one that transformers imports.
        Path(site, "tempoact").symlink_to(CHECKOUT / "tempoact")
        path = os.pathsep.join(filter(None, [site, os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1"}
        return subprocess.run([sys.executable, "-P", *arguments], env=environment).returncode


def _explain(complaints: str, folder: Path) -> str:
    lines = complaints.strip().splitlines() or ["it gave no reason"]
    cause = next((line for line in lines if line.startswith("ERROR: ")), lines[-1])
    if lacking := re.search(r"satisfies the requirement (.+) \(from versions", complaints):
        text = f"{sys.executable} lacks {lacking[1]}, and {folder} has no wheel of it that fits"
        return f"{text}. {_cure(lacking[1])}"
    return f"pip could not use {folder}: {cause.removeprefix('ERROR: ')} {_cure(cause)}"


def _cure(cause: str) -> str:
    """The command that gathers for this very host."""
    blamed = re.findall(r"[\w-]+", cause)
    host_has = " ".join(name for name in _LARGEST if name not in blamed and find_spec(name))
    words = [f"FOR_PYTHON={sys.version_info.major}.{sys.version_info.minor}"]
    library, version = platform.libc_ver()
    if library == "glibc":
        words += [f"FOR_PLATFORM=manylinux_{version.replace('.', '_')}_{platform.machine()}"]
    words += [f"HOST_HAS={shlex.quote(host_has)}"]
    return f"Where there is a network, run: make gpu-wheels {' '.join(words)}"


def _name(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0].lower().replace("_", "-")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    commands = parser.add_subparsers(dest="command", required=True)
    add = commands.add_parser("gather").add_argument
    add("--python", default="", help="such as 3.12; default: this one")
    add("--platform", default="", help="such as manylinux_2_28_x86_64; default: this one")
    add("--host-has", nargs="*", default=(), metavar="PACKAGE", help="do not gather these")
    add = commands.add_parser("run").add_argument
    add("module")
    add("arguments", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    if args.command == "run":
        return run(requirements(), args.folder, ["-m", args.module, *args.arguments])
    gather(requirements(), args.folder, args.host_has, args.python, args.platform)
    return 0


if __name__ == "__main__":
    sys.exit(main())
