"""Writes kvxferd/_native.pyi for the extension that is given. CMake runs it in the build folder."""

import importlib.util
import re
import sys
import types
from pathlib import Path

import pybind11_stubgen

# Where pybind11 knows less than we do.
CORRECTIONS = {
    r"typing\.SupportsInt( \| typing\.SupportsIndex)?": "int",
    r"typing\.SupportsFloat( \| typing\.SupportsIndex)?": "float",
    r"class \w+MetadataView": r"@typing.final\n\g<0>",
    r"class Mapping:\n(?!    def __buffer__)": (
        r"\g<0>    def __buffer__(self, flags: int, /) -> memoryview: ...\n"
    ),
    # LayerHooks is a plain C type.
    r'    @staticmethod\n    def __new__.*\n +"""\n.*\n +"""\n': "",
    r"hooks: typing\.Any": "hooks: LayerHooks",
    r"\(self, layer\):": "(self, layer: int) -> None:",
    r"\(self, layer, \*, written.*": "(self, layer: int, *, written: bool = False) -> None:",
}

# Without the rest of the package, whose requirements a build does not have.
sys.modules["kvxferd"] = types.ModuleType("kvxferd")
spec = importlib.util.spec_from_file_location("kvxferd._native", sys.argv[1])
sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
spec.loader.exec_module(module)
pybind11_stubgen.main(["--exit-code", "--output-dir=.", spec.name])

stub = Path("kvxferd/_native.pyi")
text = stub.read_text()
for pattern, replacement in CORRECTIONS.items():
    text = re.sub(pattern, replacement, text)
stub.write_text(text)
