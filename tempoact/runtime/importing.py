"""Finding a model's or a policy's class by its name."""

import inspect
import os
import sys
import threading
from contextlib import suppress
from importlib import util
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path
from typing import Any
from unicodedata import normalize

from tempoact.actors.policies.builtin import BUILTIN
from tempoact.actors.policies.policy import Policy
from tempoact.checks.spelling import find_misspellings
from tempoact.config import Config
from tempoact.errors import Error, describe, require
from tempoact.kernels.identity import OPTIONS
from tempoact.kernels.model import Model

_BUILTIN_MODELS = {
    "abot-world": ("tempoact.kernels.abot.model", "AbotWorld"),
    "dreamx-world": ("tempoact.kernels.dreamx.model", "DreamXWorld"),
    "lerobot": ("tempoact.kernels.lerobot.model", "LeRobot"),
}

_importing = threading.local()
_import_lock = threading.RLock()


class _ReachedServe(BaseException):
    """A script that defines its model and then serves it has been run far enough."""


def stop_if_importing() -> None:
    """`serve` calls this, which is why a script needs no `__main__` guard."""
    if getattr(_importing, "active", False):
        raise _ReachedServe


def find_model_class(name: str) -> Any:
    if name in _BUILTIN_MODELS:
        module, attribute = _BUILTIN_MODELS[name]
        return getattr(require(module, "server"), attribute)
    if ":" not in name:
        known = ", ".join(_BUILTIN_MODELS)
        raise Error("bad_config", f"'model' must be {known} or module:Class, not {name!r}")
    return _find(name)


def name_model(table: dict[str, Any]) -> Model | type[Model] | None:
    """Put a class's or an instance's name in its place."""
    model = table.get("model")
    if not isinstance(model, Model | type):
        if callable(model):
            text = f"'model' is a {type(model).__name__}, which is no tempoact.Model"
            raise Error("bad_config", f"{text}: make one of a policy with tempoact.wrap")
        return None
    kind = model if isinstance(model, type) else type(model)
    table["model"] = f"{kind.__module__}:{kind.__qualname__}"
    return model


def importable_name(name: str, model: Model | type[Model] | None) -> str:
    """The name by which another process can find the model's class."""
    module, _, attribute = name.partition(":")
    script = getattr(sys.modules["__main__"], "__file__", None)
    if isinstance(model, Model):
        text = 'an instance cannot be passed to another process: name it, as "module:variable"'
        raise Error("bad_config", text)
    if "<locals>" in name or (module == "__main__" and not script):
        text = f"other processes cannot import {name}: define its class at the top of a file"
        raise Error("bad_config", text + ', and name it as "module:Class"')
    if module != "__main__":
        return name
    spec = sys.modules["__main__"].__spec__  # after python -m, which allows relative imports
    return f"{spec.name if spec and spec.parent else Path(str(script)).absolute()}:{attribute}"


def build_model(config: Config, factory: Any = None) -> Model:
    found = find_model_class(config.model) if factory is None else factory
    model = found if isinstance(found, Model) else _construct(found, config)
    if not isinstance(model, Model):
        raise Error("bad_config", f"{config.model} does not derive from tempoact.Model")
    vars(model)[OPTIONS] = {} if model is found else config.model_options
    return model


def _construct(factory: Any, config: Config) -> Any:
    if not callable(factory):
        raise Error("bad_config", f"{config.model} is no model, class or function")
    if inspect.isabstract(factory) and issubclass(factory, Model):
        missing = " or ".join(f"`{each}`" for each in sorted(factory.__abstractmethods__))
        texts = [f"{config.model} has no {missing}", *find_misspellings(factory)]
        raise Error("start_failed", "; ".join(texts))
    with suppress(ValueError):  # it has no signature
        signature = inspect.signature(factory, follow_wrapped=False)
        try:
            signature.bind_partial(**config.model_options)  # to name a misspelt option first
            signature.bind(**config.model_options)
        except TypeError as error:
            known = ", ".join(signature.parameters) or "none"
            text = f"model_options do not fit {config.model}: {error}. It takes {known}"
            raise Error("start_failed", text) from None
    return factory(**config.model_options)


def build_policy(name: str) -> Policy:
    policy: Policy = (BUILTIN.get(name) or _find(name))()
    return policy


def _find(name: str) -> Any:
    """`name` is module:Class, or path.py:Class."""
    where, _, attribute = name.rpartition(":")
    try:
        with _import_lock:
            found = _import(where)
        for part in normalize("NFKC", attribute).split("."):  # as Python reads identifiers
            found = getattr(found, part)
    except Exception as error:
        cause = describe(error, "bad_config")
        raise Error(cause.code, f"cannot load {name}: {cause.message}") from error
    return found


def _name_script(path: Path) -> str:
    """Its own name if an import of that leads to it, so that a model's spawned children find it."""
    imported = sys.modules.get(path.stem)
    spec = imported.__spec__ if imported else PathFinder.find_spec(path.stem)
    if spec and spec.origin and Path(spec.origin).resolve() == path.resolve():
        return path.stem
    return "_tempoact_script_" + str(path).replace(".", "_")


def _import(where: str) -> Any:
    is_path = where.endswith(".py") or os.sep in where
    name = _name_script(Path(where)) if is_path else where
    if name in sys.modules:
        return sys.modules[name]
    loader = SourceFileLoader(name, where)  # a script's name need not end in .py
    spec = (
        util.spec_from_file_location(name, where, loader=loader)
        if is_path
        else util.find_spec(name)
    )
    if spec is None or spec.loader is None:
        raise ModuleNotFoundError(f"no module named {where!r}")
    if name in sys.modules:  # its package has imported it
        return sys.modules[name]
    # By hand, because an import that is cut short would discard the module.
    module = sys.modules[name] = util.module_from_spec(spec)
    was_active, _importing.active = getattr(_importing, "active", False), True
    try:
        spec.loader.exec_module(module)
    except _ReachedServe:
        pass
    except BaseException:
        del sys.modules[name]
        raise
    finally:
        _importing.active = was_active
    package, _, own_name = name.rpartition(".")
    if package in sys.modules:
        setattr(sys.modules[package], own_name, module)
    return module
