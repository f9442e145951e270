"""Makes a recording, and writes it as a file for Perfetto and as a picture."""

import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kvxferd._cli.errors import CommandError
from kvxferd._cli.trace.picture import picture
from kvxferd._cli.trace.recording import KINDS, Recording, TracedRank

_FORMAT_VERSION = 1


def run_trace(socket: str, seconds: float, out: str) -> None:
    stem = out.removesuffix(".json").removesuffix(".svg")
    if Path(out).is_dir():
        stem = str(Path(out) / "kvxferd-trace")
    events_path, picture_path = Path(f"{stem}.json"), Path(f"{stem}.svg")
    if not (events_path.parent.is_dir() and os.access(events_path.parent, os.W_OK)):
        raise CommandError(f"--out: cannot write in the folder {str(events_path.parent)!r}")
    recording = Recording()
    notice = f"Recording for {seconds:g} s. Ctrl-C ends it sooner."
    recording.record(socket, seconds, lambda: print(notice, file=sys.stderr, flush=True))
    events = [
        event
        for number, rank in enumerate(recording.ranks.values(), start=1)
        for event in _events(rank, number, recording.began)
    ]
    about = {"kvxferd_format": _FORMAT_VERSION, "dropped_spans": recording.dropped}
    try:
        _write_privately(events_path, json.dumps({"traceEvents": events, "otherData": about}))
        _write_privately(picture_path, picture(recording))
    except OSError as error:
        raise CommandError(f"--out: {error}") from None
    spans = sum(len(rank.spans) for rank in recording.ranks.values())
    print(f"Spans: {spans}. Ranks: {len(recording.ranks)}.")
    if recording.dropped:
        print(f"{recording.dropped} more spans did not fit.")
    print(f"{events_path} opens in Perfetto, and {picture_path} in a browser.")


def _write_privately(path: Path, text: str) -> None:
    """A trace holds no KV, but its sizes and times tell of other users' prompts."""
    path.touch(0o600)
    path.write_text(text, encoding="utf-8")


def _events(rank: TracedRank, process: int, origin: float) -> Iterator[dict[str, Any]]:
    """In the Trace Event Format. Slices of a track may not overlap, so a kind may take several."""
    yield {"ph": "M", "name": "process_name", "pid": process, "args": {"name": rank.title}}
    free_from: dict[str, list[int]] = {kind: [] for kind in KINDS}
    for span in rank.spans:
        began, ended = (round((moment - origin) * 1e9) for moment in (span.began, span.ended))
        tracks = free_from[span.kind]
        track = next((i for i, free in enumerate(tracks) if free < began), len(tracks))
        place = {
            "pid": process,
            "tid": (process * len(KINDS) + KINDS.index(span.kind) << 12) + track,
        }
        if track == len(tracks):
            tracks.append(0)
            yield {"ph": "M", "name": "thread_name", **place, "args": {"name": span.kind}}
        tracks[track] = ended
        is_step = span.kind == "step"
        yield {
            "ph": "X",
            "name": "step" if is_step else f"{span.kind} {span.layer}",
            "cat": span.kind,
            **place,
            "ts": began / 1e3,
            "dur": (ended - began) / 1e3,
            "args": {} if is_step else {"layer": span.layer, "bytes": span.size},
        }
