"""Fails if native files include each other in a cycle, or a folder includes a later one."""

import graphlib
import re
import sys
from pathlib import Path

NATIVE = Path(__file__).parents[1] / "native"
# A folder may include itself and those before it.
LAYERS = [
    *("base", "kernels", "devices", "tls", "shm"),
    *("dataplane/common", "dataplane/gate", "dataplane/staging", "dataplane"),
    *("signals", "engine", "direct", "prefix", "ranks", "transports", "bindings", "tests"),
]


def layer_of(file: str) -> int:
    found = [at for at, folder in enumerate(LAYERS) if file.startswith(f"{folder}/")]
    return found[0] if found else sys.exit(f"native/{file}: add its folder to {__file__}")


def main() -> None:
    includes = {
        str(path.relative_to(NATIVE)): re.findall(r'^#include "(.+/.+)"', path.read_text(), re.M)
        for path in NATIVE.rglob("*")
        if path.suffix in (".h", ".cpp")
    }
    problems = [
        f"native/{file} includes {header}, which is in a later layer"
        for file, headers in includes.items()
        for header in headers
        if layer_of(header) > layer_of(file)
    ]
    try:
        graphlib.TopologicalSorter(includes).prepare()
    except graphlib.CycleError as error:
        problems.append(f"an include cycle: {' < '.join(error.args[1])}")
    if problems:
        sys.exit("\n".join(problems))


main()
