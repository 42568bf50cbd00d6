"""Writes the reference pages that the code describes, below the mark in each.

A description is a docstring, the comment above a key or a choice, an argument's help or a metric's.
One that is missing is an error.
"""

import ast
import dataclasses
import inspect
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, get_type_hints

import msgspec.inspect

import tempoact
from tempoact import cli, config, errors
from tempoact.actors.hub import status
from tempoact.actors.hub.traffic.lateness import Lateness
from tempoact.actors.messages import client
from tempoact.bridges import groot, openpi, options
from tempoact.bridges.lerobot.contract import LeRobotOptions
from tempoact.bridges.web import access
from tempoact.runtime import metrics
from tempoact.sdk.control import buffer, plan
from tempoact.sdk.control.options import ControlOptions
from tempoact.sdk.recording import reading

FOLDER = Path(__file__).parent
MARK = "<!-- generate.py writes the rest of this page from the code. -->\n"
NAV = (FOLDER.parents[1] / "mkdocs.yml").read_text("utf-8")
TITLES = {page: title for title, page in re.findall(r"- (.+): (\S+\.md)", NAV)}

# A public name that no subject lists is an error.
SUBJECTS = {
    "Serving": "serve Runtime check",
    "Sessions": "connect Client Session Chunk Frame Timing Video write_mp4 Error",
    "Vectors": "Vector VectorChunk",
    "Robots": "wrap ControlLoop ControlOptions Tick Counters ActionChunk LoopTiming",
    "Recordings": "read_recording Recording RecordedTick RecordedChunk RecordedStep",
    "Models": "Model Final Pause Form Controls GraphRunner",
    "asyncio": "connect_async AsyncClient AsyncSession AsyncVector AsyncControlLoop",
}
# Each key of the config begins a run of keys under this heading.
HEADINGS = {
    "model": "Model and workers",
    "policy": "Scheduling",
    "memory_bytes": "Capacity",
    "bind": "Network",
    "lease_s": "Failures and recovery",
    "store": "The store",
    "dispatch_log": "Monitoring and bridges",
    "workers": "Model and workers",
    "max_sessions": "Capacity",
    "max_message_bytes": "Network",
    "store_bytes": "The store",
}


def described(name: str, text: str | None) -> str:
    """The text, with its mentions of pages as links."""
    if not text:
        raise LookupError(f"{name} has no description")

    def link(found: re.Match[str]) -> str:
        page, anchor = found.groups("")
        title = anchor[1:].replace("-", " ") if "/" in page and anchor else TITLES[page]
        return f"[{title}]({os.path.relpath(page, 'reference')}{anchor})"

    return re.sub(r"docs/([\w/]+\.md)(#[\w-]+)?", link, inspect.cleandoc(text))


def table(headings: str, rows: Iterable[Sequence[str]]) -> str:
    first = headings.split("|")
    cells = (
        [" ".join(cell.split()) for cell in row] for row in (first, ["---"] * len(first), *rows)
    )
    return "\n".join(f"| {' | '.join(row)} |" for row in cells)


def commented(source: str) -> list[tuple[str, str]]:
    """The outermost keys or choices in this source, each with the comment above it."""
    found = re.findall(r'^((?: +#.*\n)*)( +)"(\w+)"[:,]', source, re.MULTILINE)
    return [
        (f"`{key}`", described(key, re.sub(r" +# ", "", comment)))
        for comment, indent, key in found
        if indent == found[0][1]
    ]


def choices(module: Any, name: str) -> list[tuple[str, str]]:
    return commented(inspect.getsource(module).partition(f"\n{name} = ")[2].partition("\n]")[0])


@cache
def members(kind: type) -> dict[str, tuple[type, str | None]]:
    """Each public member, with the class that defines it and its docstring."""
    found: dict[str, tuple[type, str | None]] = {}
    for base in (each for each in kind.__mro__ if each.__module__.startswith("tempoact")):
        body = ast.parse(inspect.getsource(base)).body[0].body
        start = [each.body for each in body if getattr(each, "name", "") == "__init__"]
        for node, after in itertools.pairwise([*itertools.chain(*start, body), None]):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                found.setdefault(node.name, (base, ast.get_docstring(node)))
            elif isinstance(node, ast.Assign | ast.AnnAssign):
                name = ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
                is_declared = name.removeprefix("self.") in inspect.get_annotations(base)
                if node in body or (name.startswith("self.") and not is_declared):
                    text = getattr(after.value, "value", 0) if isinstance(after, ast.Expr) else None
                    text = text if isinstance(text, str) else None
                    found.setdefault(name.removeprefix("self."), (base, text))
    return {name: each for name, each in found.items() if re.fullmatch(r"[a-z]\w*", name)}


