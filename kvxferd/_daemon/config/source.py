"""Where a command's config comes from: a file, then the environment, then `--set`."""

import difflib
from collections.abc import Mapping, Sequence
from pathlib import Path

from kvxferd._core.checks import brief
from kvxferd._daemon.config.file import ConfigError, Override, load_config
from kvxferd._daemon.config.keys import KEYS, Config

FILE_VARIABLE = "KVXFERD_CONFIG"
VARIABLES = {f"KVXFERD_{key.upper().replace('.', '_')}": key for key in KEYS}


class ConfigSource:
    def __init__(
        self, path: Path | None, environment: Mapping[str, str], settings: Sequence[str] = ()
    ) -> None:
        named = environment.get(FILE_VARIABLE)
        self.path = path or (Path(named) if named else None)
        self._environment = dict(environment)
        self._settings = settings

    def load(self, whole: bool = True) -> Config:
        """Raises ConfigError. Unless `whole`, its keys need not fit each other."""
        # An empty variable is most often a mistake, and must not undo a guard in the file.
        found = {name: text for name, text in self._environment.items() if text.strip()}
        overrides = [Override(v, key, found[v]) for v, key in VARIABLES.items() if v in found]
        return load_config(self.path, [*overrides, *map(_setting, self._settings)], whole)

    def load_again(self) -> Config:
        """A pipe would now read as an empty file, or never end."""
        if self.path is not None and self.path.exists() and not self.path.is_file():
            raise ConfigError(f"{self.path}: only a regular file can be read again")
        return self.load()

    def misspelt(self) -> dict[str, str]:
        """Variables that are ignored, with the one that each is close to. They are no error, since
        Kubernetes sets some of its own for a Service named kvxferd."""
        known = [name.removeprefix("KVXFERD_") for name in (FILE_VARIABLE, *VARIABLES)]
        given = (name.partition("_") for name in self._environment)
        return {
            f"{head}_{name}": f"KVXFERD_{close}"
            for head, _, name in given
            if head == "KVXFERD" and name not in known
            for close in difflib.get_close_matches(name.upper(), known, n=1, cutoff=0.8)
        }


def without_config(environment: Mapping[str, str]) -> dict[str, str]:
    """For a private daemon, which must take neither the node's settings nor its supervisor."""
    dropped = {FILE_VARIABLE, *VARIABLES, "NOTIFY_SOCKET"}
    return {name: value for name, value in environment.items() if name not in dropped}


def _setting(text: str) -> Override:
    key, equals, value = text.partition("=")
    if not equals:
        raise ConfigError(f"--set: write KEY=VALUE, such as log.level=debug, not {brief(text)}")
    return Override("--set", key.strip(), value)
