"""Wheels for a host with no network, here with tiny packages and a folder in place of an index."""

import importlib.metadata
import os
import socket
import zipfile
from pathlib import Path

import pytest

from tempoact.bench.checks.gpu import wheels

WANTED = ["sample-small", "numpy>=1"]


def write_wheel(folder, name, version, files, requires=()):
    info = f"{name}-{version}.dist-info"
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    metadata += [f"Requires-Dist: {each}" for each in requires]
    files = files | {
        f"{info}/METADATA": "\n".join(metadata),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/RECORD": "",
    }
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        for path, content in files.items():
            wheel.writestr(path, content)


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    folder, pip = tmp_path_factory.mktemp("index"), importlib.metadata.distribution("pip")
    paths = [path for path in pip.files if path.parts[0] == "pip" and path.suffix != ".pyc"]
    write_wheel(folder, "pip", pip.version, {str(path): path.read_binary() for path in paths})
    write_wheel(folder, "sample_small", "1", {"sample_small.py": ""}, ["sample-inner", "numpy"])
    write_wheel(folder, "sample_inner", "1", {"sample_inner.py": ""})
    write_wheel(folder, "numpy", importlib.metadata.version("numpy"), {"numpy.py": "1 / 0"})
    return folder


@pytest.fixture
def gather(index, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    settings = {"CONFIG_FILE": os.devnull, "NO_INDEX": "1", "FIND_LINKS": str(index)}
    for name, value in (settings | {"DISABLE_PIP_VERSION_CHECK": "1", "NO_CACHE_DIR": "1"}).items():
        monkeypatch.setenv(f"PIP_{name}", value)

    def gather(host_has):
        wheels.gather(WANTED, folder := tmp_path / "my wheels", host_has, python="", tag="")
        return folder

    return gather


def names_in(folder):
    return {wheel.name.partition("-")[0] for wheel in folder.iterdir()}


def test_what_the_host_has_is_not_gathered_even_as_a_dependency(gather):
    assert names_in(gather([])) == {"pip", "sample_small", "sample_inner", "numpy"}
    assert names_in(gather(["NumPy"])) == {"pip", "sample_small", "sample_inner"}


def test_a_run_adds_only_what_is_lacking_and_asks_no_index(gather, monkeypatch, tmp_path, capfd):
    folder = gather([])
    program = """
import os, sys, numpy, sample_inner, sample_small, tempoact
print(os.environ["HF_HUB_OFFLINE"], os.path.realpath(tempoact.__path__[0]), sep="\\n")
print(os.path.dirname(sample_small.__file__))
sys.exit(7)
"""
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"http://127.0.0.1:{server.getsockname()[1]}"
        (settings := tmp_path / "pip.conf").write_text(f"[global]\nfind-links = {address}\n")
        monkeypatch.setenv("PIP_CONFIG_FILE", str(settings))
        monkeypatch.setenv("PIP_FIND_LINKS", address)
        assert wheels.run(WANTED, folder, ["-c", program]) == 7
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    *_, offline, package, site = capfd.readouterr().out.splitlines()
    assert (offline, package) == ("1", str(wheels.CHECKOUT / "tempoact"))
    assert not Path(site).exists()


@pytest.mark.parametrize(
    ("wanted", "named", "host_has"),
    [
        (WANTED, "sample-inner", "torch transformers numpy matplotlib"),
        (["numpy>=999"], "numpy>=999", "torch transformers matplotlib"),
    ],
)
def test_a_missing_package_gives_one_line_with_the_cure(wanted, named, host_has, gather, capfd):
    next((folder := gather(["numpy"])).glob("sample_inner*")).unlink()
    capfd.readouterr()
    with pytest.raises(SystemExit) as refusal:
        wheels.run(wanted, folder, ["-c", "print('it ran')"])
    [line] = str(refusal.value).splitlines()
    assert f"lacks {named}" in line and "make gpu-wheels FOR_PYTHON=3." in line
    assert line.endswith(f"HOST_HAS='{host_has}'")
    assert capfd.readouterr() == ("", "")


def test_the_requirements_are_those_of_the_abot_extra():
    names = set(map(wheels._name, wheels.requirements()))
    assert {"pyzmq", "torch", "diffusers"} <= names
    assert not {"tempoact", "pytest", "av"} & names


def test_a_platform_takes_wheels_for_every_older_glibc():
    tags = wheels.platform_tags("manylinux_2_28_aarch64")
    assert {f"manylinux{glibc}_aarch64" for glibc in ("_2_28", "_2_24", "2014")} <= set(tags)
    assert "manylinux_2_29_aarch64" not in tags
    assert wheels.platform_tags("musllinux_1_2_x86_64") == ["musllinux_1_2_x86_64"]
