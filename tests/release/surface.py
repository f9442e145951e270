"""Prints a line for each public name, argument, flag and config key of this Python's kvxferd.

It takes a daemon's socket, and a folder with torch and transformers, which the release lacks.
"""

import argparse
import ast
import dataclasses
import importlib
import inspect
import re
import sys
from pathlib import Path

import kvxferd
from kvxferd._cli import main

try:
    from kvxferd._daemon.config.keys import Config
except ModuleNotFoundError:
    from kvxferd._daemon.config import Config  # where the release has it

MODULES = ("kvxferd", "kvxferd.gate", "kvxferd.ops", "kvxferd.engines.transformers")
PROTOCOLS = ("__call__", "__enter__", "__exit__", "__getitem__", "__iter__", "__len__", "__bool__")
# Only the package makes these, so their constructors are private.
RETURNED = {"Cache", "Engine", "Send", "Step", "Transfer"}


def of_module(name):
    module = importlib.import_module(name)
    for member in module.__all__:
        yield f"{name}.{member}"
        if inspect.isclass(value := getattr(module, member)):
            yield from of_class(f"{name}.{member}", value)
        elif callable(value):
            yield from of_function(f"{name}.{member}", value)


def of_class(name, kind):
    for base in kind.__mro__:
        if base.__module__ == "builtins" or getattr(kvxferd, base.__name__, None) is base:
            yield f"{name} is a {base.__name__}"
    if kind.__name__ not in RETURNED:
        yield from of_function(name, kind.__init__)
    if kind.__eq__ is not object.__eq__:
        yield f"{name} compares by value"
    if kind.__hash__:
        yield f"{name} is hashable"
    for member in dir(kind):
        if not member.startswith("_") or member in PROTOCOLS:
            yield f"{name}.{member}"
            value = inspect.getattr_static(kind, member)
            if getattr(value, "fset", None):
                yield f"{name}.{member} can be set"
            if inspect.isroutine(value := getattr(kind, member)) and member not in PROTOCOLS:
                yield from of_function(f"{name}.{member}", value)


def of_function(name, function):
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # it is native, and pybind11 writes the signature in its docstring
        signature = (function.__doc__ or "").partition("\n")[0]
        for at, parameter in enumerate(re.findall(r"\bself\b|\w+(?=: )", signature)):
            yield f"{name}({parameter} at {at})"
        return
    for at, parameter in enumerate(parameters):
        place = "" if parameter.kind is parameter.KEYWORD_ONLY else f" at {at}"
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        yield f"{name}({parameter.name}{default}{place})"
    yield f"{name} requires {sorted(p.name for p in parameters if p.default is p.empty)}"


def of_instances(socket):
    """An attribute that a constructor sets is not in its class."""
    with kvxferd.connect(socket, model="surface") as engine:
        layout = kvxferd.Layout.attention(layers=1, kv_heads=1, head_dim=8)
        cache = engine.allocate(layout, 2)
        with engine.step([]) as step:
            pass
        instances = {
            "Engine": engine,
            "Layout": layout,
            "Rank": kvxferd.Rank(),
            "Cache": cache,
            "Send": engine.send("sent", blocks=[0], tokens=1),
            "Transfer": engine.receive("received", source=engine.address, blocks=[1], tokens=1),
            "Step": step,
            "TransferError": kvxferd.TransferError("timeout", ""),
        }
        for name, instance in instances.items():
            assert isinstance(instance, getattr(kvxferd, name)), name
            yield from (f"kvxferd.{name}.{m}" for m in dir(instance) if not m.startswith("_"))


def of_connector():
    """By the source, since it cannot be imported without vLLM."""
    for path in (Path(kvxferd.__file__).parent / "engines").rglob("*.py"):
        for node in ast.parse(path.read_text()).body:
            name = getattr(node, "name", None)
            if name == "KvxferdConnector":
                yield f"connector in {path.name}"
            elif name == "Options":
                options = (each for each in node.body if isinstance(each, ast.AnnAssign))
                yield from (f"connector option {option.target.id}" for option in options)


def of_parser(name, parser):
    for action in parser._actions:
        for flag in action.option_strings:
            yield f"{name} {flag}"
            yield f"{name} {flag}: default {action.default!r}, required {action.required}"
            yield from (f"{name} {flag} {choice}" for choice in action.choices or ())
        if isinstance(action, argparse._SubParsersAction):
            for command, inner in action.choices.items():
                yield from of_parser(f"{name} {command}", inner)


def of_config(name, section):
    for field in dataclasses.fields(section):
        yield (key := f"{name}.{field.name}")
        if dataclasses.is_dataclass(value := getattr(section, field.name)):
            yield from of_config(key, value)
            continue
        yield f"{key}: default {value!r}"
        yield from (f"{key}: {word}" for word in field.metadata["kind"].schema.get("enum", ()))
        if field.metadata["live"]:
            yield f"{key} can be reloaded"


if __name__ == "__main__":
    sys.path.append(sys.argv[2])
    for module in MODULES:
        print(*of_module(module), sep="\n")
    print(*of_instances(sys.argv[1]), *of_connector(), sep="\n")
    print(*of_parser("kvxferd", main._parser()), *of_config("config", Config()), sep="\n")
