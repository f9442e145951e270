"""Which tests are device tests: those that take a device's fixture."""

import ast
import importlib.machinery
import os
import sys
from pathlib import Path

FIXTURES = ("device", "late_device", "torch_device")


def has_library(library: str, site: Path | None = None) -> bool:
    """For the direct path. Mooncake's tests also need root, for a private network."""
    found = importlib.machinery.PathFinder.find_spec(library, [*sys.path, str(site or "")])
    return found is not None and (library != "mooncake" or os.geteuid() == 0)


def files(folder: Path) -> list[Path]:
    """By their text, since other files import packages that the host lacks."""
    paths = sorted(folder.rglob("test_*.py"))
    engines = {folder / "serving", folder / "sglang_serving"}
    return [path for path in paths if engines.isdisjoint(path.parents) and takes_a_device(path)]


def takes_a_device(path: Path) -> bool:
    return any(
        argument.arg in FIXTURES
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.FunctionDef)
        and (node.name.startswith("test") or node.decorator_list)
        for argument in node.args.args
    )
