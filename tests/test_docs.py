"""The README's and the manual's code runs, and their reference tables leave nothing out.

CONTRIBUTING.md says what a Python block may assume.
"""

import dataclasses
import re
import socket
import subprocess
import sys
from pathlib import Path
from typing import get_args

import numpy as np
import pytest

import tempoact
from tempoact.actors.hub.core.states import TRANSITIONS, Event, State
from tempoact.actors.messages import client as messages
from tempoact.actors.messages import kinds_in
from tempoact.actors.worker import lifecycle as on_worker
from tempoact.bench.planning import read_fleet
from tempoact.bridges.web.access import Options as WebOptions
from tempoact.cli import main
from tempoact.cli.arguments import DEFAULT_ADDRESS
from tempoact.config import BUILTIN_FOLDER, Config, load_config, parse_assignment
from tempoact.errors import Code
from tempoact.sdk.control.buffer import Counters
from tempoact.sdk.control.options import ControlOptions
from tempoact.transport.wire.codec import Beat, Codec, Fault, Packet, Reset
from tempoact.transport.wire.payload import pack

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
BRIDGES_PAGE = DOCS / "bridges.md"  # its two programs run together


def blocks(page, language):
    fenced = rf"^```{language}\n(.*?)^```$"
    return re.findall(fenced, page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def cases(language, pages=PAGES):
    return [
        pytest.param(code, id=f"{page.relative_to(ROOT)}-{number}")
        for page in pages
        for number, code in enumerate(blocks(page, language), start=1)
    ]


def quoted(text):
    """The words that the text has in code type."""
    prose = re.sub(r"```.*?```", "", text, flags=re.DOTALL)
    return set(re.findall(r"[\w-]+", " ".join(re.findall(r"`([^`]+)`", prose))))


def read(name, section=None):
    text = (DOCS / name).read_text("utf-8")
    return text.partition(f"\n## {section}\n")[2].partition("\n## ")[0] if section else text


def rows(text):
    """Table rows that start with one name in code type, as {name: the other cells}."""
    found = re.findall(r"^\| `(\w+)` \|(.*)\|$", text, re.MULTILINE)
    return {name: [cell.strip() for cell in cells.split("|")] for name, cells in found}


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


@pytest.fixture(scope="module")
def demo():
    with tempoact.serve("demo", isolation="process") as runtime:
        yield runtime.address


@pytest.fixture
def client(demo):
    with tempoact.connect(demo) as client:
        yield client


@pytest.mark.parametrize("code", cases("python", [page for page in PAGES if page != BRIDGES_PAGE]))
def test_a_python_block_runs(code, demo, client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = code.replace(DEFAULT_ADDRESS, demo)
    if re.search(r"^(import|from) ", code, re.MULTILINE):
        Path("example.py").write_text(code, "utf-8")
        subprocess.run([sys.executable, "example.py"], stdin=subprocess.DEVNULL, check=True)
    else:
        picture = np.zeros((48, 64, 3), np.uint8)
        given = {"client": client, "session": client.open(), "picture": picture}
        exec(code, {"tempoact": tempoact, "np": np, **given})


def test_the_robot_of_the_bridges_page_reaches_its_server(openpi_python, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as vacant:
        port = str(vacant.getsockname()[1])
    server, robot = (code.replace("8000", port) for code in blocks(BRIDGES_PAGE, "python"))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", server], cwd=tmp_path, **pipes) as serving:
        assert serving.stdout.read(7) == b"Serving"
        subprocess.run([openpi_python, "-c", robot], cwd=tmp_path, check=True, timeout=60)
        serving.communicate(b"\n")
    assert serving.returncode == 0


@pytest.mark.parametrize("code", cases("toml"))
def test_a_toml_block_is_a_config_or_a_fleet(code, tmp_path):
    path = tmp_path / "server.toml"
    path.write_text(code, "utf-8")
    if code.startswith("[[robots]]"):
        assert len(read_fleet(path)) == code.count("[[robots]]")
    else:
        defaults = {} if "[models." in code else {"model": "any:Model"}
        assert load_config(path, defaults=defaults) != Config(model="any:Model")


def test_the_protocol_has_every_message_with_its_fields_and_choices():
    page = read("protocol.md")
    listed = {name: quoted(cells[0]) for name, cells in rows(page).items()}
    for kind in {Beat, Reset, Fault, *kinds_in(messages)} - {messages.Request}:
        fields = set(kind.__struct_fields__)
        shared = {"request"} if issubclass(kind, messages.Request) else set()
        assert listed.get(kind.__name__) == fields - shared, kind.__name__
    assert quoted(page) >= {"request", *get_args(messages.InputMode), *get_args(messages.Cause)}


def test_the_protocols_bytes_decode_as_it_says():
    (listing,) = blocks(DOCS / "protocol.md", "text")
    frames = [bytes.fromhex(re.sub("#.*", "", frame)) for frame in listing.split("\n\n")]
    message = messages.Input("s1", 1, 1, "step", pack({"x": np.float32([1, 2])}))
    assert Codec(kinds_in(messages)).decode(frames) == Packet(bytes(range(16)), 3, 2, message)


def test_the_sdk_page_has_every_error_code_close_reason_and_option():
    assert quoted(read("sdk.md", "Errors")) >= set(get_args(Code))
    assert set(rows(read("sdk.md", "Close reasons"))) == set(get_args(messages.CloseReason))
    for option in (messages.Delivery, messages.Encoding, messages.Priority):
        assert quoted(read("sdk.md", "Client")) >= set(get_args(option))


def test_the_sdk_page_has_every_public_name(client):
    session = client.open()
    chunk = session.step({"keys": ""})
    named = quoted(read("sdk.md"))
    for thing in (tempoact, tempoact.Runtime, client, session, chunk, chunk.timing):
        assert named >= public(thing)
    assert named >= public(tempoact.Frame(chunk, 0))
    assert public(tempoact.AsyncClient) == public(tempoact.Client)
    assert public(tempoact.AsyncSession) == public(tempoact.Session)


def test_the_sdk_page_has_every_key_of_the_status(client):
    client.open()
    status = client.status()
    keys = {*status, *status["model"], *status["workers"][0], *status["sessions"][0]}
    assert quoted(read("sdk.md", "The status document")) >= keys


@pytest.mark.parametrize(
    ("page", "kind"),
    [
        ("robots.md", ControlOptions),
        ("robots.md", Counters),
        ("robots.md", tempoact.Tick),
        ("web.md", WebOptions),
    ],
)
def test_a_page_has_every_field(page, kind):
    assert quoted(read(page)) >= {field.name for field in dataclasses.fields(kind)}


def test_the_models_page_has_every_member():
    assert quoted(read("models.md")) >= public(tempoact.Model)


def test_the_configuration_page_has_the_true_defaults():
    def parse(cell):
        text, _, unit = cell.strip("`").replace(",", "").partition(" ")
        value = {"none": None, "empty": {}}.get(text, parse_assignment(f"key={text}")["key"])
        return value * {"MiB": 2**20, "GiB": 2**30}[unit] if unit else value

    tables = read("configuration.md").partition("\n## The command line\n")[0]
    listed = rows(tables.partition("\n## ")[2])
    assert {key: parse(cells[0]) for key, cells in listed.items()} == vars(Config(model="required"))


def test_the_configuration_page_has_every_built_in_config():
    introduction = read("configuration.md").partition("\n## ")[0]
    listed = re.findall(r"^\| `([\w-]+)` \|", introduction, re.MULTILINE)
    assert set(listed) == {path.stem for path in BUILTIN_FOLDER.glob("*.toml")}


def test_the_symptoms_quote_real_messages():
    folders = ("actors", "kernels", "tempoact/runtime", "tempoact/sdk", "transport")
    files = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    source = "".join(path.read_text("utf-8") for path in [ROOT / "tempoact/errors.py", *files])
    symptoms = re.findall(r'^\| [^|"]*"([^"]+)"', read("troubleshooting.md"), re.MULTILINE)
    assert symptoms
    assert [text for text in symptoms if text not in source] == []


def test_the_configuration_page_has_every_command_and_option(capsys):
    def find_in_help(pattern, *command):
        with pytest.raises(SystemExit):
            main([*command, "--help"])
        return set(re.findall(pattern, capsys.readouterr().out, re.MULTILINE))

    named = quoted(read("configuration.md", "The command line"))
    commands = find_in_help(r"^    (\w+)")
    assert "serve" in commands
    for command in commands:
        assert named >= {command, *find_in_help(r"--[\w-]+", command)}


def test_the_map_of_the_code_names_paths_that_exist():
    text = (ROOT / "CONTRIBUTING.md").read_text("utf-8")
    paths = re.findall(r"`(\w+/[\w./-]+)`", text)
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []


@pytest.mark.parametrize("name", ["design.md", "zh/design.md"])
def test_the_design_page_has_the_lifecycle_of_the_code(name):
    page = read(name)
    listed = rows(page)
    for state in State:
        arrows = re.findall(r"`(\w+)` → `(\w+)`", listed[state.name][-1])
        assert {Event[event]: State[to] for event, to in arrows} == TRANSITIONS.get(state, {})
    first_cells = " ".join(re.findall(r"^\| (`[A-Z_`, ]+`) \|", page, re.MULTILINE))
    assert quoted(first_cells) == {each.name for each in (*State, *Event)}


@pytest.mark.parametrize("name", ["design.md", "zh/design.md"])
def test_the_design_page_has_the_workers_table(name):
    def words(member):
        return member.name.lower().replace("_", " ")

    listed = re.findall(r"^\| ([a-z]+) \|.*\| ([a-z ]+ → .*) \|$", read(name), re.MULTILINE)
    assert dict(listed) == {
        words(state): ", ".join(f"{words(event)} → {words(to)}" for event, to in arrows.items())
        for state, arrows in on_worker.TRANSITIONS.items()
    }


def test_the_map_of_the_hub_names_its_files_and_every_event():
    text = (ROOT / "CONTRIBUTING.md").read_text("utf-8")
    parts = dict(re.findall(r"^\| `([\w/]+\.py)` \|.*\|(.*)\|$", text, re.MULTILINE))
    assert [name for name in parts if not (ROOT / name).exists()] == []
    assert quoted(" ".join(parts.values())) == {event.name for event in Event}
