"""The rows of benchmarks/accelerator.py in a table of targets. It does not import torch."""

from collections.abc import Iterator, Mapping, Sequence

from benchmarks.rows import Series, row

PIECE_BYTES = tuple(256 << shift for shift in (0, 2, 4, 6, 7, 8, 9))


def rows(rounds: Sequence[Mapping[str, float]], place: str) -> Iterator[str]:
    def series(key: str, unit: str, label: str = "") -> Series:
        return Series(label, [figures[key] for figures in rounds], unit)

    for way in ("to_host", "to_device"):
        what, plain = f"{place}, staged copies {way.replace('_', ' the ')}", "one pinned copy"
        rates = series(f"staged_{way}", "GB/s"), series(f"plain_{way}", "GB/s", plain)
        yield row(f"{what}, for the prefix pool", *rates, low=0.9)
        for piece in PIECE_BYTES:
            key, size = f"{way}_{piece}", f"{piece >> 10} KiB" if piece >> 10 else f"{piece} B"
            rates = series(key, "GB/s"), series(f"{key}_contiguous", "GB/s", plain)
            yield row(f"{what}, pieces of {size}", *rates, low=0.9)
    for what, key in (("its save", "saving"), ("its own transfer", "sending")):
        times = series(f"{key}_prefill_ms", "ms"), series("bare_prefill_ms", "ms", "alone")
        yield row(f"{place}, prefill beside {what}", *times, high=1.02)
