"""Whether the `OTEL_*` variables ask a server for traces, and through which exporters."""

import os
from importlib.metadata import EntryPoint, entry_points

from shardbag.base.errors import Error

_OTLP = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}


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
        "the OTEL_* variables ask for traces, which need `pip install 'shardbag[tracing]'`; "
        "to run without, set OTEL_TRACES_EXPORTER=none"
    )


def _otlp_setting(name: str) -> str:
    return _setting(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or _setting(f"OTEL_EXPORTER_OTLP_{name}")


def _setting(name: str) -> str:
    return os.environ.get(name, "").strip()
