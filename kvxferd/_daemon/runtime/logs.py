"""One line per event on stderr, as text or JSON. Users' text goes in fields, which are quoted."""

import atexit
import json
import logging
import re
import sys
from datetime import datetime, timezone

from kvxferd._daemon.config.keys import LogConfig
from kvxferd._daemon.runtime.stderr import QueuedStderr

_logger = logging.getLogger("kvxferd")


def never_block() -> None:
    """For a server, before `configure`. It also covers Python's own warnings and tracebacks."""
    sys.stderr = stderr = QueuedStderr(_report_dropped)
    atexit.register(stderr.drain)


def dropped_lines() -> int:
    return sys.stderr.dropped if isinstance(sys.stderr, QueuedStderr) else 0


def _report_dropped(lines: int) -> None:
    # Through the root logger, so that `log.level` does not hide it.
    logging.warning(
        "dropped log lines that stderr did not take", extra={"fields": {"lines": lines}}
    )


def configure(config: LogConfig) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter(as_json=config.format == "json"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    _logger.setLevel(config.level.upper())


def debug(message: str, **fields: object) -> None:
    _logger.debug(message, extra={"fields": fields})


def info(message: str, **fields: object) -> None:
    _logger.info(message, extra={"fields": fields})


def warning(message: str, **fields: object) -> None:
    _logger.warning(message, extra={"fields": fields})


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        when = datetime.fromtimestamp(record.created, timezone.utc)
        time, level = when.isoformat(timespec="milliseconds"), record.levelname.lower()
        message = record.getMessage().replace("\n", " ")
        fields = dict(getattr(record, "fields", {}))
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        if self._as_json:
            head = {"time": time, "level": level, "message": message}
            return json.dumps(head | fields, default=str)
        pairs = (f"{key}={_quoted(str(value))}" for key, value in fields.items())
        return " ".join([time, level, message, *pairs])


def _quoted(text: str) -> str:
    return text if re.fullmatch(r"[\w./:@\[\]-]+", text, re.ASCII) else json.dumps(text)
