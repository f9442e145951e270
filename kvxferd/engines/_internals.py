"""Finds out whether a release of an engine still has the internals that an adapter uses."""

import functools
import inspect
import pkgutil
import re
from collections.abc import Mapping


def series(release: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", release)[:2]))


def missing(internals: Mapping[str, str]) -> list[str]:
    """`internals` has, by each class's "module:name", its attributes with spaces between them."""
    lacking = []
    for path, names in internals.items():
        try:
            kind = pkgutil.resolve_name(path)
        except (ImportError, AttributeError):
            lacking.append(path)
        else:
            lacking += [f"{kind.__name__}.{n}" for n in names.split() if not _has(kind, n)]
    return lacking


def _has(kind: type, name: str) -> bool:
    """No instance exists yet, so an attribute counts if the class's source assigns it."""
    if hasattr(kind, name) or any(name in inspect.get_annotations(base) for base in kind.__mro__):
        return True
    return bool(re.search(rf"self\.{name}(:| = )", _source(kind)))


_source = functools.cache(inspect.getsource)
