"""Every code block of the pages is run or checked, and every link resolves.

CONTRIBUTING.md says what a block may assume.
"""

import json
import re
import runpy
import shlex
import socket
import subprocess
import sys
from importlib.metadata import metadata
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
from manual import BLOCKS, DOCS, PAGES, ROOT, Block, blocks_for, prose
from markdown.extensions.toc import slugify_unicode

import tempoact
from tempoact import cli
from tempoact.actors.hub.core.states import TRANSITIONS, Event, State
from tempoact.actors.messages import client as messages
from tempoact.actors.messages import kinds_in
from tempoact.actors.worker import lifecycle as on_worker
from tempoact.bench.planning import read_fleet
from tempoact.bench.traces.reader import read_trace
from tempoact.cli.arguments import DEFAULT_ADDRESS, read_overrides
from tempoact.config import Config, load_config
from tempoact.transport.wire.codec import Beat, Codec, Fault, Packet, Reset
from tempoact.transport.wire.payload import pack

CHECKED_HERE = ("python", "toml", "json", "csv", "sh", "text")
# Their options are not ours, so only the shell's syntax and the paths that they name are checked.
OTHER_PROGRAMS = (
    "apt-get|build/pendulum|cd|cmake|cp|createdb|curl|export|git|helm|kill|kubectl|lerobot-rollout"
    "|chmod|createuser|mkdir|podman|prometheus|pytest|sbatch|scp|source|systemctl|venv"
)
FOLDERS = (
    "actors bench clients configs deploy docs examples kernels tempoact tests training transport"
)
REPOSITORY_PATH = rf"(?:{FOLDERS.replace(' ', '|')})/[\w./-]*"
PARSE_EACH = """
import argparse, json, runpy, sys
parse = argparse.ArgumentParser.parse_args
argparse.ArgumentParser.parse_args = lambda *given: (parse(*given), sys.exit())
for name, *sys.argv[1:] in json.load(sys.stdin):
    try:
        runpy.run_module(name, run_name="__main__", alter_sys=True)
    except SystemExit as exit:
        assert not exit.code, name
    else:
        sys.exit(f"{name} parses no arguments")
"""

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def plain(*languages):
    return [block for block in BLOCKS if block.language in languages and not block.note]


def each(blocks):
    return pytest.mark.parametrize("block", blocks, ids=str)


def quoted(text):
    """The words that the text has in code type."""
    prose = re.sub(r"```.*?```", "", text, flags=re.DOTALL)
    return set(re.findall(r"[\w-]+", " ".join(re.findall(r"`([^`]+)`", prose))))


def read(name):
    return (DOCS / name).read_text("utf-8")


def rows(text):
    """Table rows that start with one name in code type, as {name: the other cells}."""
    found = re.findall(r"^\| `(\w+)` \|(.*)\|$", text, re.MULTILINE)
    return {name: [cell.strip() for cell in cells.split("|")] for name, cells in found}


def commands(block):
    """The words of each command of a shell block, without its variables and redirections."""
    for line in block.code.replace("\\\n", " ").splitlines():
        words = shlex.shlex(line, posix=True, punctuation_chars=True)
        words.whitespace_split = True
        text = re.sub(r"\0\d?\0?[<>]+\0[^\0]+", "", "\0" + "\0".join(words))
        for command in re.split(r"\0[();&|]+(?![^\0])", text):
            command = re.sub(r"^(\0sudo|\0\w+=[^\0]*)*\0?(\.venv/bin/)?", "", command)
            command = re.sub(r"^(python3?|torchrun)\0(.*\0)?-m\0", "", command)
            if command:
                yield command.split("\0")


@pytest.fixture(scope="module")
def demo():
    with tempoact.serve("demo", isolation="process") as runtime:
        yield runtime.address


@pytest.fixture
def client(demo):
    with tempoact.connect(demo) as client:
        yield client


