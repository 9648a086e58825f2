"""Which variables turn a server's tracing on, and which are refused."""

import os
from importlib.metadata import EntryPoints

import pytest

from shardbag import Error
from shardbag.base.context import CallContext
from shardbag.tracing import environment
from shardbag.tracing.environment import wanted_exporters
from shardbag.tracing.export import ServerTracer

URL = "http://127.0.0.1:1"  # Nothing here makes an OTLP exporter.
ON = {"EXPORTER_OTLP_ENDPOINT": URL}


@pytest.fixture
def given(monkeypatch):
    def set_variables(variables):
        others = {name: value for name, value in os.environ.items() if "OTEL_" not in name}
        ours = {f"OTEL_{name}": value for name, value in variables.items()}
        monkeypatch.setattr(os, "environ", others | ours)

    return set_variables


@pytest.mark.parametrize(
    ("variables", "exporters"),
    [
        ({}, []),
        ({"SERVICE_NAME": "ctr", "EXPORTER_OTLP_METRICS_ENDPOINT": URL}, []),
        (ON | {"SDK_DISABLED": "TRUE"}, []),
        (ON | {"TRACES_EXPORTER": "none"}, []),
        (ON | {"SDK_DISABLED": "false", "TRACES_EXPORTER": ""}, ["otlp_proto_http"]),
        ({"EXPORTER_OTLP_TRACES_ENDPOINT": URL}, ["otlp_proto_http"]),
        (ON | {"EXPORTER_OTLP_PROTOCOL": "grpc"}, ["otlp_proto_grpc"]),
        (
            ON
            | {"EXPORTER_OTLP_PROTOCOL": "grpc", "EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf"},
            ["otlp_proto_http"],
        ),
        (ON | {"TRACES_EXPORTER": "console, otlp"}, ["console", "otlp_proto_http"]),
    ],
)
def test_the_variables_choose_the_exporters(given, variables, exporters):
    given(variables)
    assert [each.name for each in wanted_exporters()] == exporters


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"EXPORTER_OTLP_PROTOCOL": "smoke"}, "'smoke'; it must be http/protobuf or grpc"),
        ({"TRACES_EXPORTER": "pigeon"}, "'pigeon', but the installed ones are .*console"),
    ],
)
def test_what_is_not_known_is_refused(given, variables, message):
    given(ON | variables)
    with pytest.raises(Error, match=message):
        wanted_exporters()


def test_without_the_extra_a_server_goes_on_and_says_what_to_install(given, monkeypatch, caplog):
    monkeypatch.setattr(environment, "entry_points", lambda group: EntryPoints())
    given(ON)
    assert environment.open_tracer("router") is None
    (record,) = caplog.records
    assert record.levelname == "ERROR" and "pip install '.[tracing]'" in record.message


@pytest.mark.parametrize(("sampler", "is_sampled"), [("always_on", True), ("always_off", False)])
def test_the_sampler_is_the_one_that_is_named(monkeypatch, sampler, is_sampled):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", sampler)
    assert bool(ServerTracer("router", []).start(CallContext(1)).trace_id) == is_sampled
