"""Whether the `OTEL_*` variables ask a server for traces, and through which exporters."""

import logging
import os
from importlib.metadata import EntryPoint, entry_points
from typing import TYPE_CHECKING

from shardbag.base.errors import Error

if TYPE_CHECKING:
    from shardbag.tracing.export import ServerTracer

log = logging.getLogger(__name__)

_OTLP = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}


def open_tracer(role: str) -> "ServerTracer | None":
    """A platform may set the variables in every pod, so bad ones must not stop a server."""
    try:
        if exporters := wanted_exporters():
            from shardbag.tracing.export import ServerTracer

            return ServerTracer(role, exporters)
    except Error as error:
        log.error("serving without tracing: %s", error)
    return None


def wanted_exporters() -> list[EntryPoint]:
    """Empty if tracing is off. The SDK and the exporters read all other variables themselves."""
    has_endpoint = bool(_otlp_setting("ENDPOINT"))
    wanted = _setting("OTEL_TRACES_EXPORTER").lower() or ("otlp" if has_endpoint else "none")
    if wanted == "none" or _setting("OTEL_SDK_DISABLED").lower() == "true":
        return []
    return [_find(name.strip()) for name in wanted.split(",")]


def _find(name: str) -> EntryPoint:
    if name == "otlp":
        protocol = _otlp_setting("PROTOCOL") or "http/protobuf"
        if protocol not in _OTLP:
            raise Error(f"the OTLP protocol is {protocol!r}; it must be {' or '.join(_OTLP)}")
        name = _OTLP[protocol]
    installed = entry_points(group="opentelemetry_traces_exporter")
    if name in installed.names:
        return installed[name]
    if installed and name not in _OTLP.values():
        known = ", ".join(sorted(installed.names))
        raise Error(f"OTEL_TRACES_EXPORTER names {name!r}, but the installed ones are {known}")
    raise Error(
        "the OTEL_* variables ask for traces, which need the tracing extra "
        "(in a checkout, pip install '.[tracing]'); OTEL_TRACES_EXPORTER=none says to do without"
    )


def _otlp_setting(name: str) -> str:
    return _setting(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or _setting(f"OTEL_EXPORTER_OTLP_{name}")


def _setting(name: str) -> str:
    return os.environ.get(name, "").strip()