def shown(name: str, value: Any, is_toml: bool) -> str:
    if is_toml and (value is None or value in ("", [], {})):
        return "none"
    if name.endswith("bytes") and value and not value % 2**20:
        return f"{value >> 20} MiB" if value % 2**30 else f"{value >> 30} GiB"
    text = f"{value:_.12g}" if type(value) is float else repr(value).replace("'", '"')
    return f"`{text.lower() if is_toml and type(value) is bool else text}`"


def allowed(hint: Any) -> str:
    """What its annotation asks of a value, unless that is only to be positive."""
    kind = msgspec.inspect.type_info(hint)
    kind = getattr(kind, "types", [kind])[0]
    signs = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}
    bounds = [
        f"{sign} {at:,g}" for x, sign in signs.items() if (at := getattr(kind, x, None)) is not None
    ]
    values = [f'`"{value}"`' for value in getattr(kind, "values", ())]
    return "" if bounds == ["> 0"] else ", ".join(values or bounds)


def keys(kind: type, names: Iterable[str], is_toml: bool = True) -> str:
    hints, rows = get_type_hints(kind, include_extras=True), []
    fields = {field.name: field for field in dataclasses.fields(kind)}
    for name in filter(fields.__contains__, names):
        make, value = fields[name].default_factory, fields[name].default
        value = make() if callable(make) else value
        default = "required" if value is dataclasses.MISSING else shown(name, value, is_toml)
        default = "its own" if kind is options.Options and name == "bind" else default
        text = described(name, members(kind)[name][1])
        rows.append((f"`{name}`", default, allowed(hints[name]), text))
    return table("Key|Default|Allowed|Meaning", rows)


def function(name: str, given: Any) -> str:
    signature = inspect.signature(given)
    bare = [
        x.replace(annotation=x.empty) for x in signature.parameters.values() if x.name != "self"
    ]
    text = described(name, given.__doc__)
    for each in bare:
        if (
            each.kind is each.KEYWORD_ONLY
            and each.name != "timeout"
            and f"`{each.name}" not in text
        ):
            raise LookupError(f"{name} does not describe {each.name}")
    call = str(inspect.Signature(bare)).replace("'", '"')
    return f"**`{name}{call}`**\n\n{text}"


def klass(kind: type, explained: dict[tuple[type, str], str]) -> Iterator[str]:
    """A member that several classes inherit is `explained` under the first of them."""
    name, rows, methods, inherited = kind.__name__, [], [], defaultdict(list)
    yield described(name, ast.get_docstring(ast.parse(inspect.getsource(kind)).body[0]))
    if kind is ControlOptions:
        yield keys(kind, members(kind), is_toml=False)
        return
    if name.startswith("Async"):
        twin = members(getattr(tempoact, name.removeprefix("Async")))
        assert twin.keys() == members(kind).keys(), f"{name} differs from its blocking twin"
        awaited = [x for x in twin if inspect.iscoroutinefunction(getattr(kind, x, None))]
        yield f"It has the same members. Await {', '.join(f'`{x}`' for x in awaited)}."
        return
    for member, (base, text) in members(kind).items():
        value = getattr(kind, member, None)
        if (home := explained.setdefault((base, member), name)) != name:
            inherited[home].append(f"`{member}`")
        elif inspect.isfunction(value):
            methods.append(function(f"{name}.{member}", value))
        else:
            default = [shown(member, value, is_toml=False)] * (kind is tempoact.Model)
            rows.append((f"`{member}`", *default, described(f"{name}.{member}", text)))
    yield from methods
    if rows:
        yield table(f"Attribute|{'Default|' * (kind is tempoact.Model)}Meaning", rows)
    for home, names in inherited.items():
        yield f"It also has these members of [`{home}`](#{home.lower()}): {', '.join(names)}."


def python_page() -> Iterator[str]:
    public = {name: getattr(tempoact, name) for name in dir(tempoact) if name != "__version__"}
    if unlisted := public.keys() - set(" ".join(SUBJECTS.values()).split()):
        raise LookupError(f"SUBJECTS lacks {unlisted}")
    known = vars(reading) | vars(plan) | {"ControlOptions": ControlOptions} | vars(buffer) | public
    titles = {"ControlOptions": "Control options", "Counters": "Control counters"}
    explained: dict[tuple[type, str], str] = {}
    for subject, names in SUBJECTS.items():
        yield f"## {subject}"
        for name in names.split():
            yield f"### {titles.get(name, name)}"
            each = known[name]
            yield from klass(each, explained) if inspect.isclass(each) else [function(name, each)]