@pytest.fixture
def folder(block, tmp_path, monkeypatch):
    """The working folder, with the files that the block's page shows."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setattr(sys, "path", list(sys.path))  # which a command adds to
    for other in BLOCKS:
        if other.page == block.page and other.file_name:
            Path(other.file_name).write_text(other.code, "utf-8")
    return tmp_path


@every_page
def test_no_block_goes_untested(page):
    assert "```" not in prose(page)
    for block in (block for block in BLOCKS if block.page == page):
        kind, _, path = block.note.rpartition(" ")
        if kind == "tested by":
            assert f'blocks_for(__file__, "{block.language}")' in (ROOT / path).read_text("utf-8")
        elif kind == "from":
            source = iter((ROOT / path).read_text("utf-8").splitlines())
            for line in filter(None, map(str.strip, block.code.splitlines())):
                is_quoted = line.strip("#/ ") == "..." or any(line in each for each in source)
                assert is_quoted, f"{block}: {path} does not go on with {line!r}"
        elif block.note == "output":
            assert BLOCKS[BLOCKS.index(block) - 1] in plain("python"), block
        else:
            assert block in plain(*CHECKED_HERE), f"{block}: no test covers it"


@each(plain("python"))
def test_a_python_block_runs(block, folder, demo, client, capfd):
    code = block.code.replace(DEFAULT_ADDRESS, demo)
    if re.search(r"^(import|from) ", code, re.MULTILINE):
        script = Path(block.file_name or "example.py")
        script.write_text(code, "utf-8")
        subprocess.run([sys.executable, script], stdin=subprocess.DEVNULL, check=True)
    else:
        picture = np.zeros((48, 64, 3), np.uint8)
        given = {"client": client, "session": client.open(), "picture": picture}
        exec(code, {"tempoact": tempoact, "np": np, **given})
    for after in BLOCKS[BLOCKS.index(block) + 1 :][:1]:
        if after.note == "output":
            expected = ".*".join(map(re.escape, after.code.split("...")))
            printed = capfd.readouterr().out
            assert re.fullmatch(expected, printed, re.DOTALL), printed


def test_the_openpi_robot_reaches_its_server(openpi_python, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as vacant:
        port = str(vacant.getsockname()[1])
    server, robot = (code.replace("8000", port) for code in blocks_for(__file__, "python"))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", server], cwd=tmp_path, **pipes) as serving:
        assert serving.stdout.read(7) == b"Serving"
        subprocess.run([openpi_python, "-c", robot], cwd=tmp_path, check=True, timeout=60)
        serving.communicate(b"\n")
    assert serving.returncode == 0


@each(plain("toml", "json", "csv"))
def test_a_block_of_data_loads(block, folder):
    path = folder / f"block.{block.language}"
    path.write_text(block.code, "utf-8")
    if block.language == "csv":
        read_trace(path)
    elif block.language == "json":
        json.loads("[" + re.sub(r"\}\n\{", "},{", block.code) + "]")  # a log has one on each line
    elif "[[robots]]" in block.code:
        assert len(read_fleet(path)) == block.code.count("[[robots]]")
    else:
        defaults = {} if "[models." in block.code else {"model": "any:Model"}
        assert load_config(path, defaults=defaults) != Config(model="any:Model")


def test_every_command_of_a_shell_block_is_found():
    code = """# a comment
(cd examples && A=1 sudo tempoact serve \\
    --set 'k=a b' 2> log) &  # another
