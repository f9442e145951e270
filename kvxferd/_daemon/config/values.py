"""The kinds of value that config keys have: how each is read, and its JSON Schema."""

import difflib
import re
from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import Any, NamedTuple

from kvxferd._core.checks import brief

_Units = dict[str, int | Decimal]

_DIGITS = r"\+?((?:\d[\d_]*\.?\d*|\.\d+)(?:[eE][+-]?\d{1,2})?) *"
_SECONDS = {
    "": 1,
    "s": 1,
    "us": Decimal("1e-6"),
    "ms": Decimal("0.001"),
    "m": 60,
    "min": 60,
    "h": 3600,
}
_BYTES: _Units = {"": 1, "B": 1, "kB": 1000}
for _power, _prefix in enumerate("KMGT", start=1):
    _BYTES |= {_prefix: 1000**_power, f"{_prefix}B": 1000**_power}
    _BYTES |= {f"{_prefix}i": 1024**_power, f"{_prefix}iB": 1024**_power}
_RATES = _BYTES | {f"{unit}/s": factor for unit, factor in _BYTES.items() if unit.endswith("B")}
_SHARES = {"": 1, "%": Decimal("0.01")}
_TRUE, _FALSE = ("true", "yes", "on"), ("false", "no", "off")
_CPUS_MAX = 8192


class Kind(NamedTuple):
    # Turns a scalar's text into its value, or raises ValueError. YAML's own guess at the type plays
    # no part, so a quoted number means what the plain one does.
    parse: Callable[[str], Any]
    schema: dict[str, Any]


def suggestion(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word.lower().replace("-", "_"), list(known), n=1)
    return f"did you mean {close[0]}?" if close else f"use one of {', '.join(known)}"


def _quantity(
    units: dict[str, Any],
    example: str,
    bounds: tuple[float, float],
    span: str,
    convert: type,
    or_zero: bool = False,
) -> Kind:
    form, (low, high) = f"{_DIGITS}({'|'.join(units)})", bounds

    def parse(text: str) -> Any:
        if (match := re.fullmatch(form, text, re.ASCII)) is None:
            raise ValueError(f"{brief(text)} is not understood; write {example}")
        value = Decimal(match[1].replace("_", "")) * Decimal(units[match[2]])
        if not low <= float(value) <= high and (value or not or_zero):
            raise ValueError(f"{text} is out of range; give {'0, or ' * or_zero}{span}")
        return convert(value)

    limits = {"minimum": 0 if or_zero else low, "maximum": high}
    return Kind(parse, {"type": ["number", "string"], **limits, "pattern": f"^{form}$"})


def seconds(low: float, high: float = 1e6) -> Kind:
    example = "seconds, such as 30, 0.5, 500ms or 5min"
    return _quantity(_SECONDS, example, (low, high), f"{low:g} to {high:.7g} seconds", float)


def size(low: str, high: str = "1024TiB", or_zero: bool = False, units: _Units = _BYTES) -> Kind:
    example = "bytes, such as 1048576, 2GiB or 500MB"
    read = _quantity(_BYTES, example, (0, 1 << 50), "", int).parse
    return _quantity(units, example, (read(low), read(high)), f"{low} to {high}", int, or_zero)


def integer(low: int, high: int) -> Kind:
    def parse(text: str) -> int:
        try:
            value = int(re.sub(r"\.0*$", "", text), 16 if "x" in text.lower() else 10)
        except ValueError:
            value = None
        if value is None or not low <= value <= high:
            raise ValueError(f"{brief(text)} will not do; give an integer from {low} to {high}")
        return value

    quoted = r"^[+-]?([\d_]+(\.0*)?|0[xX][\da-fA-F_]+)$"
    return Kind(
        parse, {"type": ["integer", "string"], "minimum": low, "maximum": high, "pattern": quoted}
    )


def or_auto(kind: Kind) -> Kind:
    def parse(text: str) -> Any:
        try:
            return "auto" if text.lower() == "auto" else kind.parse(text)
        except ValueError as error:
            raise ValueError(f"{error}, or auto") from None

    return Kind(parse, kind.schema | {"pattern": f"^auto$|{kind.schema['pattern']}"})


def choice(*words: str) -> Kind:
    def parse(text: str) -> str:
        if text.lower() not in words:
            raise ValueError(f"{brief(text)} is not known; {suggestion(text, words)}")
        return text.lower()

    return Kind(parse, {"enum": list(words)})


def word(pattern: str, example: str, convert: Callable[[str], Any] = str) -> Kind:
    def parse(text: str) -> Any:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise ValueError(f"{brief(text)} will not do; give {example}")
        return convert(text)

    return Kind(parse, {"type": ["string", "integer"], "pattern": f"^({pattern})$"})


def path(bytes_max: int = 4095) -> Kind:
    def parse(text: str) -> str:
        if not text.isprintable() or not 0 < len(text.encode()) <= bytes_max:
            raise ValueError(f"{brief(text)} will not do; give a path of 1 to {bytes_max} bytes")
        return text

    return Kind(parse, {"type": ["string"], "minLength": 1, "maxLength": bytes_max})


def parsed_by(parse: Callable[[str], Any]) -> Kind:
    return Kind(parse, {"type": ["string"]})


def _boolean(text: str) -> bool:
    if text.lower() not in (*_TRUE, *_FALSE):
        raise ValueError(f"{brief(text)} is not understood; write true or false")
    return text.lower() in _TRUE


def _cpus(text: str) -> range:
    first, _, last = text.partition("-")
    if not int(first) <= int(last or first) < _CPUS_MAX:
        raise ValueError(f"{text} will not do; give a rising range of CPUs below {_CPUS_MAX}")
    return range(int(first), int(last or first) + 1)


BOOLEAN = Kind(_boolean, {"enum": [True, False, *_TRUE, *_FALSE]})
RATE = size("4KiB", or_zero=True, units=_RATES)
SHARE = _quantity(_SHARES, "a share, such as 0.5 or 50%", (0, 1), "0 to 1", float)
MODE = word(r"(0o?)?[67][0-7]{2}", "an octal mode such as 0660 or 0600", lambda text: int(text, 8))
CPUS = word(r"\d{1,4}(-\d{1,4})?", "a list of CPUs and ranges, such as [0-3, 8]", _cpus)