def configuration_page() -> Iterator[str]:
    groups: dict[str, list[str]] = {heading: [] for heading in HEADINGS.values()}
    heading = ""
    for name in filter(vars(config.Config()).__contains__, members(config.Config)):
        groups[heading := HEADINGS.get(name, heading)].append(name)
    for heading, names in groups.items():
        yield from (f"## {heading}", keys(config.Config, names))
    yield "## Keys for the whole hub"
    hub_wide = ", ".join(f"`{key}`" for key in config._HUB_WIDE)
    yield f"With several `models`, these keys cannot be set for one of them: {hub_wide}."
    for heading, kind in {
        "web": access.Options,
        "Robot bridges": options.Options,
        "openpi": openpi.OpenpiOptions,
        "groot": groot.GrootOptions,
        "lerobot": LeRobotOptions,
    }.items():
        own = inspect.get_annotations(kind)
        yield from (f"## {heading}", described(heading, kind.__doc__), keys(kind, own))
    rows = []
    for name in config.builtin_names():
        lines = (config.BUILTIN_FOLDER / f"{name}.toml").read_text("utf-8").splitlines()
        comment = itertools.takewhile(lambda line: line.startswith("#"), lines)
        rows.append((f"`{name}`", described(name, " ".join(line[2:] for line in comment))))
    yield from ("## Built-in configs", table("Name|What it is", rows))


def commands_page() -> Iterator[str]:
    parsers: Any = cli.build_parser()._actions[-1].choices
    for name, parser in parsers.items():
        usage, rows = ["tempoact", name], []
        for action in parser._actions[1:]:
            value = action.metavar or action.dest.upper()
            value = {0: "", "?": f"[{value}]", "+": f"{value}..."}.get(action.nargs, value)
            words = " ".join([*action.option_strings, value]).strip()
            usage += [words] * (action.required or not action.option_strings)
            text = described(f"{name} {words}", action.help) % vars(action)
            listed = ", ".join(f"`{choice}`" for choice in action.choices or ())
            text += f". The choices are {listed}" if listed else ""
            rows.append((f"`{words}`", f"{text[0].upper()}{text[1:]}."))
        yield from (f"## {name}", f"**`{' '.join(usage)}`**", described(name, parser.description))
        yield table("Argument|Meaning", rows)


def errors_page() -> Iterator[str]:
    yield from ("## Error codes", table("Code|Cause", choices(errors, "Code")))
    yield from ("## Close reasons", table("Reason|Why it ended", choices(client, "CloseReason")))


def metrics_page() -> Iterator[str]:
    worker: Any = defaultdict(int, id="", state="ready")
    models = {"": {"demand_workers": 0, "versions": []}}
    sample = {"models": models, "workers": [worker], "sessions": [], "counters": {}}
    rows = []
    for family in metrics.Metrics(lambda: sample).registry.collect():
        labels: dict[str, dict[str, None]] = defaultdict(dict)
        for label, value in (pair for each in family.samples for pair in each.labels.items()):
            labels[label] |= {value: None} if value else {}
        labels.pop("le", None)
        listed = [
            f"`{k}`" + f": {', '.join(values)}" * bool(values) for k, values in labels.items()
        ]
        name = family.name + "_total" * (family.type == "counter")
        rows.append(
            (f"`{name}`", family.type, "; ".join(listed), described(name, family.documentation))
        )
    yield from ("## Metrics", table("Metric|Type|Labels|What it measures", sorted(rows)))
    for heading, source in {
        "## The status document": status.describe_server,
        "### Each of `models`": status._describe_pool,
        "### Each of `workers`": status._describe_worker,
        "### Each of `sessions`": status._describe_session,
        "### Each of `late_chunks`": Lateness._describe,
    }.items():
        yield from (heading, table("Key|Value", commented(inspect.getsource(source))))
    counted = {key: f"`tempoact_{name}_total`" for key, (name, _) in metrics._HUB_COUNTERS.items()}
    for name, (_, label, outcomes) in metrics._HUB_OUTCOMES.items():
        counted |= {v: f'`tempoact_{name}_total{{{label}="{k}"}}`' for k, v in outcomes.items()}
    counted["deadline_misses"] = "`tempoact_deadline_misses_total`, over all workers"
    rows = [(f"`{key}`", counted[key]) for key in sorted(counted)]
    yield from ("### The `counters`", table("Key|It counts the same as", rows))


PAGES = {
    FOLDER / f"{write.__name__.removesuffix('_page')}.md": write
    for write in (python_page, configuration_page, commands_page, errors_page, metrics_page)
}


def render(page: Path) -> str:
    introduction = page.read_text("utf-8").partition(MARK)[0]
    return f"{introduction}{MARK}\n" + "\n\n".join(PAGES[page]()) + "\n"


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(render(page), "utf-8")
