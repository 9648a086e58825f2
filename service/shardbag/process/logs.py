"""Logs on stderr, one line for each event, as text or as JSON."""

import json
import logging
import sys
from datetime import UTC, datetime
from typing import Literal

LogFormat = Literal["text", "json"]
LogLevel = Literal["debug", "info", "warning", "error"]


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


def set_up_logs(process: str, style: LogFormat, level: LogLevel) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter(process, style))
    number = logging.getLevelNamesMapping()[level.upper()]
    logging.basicConfig(level=max(logging.WARNING, number), handlers=[handler], force=True)
    for package in ("shardbag", "shardbag_shards"):
        logging.getLogger(package).setLevel(number)
    # It logs every connection that is not HTTP, such as a gRPC client at the wrong port.
    logging.getLogger("uvicorn.error").setLevel(logging.ERROR)
