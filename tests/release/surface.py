"""Prints a line for each public name, argument, flag and config key of this Python's kvxferd."""

import argparse
import dataclasses
import inspect

import kvxferd
from kvxferd._cli import main
from kvxferd._daemon.config.keys import Config


def of_object(name, value):
    yield name
    if inspect.isfunction(value):
        for at, parameter in enumerate(inspect.signature(value).parameters.values()):
            place = "" if parameter.kind is parameter.KEYWORD_ONLY else f" at {at}"
            default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
            yield f"{name}({parameter.name}{default}{place})"
    elif inspect.isclass(value) or inspect.ismodule(value):
        for member in getattr(value, "__all__", dir(value)):
            if not member.startswith("_"):
                yield from of_object(f"{name}.{member}", getattr(value, member))


def of_parser(name, parser):
    for action in parser._actions:
        yield from (f"{name} {flag}" for flag in action.option_strings)
        if isinstance(action, argparse._SubParsersAction):
            for command, inner in action.choices.items():
                yield from of_parser(f"{name} {command}", inner)


def of_config(name, section):
    for field in dataclasses.fields(section):
        yield f"{name}.{field.name}"
        if dataclasses.is_dataclass(inner := getattr(section, field.name)):
            yield from of_config(f"{name}.{field.name}", inner)


if __name__ == "__main__":
    print(*of_object("kvxferd", kvxferd), sep="\n")
    print(*of_parser("kvxferd", main._parser()), *of_config("config", Config()), sep="\n")
