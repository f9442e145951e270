"""Finds the files that a model is loaded from, and digests them while it loads."""

import contextlib
import json
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import constants

from kvxferd.engines._naming.digests import ChangedError, Digests, version_of
from kvxferd.engines._naming.names import fingerprint

_T = TypeVar("_T")

# A loader takes the first kind of which there are any.
KINDS = "*.safetensors", "*.bin", "*.pt"
_INDEXES = {
    "*.safetensors": "model.safetensors.index.json",
    "consolidated*.safetensors": "consolidated.safetensors.index.json",
}
_OF_TRAINING = "training_args.bin", "optimizer.bin", "optimizer.pt", "scheduler.pt", "scaler.pt"
_THREADS_MAX = 16


class Checkpoint:
    """Make it before the weights load, and ask for its digest afterwards.

    `source` is a folder, a file or a name on the Hub. `beside` are patterns of further files that
    count. It may be pickled for another process on the same machine.
    """

    def __init__(
        self,
        source: str,
        cache: Path,
        *,
        revision: str | None = None,
        hub_cache: str | None = None,
        subfolder: str | None = None,
        kinds: Sequence[str] = KINDS,
        beside: Sequence[str] = (),
    ) -> None:
        self.source, self._digests = source, Digests(cache)
        self._revision, self._hub_cache, self._subfolder = revision, hub_cache, subfolder or ""
        self._kinds, self._beside = kinds, beside
        self._is_local = os.path.exists(source)
        self.begin()

    def begin(self) -> None:
        """Notes which files are there now."""
        self._before = self._versions()

    def read_ahead(self) -> None:
        if self._before:
            threading.Thread(target=self._read_ahead, name="kvxferd-digests", daemon=True).start()

    def files(self) -> list[Path]:
        folder = self._folder()
        if folder.is_file():
            return [folder]
        weights = next(filter(None, (_weights(folder, kind) for kind in self._kinds)), [])
        others = (path for pattern in self._beside for path in folder.glob(pattern))
        return sorted({*weights, *others}) if weights else []

    def is_unchanged(self) -> bool:
        return self._versions() == self._before

    def digest(self) -> str | None:
        """None if there are no files. Raises ValueError if they have changed since `begin`."""
        now = self._versions()
        # What comes from the Hub may have been downloaded meanwhile.
        if self._is_local and now.keys() != self._before.keys():
            raise ChangedError(self.source)

        def checked(path: Path) -> str:
            digest, before = self._digests.of(path, now[path]), self._before.get(path, now[path])
            # A new owner or mode makes a new version, with the same contents.
            if before != now[path] and self._digests.of(path, before) != digest:
                raise ChangedError(path)
            return digest

        return fingerprint(sorted(_each(checked, now))) if now else None

    def _read_ahead(self) -> None:
        with contextlib.suppress(OSError, ValueError):  # `digest` meets it again, and raises it
            _each(lambda path: self._digests.of(path, self._before[path]), self._before)

    def _versions(self) -> dict[Path, str]:
        files = self.files()
        return dict(zip(files, _each(version_of, files), strict=True))

    def _folder(self) -> Path:
        if self._is_local:
            return Path(self.source, self._subfolder)
        cache = self._hub_cache or constants.HF_HUB_CACHE
        repository = Path(cache, "--".join(["models", *self.source.split("/")]))
        revision = getattr(self._revision, "resolved", self._revision) or "main"
        if (reference := repository / "refs" / revision).is_file():
            revision = reference.read_text()
        return repository / "snapshots" / revision / self._subfolder


def files_beside(model: Any) -> list[str]:
    """Some quantised checkpoints describe themselves outside config.json."""
    return [] if getattr(model.hf_config, "quantization_config", None) else ["*quant*.json"]


def _weights(folder: Path, kind: str) -> list[Path]:
    """Only what is loaded counts, so that a whole copy has the name of a partial download."""
    if kind in _INDEXES and (index := folder / _INDEXES[kind]).is_file():
        names = {*json.loads(index.read_bytes())["weight_map"].values(), Path(index.stem).stem}
        if listed := [folder / name for name in names if (folder / name).is_file()]:
            return listed
    return [path for path in folder.glob(kind) if path.name not in _OF_TRAINING]


def _each(function: Callable[[Path], _T], paths: Iterable[Path]) -> list[_T]:
    """Unlike an executor's, these threads do not hold up a process that wants to exit."""
    results: dict[Path, Future[_T]] = {path: Future() for path in paths}
    waiting = iter(list(results))

    def work() -> None:
        for path in waiting:
            try:
                results[path].set_result(function(path))
            except Exception as error:  # noqa: BLE001 - the caller raises it
                results[path].set_exception(error)

    for _ in range(min(len(results), _THREADS_MAX) - 1):
        threading.Thread(target=work, name="kvxferd-digests", daemon=True).start()
    work()
    return [result.result() for result in results.values()]
