"""Draws a recording as SVG: a panel for each rank, with time across and its layers down."""

import math
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from kvxferd._cli.trace.recording import Recording, TracedRank

_LEFT, _WIDTH, _ROW, _GAP = 50, 1100, 12, 56
# Each kind's colour, and its top and height within a layer's row.
_LOOKS = {
    "step": ("#f1f1f1", 0, 0),
    "attention": ("#fbdf9d", 0, 11),
    "load": ("#0072b2", 0, 3),
    "receive": ("#56b4e9", 0, 3),
    "save": ("#009e73", 3, 3),
    "send": ("#d55e00", 6, 3),
    "to host": ("#cc79a7", 9, 2),
    "to device": ("#444444", 9, 2),
}


def picture(recording: Recording) -> str:
    ranks = [rank for rank in recording.ranks.values() if rank.spans]
    height = 60 + sum(rank.desc.layer_count * _ROW + _GAP for rank in ranks)
    size = {"width": str(_LEFT + _WIDTH + 40), "height": str(height)}
    svg = Element("svg", size, xmlns="http://www.w3.org/2000/svg", style="font: 11px sans-serif")
    _add(svg, "rect", width="100%", height="100%", fill="white")
    for place, (kind, (colour, _, _)) in enumerate(_LOOKS.items()):
        _add(svg, "rect", x=_LEFT + 100 * place, y=10, width=14, height=10, fill=colour)
        _add(svg, "text", kind, x=_LEFT + 100 * place + 18, y=19)
    if not ranks:
        _add(svg, "text", "No rank did anything during the recording.", x=_LEFT, y=48)
    else:
        began = min(rank.spans[0].began for rank in ranks)
        seconds = max(max(span.ended for rank in ranks for span in rank.spans) - began, 1e-6)
        top = 56
        for rank in ranks:
            _bars(svg, rank, top, began, seconds)
            _axes(svg, rank, top, began - recording.began, seconds)
            top += rank.desc.layer_count * _ROW + _GAP
    return ElementTree.tostring(svg, encoding="unicode")


def _bars(svg: Element, rank: TracedRank, top: int, began: float, seconds: float) -> None:
    """Bars that touch are joined, so the file's size does not grow with the recording."""
    rows: dict[str, dict[int, list[list[float]]]] = {kind: {} for kind in _LOOKS}
    for span in rank.spans:
        left, right = ((moment - began) / seconds * _WIDTH for moment in (span.began, span.ended))
        right = max(right, left + 1)
        bars = rows[span.kind].setdefault(span.layer - rank.desc.first_layer, [])
        if bars and left <= bars[-1][1]:
            bars[-1][1] = max(bars[-1][1], right)
        else:
            bars.append([left, right])
    for kind, (colour, offset, height) in _LOOKS.items():
        height = height or rank.desc.layer_count * _ROW
        outline = "".join(
            f"M{_LEFT + left:.1f} {top + row * _ROW + offset}H{_LEFT + right:.1f}"
            f"v{height}H{_LEFT + left:.1f}z"
            for row, bars in rows[kind].items()
            for left, right in bars
        )
        if outline:
            _add(svg, "path", d=outline, fill=colour).set("class", kind.replace(" ", "-"))


def _axes(svg: Element, rank: TracedRank, top: int, start: float, seconds: float) -> None:
    height = rank.desc.layer_count * _ROW
    _add(svg, "text", rank.title, x=_LEFT, y=top - 6, style="font-weight: bold")
    _add(svg, "text", "layer", x=8, y=top - 6)
    _add(svg, "rect", x=_LEFT, y=top, width=_WIDTH, height=height, fill="none", stroke="#999")
    for row, layer in enumerate(rank.desc.layers):
        _add(
            svg, "text", str(layer), x=_LEFT - 6, y=top + row * _ROW + 10, style="text-anchor: end"
        )
    power = 10 ** math.floor(math.log10(seconds / 10))
    interval = next(power * n for n in (1, 2, 5, 10) if seconds / (power * n) <= 12)
    for tick in range(math.ceil(start / interval), math.floor((start + seconds) / interval) + 1):
        x = round(_LEFT + (tick * interval - start) / seconds * _WIDTH, 1)
        _add(svg, "path", d=f"M{x} {top + height}v4", stroke="#999")
        label = f"{tick * interval * 1e3:.10g} ms"
        _add(svg, "text", label, x=x, y=top + height + 16, style="text-anchor: middle")


def _add(svg: Element, tag: str, text: str | None = None, **attributes: object) -> Element:
    element = ElementTree.SubElement(svg, tag, {k: str(v) for k, v in attributes.items()})
    element.text = text
    return element
