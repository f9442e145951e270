"""The package's shape: who may import whom, and what is public."""

import ast
import graphlib
import re
import sys
from pathlib import Path

import kvxferd
from kvxferd import _native
from kvxferd._core import limits
from kvxferd._core.errors import Reason

ROOT = Path(__file__).parent.parent
PACKAGE = ROOT / "kvxferd"

# Each room, and all that it may import beyond itself and the standard library. `kvxferd` is the
# public API; a library with a `?` may be imported only inside a function, when it has been chosen.
ROOMS = {
    "__init__": "_client _core _native gate",
    "__main__": "_cli",
    "_cli": "kvxferd _client _core _daemon _devices _memory _native _router _wire"
    " engines/transformers msgspec yaml torch transformers",
    "_client": "_core _devices _helpers _memory _native _wire sysv_ipc torch?",
    "_core": "msgspec",
    "_daemon": "_core _helpers _memory _native _wire msgspec prometheus_client sysv_ipc yaml",
    "_devices": "_core _native torch? torch_npu?",
    "_helpers": "_core _native",
    "_memory": "_native",
    "_router": "_core aiohttp msgspec prometheus_client yarl",
    "_wire": "_core _native msgspec",
    "engines/internals": "",
    "engines/naming": "huggingface_hub torch",
    "engines/sglang": "kvxferd engines/internals engines/naming msgspec sglang torch",
    "engines/transformers": "kvxferd engines/naming ops torch transformers",
    "engines/vllm": "kvxferd engines/internals engines/naming aiohttp blake3 msgspec torch vllm"
    " vllm_ascend?",
    "gate": "_client _core _devices _native",
    "ops": "_core _native torch torch_npu?",
}
PUBLIC_MODULES = {"gate", "ops", "engines.sglang", "engines.transformers", "engines.vllm"}
NOWHERE = {"pickle", "marshal", "multiprocessing"}
IMPURE = {"asyncio", "os", "select", "socket", "subprocess", "threading", "time"}
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): path
    for path in PACKAGE.rglob("*.py")
}
del MODULES["engines.__init__"]  # it imports nothing, and is in no adapter's room


def room_of(module):
    """An adapter's private modules, such as engines._vllm.worker, are in that adapter's room."""
    first, _, rest = module.partition(".")
    if first == "engines":
        adapter = re.match(r"_?([a-z]+)", rest)
        return f"engines/{adapter[1]}"
    return "kvxferd" if first == "" or (first in kvxferd.__all__ and first not in ROOMS) else first


def imports_in(node, lazy=False):
    """The rooms and libraries, each with whether it is imported only later or for its types."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        assert not getattr(node, "level", 0), "imports are absolute"
        for alias in node.names:
            name = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
            first, _, rest = name.partition(".")
            yield room_of(rest) if first == "kvxferd" else first, lazy
    typing_only = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
    lazy = lazy or typing_only or isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    for child in ast.iter_child_nodes(node):
        yield from imports_in(child, lazy)


def test_imports_point_one_way():
    wrong = []
    for module, path in MODULES.items():
        room = room_of(module)
        standard = sys.stdlib_module_names - NOWHERE - (IMPURE if room == "_core" else set())
        allowed = {room, *ROOMS[room].split(), *standard}
        wrong += [
            (module, name)
            for name, lazy in imports_in(ast.parse(path.read_text()))
            if not {name, f"{name}?" * lazy} & allowed
        ]
    assert wrong == []


def test_no_two_rooms_lead_to_each_other():
    graph = {room.replace("__init__", "kvxferd"): text.split() for room, text in ROOMS.items()}
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("_core") < order.index("_client") < order.index("kvxferd")


def test_no_module_is_public_by_accident():
    names = {module.removesuffix(".__init__") for module in MODULES}
    assert {name for name in names if "._" not in f".{name}"} <= PUBLIC_MODULES


def test_the_core_and_the_extension_have_one_limit_on_layers():
    assert limits.LAYERS_MAX == _native.LAYERS_MAX


def test_the_manual_covers_every_public_name_and_reason():
    manual = (ROOT / "docs/client.md").read_text()
    assert [name for name in kvxferd.__all__ if name not in manual] == []
    manual = (ROOT / "docs/reliability.md").read_text()
    assert [reason for reason in Reason if f"| `{reason.value}` |" not in manual] == []
