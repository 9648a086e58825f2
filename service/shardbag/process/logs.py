"""Logs on stderr, one line for each event, as text or as JSON."""

import json
import logging
import sys
import time
from datetime import UTC, datetime
from typing import Literal

LogFormat = Literal["text", "json"]
LogLevel = Literal["debug", "info", "warning", "error"]

_SECONDS_BETWEEN_TRACING_LINES = 60


class _Formatter(logging.Formatter):
    """Adds what a call gave as `extra={"fields": {...}}`."""

    def __init__(self, process: str, style: LogFormat) -> None:
        super().__init__()
        self._process, self._as_json = process, style == "json"

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields = dict(getattr(record, "fields", {}))
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        level, message = record.levelname.lower(), record.getMessage()
        if self._as_json:
            head = {"time": time, "level": level, "process": self._process, "message": message}
            return json.dumps(head | fields)
        # Escaped, so that a caller's text cannot start a line of its own.
        message = message if message.isprintable() else repr(message)
        details = "".join(f" {name}={json.dumps(value)}" for name, value in fields.items())
        return f"{time} {level} {self._process}: {message}{details}"


class _QuietTracing(logging.Filter):
    """OpenTelemetry logs each retry to a dead collector, and each bad header of a caller's."""

    def __init__(self) -> None:
        super().__init__()
        self._quiet_until: dict[str, float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if not record.name.startswith("opentelemetry"):
            return True
        if (now := time.monotonic()) < self._quiet_until.get(record.name, 0.0):
            return False
        self._quiet_until[record.name] = now + _SECONDS_BETWEEN_TRACING_LINES
        return True


def set_up_logs(process: str, style: LogFormat, level: LogLevel) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter(process, style))
    handler.addFilter(_QuietTracing())
    number = logging.getLevelNamesMapping()[level.upper()]
    logging.basicConfig(level=max(logging.WARNING, number), handlers=[handler], force=True)
    for package in ("shardbag", "shardbag_shards"):
        logging.getLogger(package).setLevel(number)
    # It logs every connection that is not HTTP, such as a gRPC client at the wrong port.
    logging.getLogger("uvicorn.error").setLevel(logging.ERROR)