torchrun --nproc-per-node 8 -m tempoact worker | .venv/bin/python -P -m tempoact.sim.chaos
"""
    assert list(commands(Block(ROOT, 1, "", "sh", code))) == [
        ["cd", "examples"],
        ["tempoact", "serve", "--set", "k=a b"],
        ["tempoact", "worker"],
        ["tempoact.sim.chaos"],
    ]


@each(plain("sh"))
def test_a_shell_block_has_real_commands(block, folder, demo):
    subprocess.run(["bash", "-n"], input=block.code, text=True, check=True)
    makefile = (ROOT / "Makefile").read_text("utf-8")
    for program, *words in commands(block):
        paths = re.findall(rf"(?:^|[ =])({REPOSITORY_PATH})", " ".join([program, *words]))
        assert [path for path in paths if not (ROOT / path).exists()] == []
        if program == "tempoact":
            try_command(words, demo)
        elif program == "make":
            for word in words:
                name, is_variable, _ = word.partition("=")
                assert re.search(rf"(?m)^{name}{' [?]=' if is_variable else ':'}", makefile), word
        elif program == "pip":
            extras = re.findall(r"(?:\.|tempoact)\[(.*?)\]", " ".join(words))
            provided = metadata("tempoact").get_all("Provides-Extra")
            assert set(re.findall(r"\w+", " ".join(extras))) <= set(provided)
        elif program in ("python", "python3"):
            assert paths or Path(words[0]).exists(), f"the page does not show {words[0]}"
        else:
            assert re.fullmatch(rf"{OTHER_PROGRAMS}|tempoact\.[\w.]+", program)


def try_command(words, address):
    """Parse it and load its config. Run it too, if that needs no other host and little time."""
    options = vars(parsed := cli.build_parser().parse_args(words))
    source = options.get("config") or options.get("named_config")
    if "set" in options:
        is_unseen = source and source.endswith(".toml") and not Path(source).exists()
        source = None if is_unseen else source
        overrides = read_overrides(parsed)
        load_config(source, overrides if source else {"model": "any:Model"} | overrides)
    if words[0] == "keygen":
        assert cli.main(words) == 0
    elif words[0] in ("status", "sessions") and set(words[1:]) <= {"--json", DEFAULT_ADDRESS}:
        assert cli.main([words[0], address, *{"--json"}.intersection(words)]) == 0
    elif words[0] == "check":
        module = (parsed.name or parsed.model or "").partition(":")[0]
        if Path(f"{module}.py").exists():
            subprocess.run([sys.executable, "-P", "-m", "tempoact", *words], check=True)


def test_the_scripts_take_the_options_that_the_pages_give_them():
    shown = [each for block in plain("sh") for each in commands(block) if "tempoact." in each[0]]
    text = "".join(page.read_text("utf-8") for page in [ROOT / "Makefile", *PAGES])
    named = set(re.findall(r"(?:-m|\(RUN\)+) (tempoact\.[\w.]*\w)", text))
    assert "tempoact.bench.checks.gpu.gpu_check" in named
    calls = json.dumps(shown + [[name, "--help"] for name in named])
    subprocess.run([sys.executable, "-P", "-c", PARSE_EACH], input=calls, text=True, check=True)


def resolves(folder, link):
    name, _, anchor = link.partition("#")
    target = folder / name
    if not (anchor and target.is_file()):
        return target.exists()
    headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
    return anchor in [slugify_unicode(heading, "-") for heading in headings]


@every_page
def test_the_links_and_paths_of_a_page_resolve(page):
    text = prose(page)
    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", re.sub(r"`[^`]*`", "", text))
    links = [page.name + link if link.startswith("#") else link for link in links]
    assert [link for link in links if not resolves(page.parent, link)] == []
    paths = re.findall(rf"`({REPOSITORY_PATH})`", text)
    assert [
        path for path in paths if not (resolves(ROOT, path) or resolves(page.parent, path))
    ] == []


def test_the_pages_that_the_source_names_exist():
    files = [path for folder in FOLDERS.split() for path in (ROOT / folder).rglob("*")]
    named = {
        (str(path.relative_to(ROOT)), link)
        for path in [*files, ROOT / "Makefile"]
        if path.is_file() and path.suffix not in (".pyc", ".safetensors")
        for link in re.findall(r"(?<![\w/])docs/[\w/-]+\.md(?:#[\w-]+)?", path.read_text("latin-1"))
    }
    assert named
    assert sorted(each for each in named if not resolves(ROOT, each[1])) == []


def test_the_generated_pages_are_fresh_and_have_all_that_is_public():
    generator = runpy.run_path(DOCS / "reference/generate.py")
    pages = {page: page.read_text("utf-8") for page in generator["PAGES"]}
    for page, text in pages.items():
        assert text == generator["render"](page), "run docs/reference/generate.py"
    reports = json.loads((ROOT / "tests/contract/surface.json").read_text("utf-8"))["reports"]
    assert quoted("".join(pages.values())) >= {key for keys in reports.values() for key in keys}


def test_the_generator_refuses_what_has_no_description(monkeypatch):
    generator = runpy.run_path(DOCS / "reference/generate.py")
    with pytest.raises(LookupError, match="second has no description"):
        generator["commented"]('    # The first.\n    "first",\n    "second",\n')
    monkeypatch.setattr(tempoact.Client.drain, "__doc__", "Empty a worker.")
    with pytest.raises(LookupError, match=r"Client\.drain does not describe undo"):
        generator["render"](DOCS / "reference/python.md")


def test_the_protocol_has_every_message_with_its_fields_and_choices():
    page = read("reference/protocol.md")
    listed = {name: quoted(cells[0]) for name, cells in rows(page).items()}
    for kind in {Beat, Reset, Fault, *kinds_in(messages)} - {messages.Request}:
        fields = set(kind.__struct_fields__)
        shared = {"request"} if issubclass(kind, messages.Request) else set()
        assert listed.get(kind.__name__) == fields - shared, kind.__name__
    assert quoted(page) >= {"request", *get_args(messages.InputMode), *get_args(messages.Cause)}


def test_the_protocols_bytes_decode_as_it_says():
    (listing,) = (block.code for block in plain("text") if block.page.name == "protocol.md")
    frames = [bytes.fromhex(re.sub("#.*", "", frame)) for frame in listing.split("\n\n")]
    message = messages.Input("s1", 1, 1, "step", pack({"x": np.float32([1, 2])}))
    assert Codec(kinds_in(messages)).decode(frames) == Packet(bytes(range(16)), 3, 2, message)


def test_the_symptoms_quote_real_messages():
    folders = ("actors", "kernels", "tempoact", "transport")
    files = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    source = "".join(path.read_text("utf-8") for path in files)
    table = read("monitoring.md").partition("\n## Symptoms\n")[2]
    symptoms = re.findall(r'^\| [^|"]*"([^"]+)"', table, re.MULTILINE)
    assert symptoms
    assert [text for text in symptoms if text not in source] == []


def test_the_reference_has_the_lifecycle_of_the_code():
    page = read("reference/server.md")
    listed = rows(page)
    for state in State:
        arrows = re.findall(r"`(\w+)` → `(\w+)`", listed[state.name][-1])
        assert {Event[event]: State[to] for event, to in arrows} == TRANSITIONS.get(state, {})
    first_cells = " ".join(re.findall(r"^\| (`[A-Z_`, ]+`) \|", page, re.MULTILINE))
    assert quoted(first_cells) == {each.name for each in (*State, *Event)}


def test_the_reference_has_the_workers_table():
    def words(member):
        return member.name.lower().replace("_", " ")

    page = read("reference/server.md")
    listed = re.findall(r"^\| ([a-z]+) \|.*\| ([a-z ]+ → .*) \|$", page, re.MULTILINE)
    assert dict(listed) == {
        words(state): ", ".join(f"{words(event)} → {words(to)}" for event, to in arrows.items())
        for state, arrows in on_worker.TRANSITIONS.items()
    }


def test_the_map_of_the_hub_names_its_files_and_every_event():
    text = (ROOT / "CONTRIBUTING.md").read_text("utf-8")
    parts = dict(re.findall(r"^\| `([\w/]+\.py)` \|.*\|(.*)\|$", text, re.MULTILINE))
    assert [name for name in parts if not (ROOT / name).exists()] == []
    assert quoted(" ".join(parts.values())) == {event.name for event in Event}
