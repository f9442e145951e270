"""A rename in the code must not reach the wire. wire_names.txt only ever gains names."""

import importlib
import pkgutil
from pathlib import Path

import msgspec

from kvxferd._core import protocol


def wire_names():
    for found in pkgutil.iter_modules(protocol.__path__):
        module = importlib.import_module(f"{protocol.__name__}.{found.name}")
        for kind in vars(module).values():
            if isinstance(kind, msgspec.StructMeta) and (tag := kind.__struct_config__.tag):
                yield " ".join([f"{tag}:", *sorted(kind.__struct_encode_fields__)])


def test_every_message_has_its_tag_and_fields():
    listed = Path(__file__).with_name("wire_names.txt").read_text().splitlines()
    assert sorted(set(wire_names())) == listed
