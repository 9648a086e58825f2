"""A caller's trace reaches the router and each shard, and is exported over both protocols."""

import asyncio
import json
import secrets
import signal
import socket
import time
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

from shardbag import AsyncClient, Client, InvalidRequest
from shardbag.tracing import spans
from shardbag.transport.channels import ROUTER_STREAM
from tests.support.cluster import free_port, router, serve, shard, wait_until
from tests.support.faults import frozen, lookup_call, states
from tests.support.raw import raw_stream, unary_lookup
from tests.support.scripts import run_script
from tests.tracing.collector import collecting, variables

FEATURES = {"sum": [[0, 3]]}  # One id on each shard.
FAN_OUT = [("call", [("shard", [])])] * 2
ROUTED = [("call", [("router", FAN_OUT)])]
OPTIONS = {"timeout": 30, "local_bytes": 0}


@pytest.fixture(scope="module")
def collector():
    with collecting() as running:
        yield running


@pytest.fixture(scope="module")
def fleet(counting_dir, collector):
    """The router exports over HTTP, and the shards over gRPC."""
    with ExitStack() as stack:
        env = collector.variables("grpc", OTEL_SERVICE_NAME="rows")
        shards = [stack.enter_context(shard(counting_dir, slot, 2, env=env)) for slot in range(2)]
        flags = "--local-bytes=0", "--log-format=json"
        front = stack.enter_context(
            router(shards, *flags, env=collector.variables("http/protobuf"))
        )
        yield SimpleNamespace(router=front.wait_ready(), address=front.address, shards=shards)


@pytest.fixture
def application(collector, monkeypatch):
    """Its tracer. A global provider could not be taken back after the test."""
    provider, port = TracerProvider(), collector.ports["http/protobuf"]
    exporter = OTLPSpanExporter(f"http://127.0.0.1:{port}/v1/traces")
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(spans, "_client_tracer", provider.get_tracer(spans.SCOPE))
    yield provider.get_tracer("application")
    provider.shutdown()


def new_caller(flags="01"):
    trace, span = secrets.token_hex(16), secrets.token_hex(8)
    return trace, span, {"traceparent": f"00-{trace}-{span}-{flags}", "tracestate": "vendor=7"}


def ids_of(span):
    return f"{span.context.trace_id:032x}", f"{span.context.span_id:016x}"


def over_http(front, headers):
    status, text = front.request("/v1/lookup", {"features": FEATURES}, headers)
    assert (status, json.loads(text)["values"]) == (200, [[5, 5]])


def over_grpc(front, headers):
    unary_lookup(front.address, lookup_call(FEATURES)["request"], metadata=list(headers.items()))


def over_a_stream(front, headers):
    with raw_stream(front.address, ROUTER_STREAM) as stream:
        ((reply, _),) = stream.call(lookup_call(FEATURES) | headers)
    assert not reply.code


each_front = pytest.mark.parametrize("send", [over_http, over_grpc, over_a_stream])


@each_front
def test_a_traceparent_reaches_the_router_and_each_shard(fleet, collector, send):
    trace, caller, headers = new_caller()
    send(fleet.router, headers)
    assert collector.outline(trace, caller, 5) == [("router", FAN_OUT)]
    (lookup,) = collector.find(trace=trace, name="shardbag.router")
    assert (lookup.service, lookup.protocol) == ("shardbag-router", "http/protobuf")
    assert lookup.attributes["shardbag.model"] == "ctr"
    assert lookup.attributes["shardbag.stage.shards"] > 0
    for slot, process in enumerate(fleet.shards):
        calls = collector.find(parent=lookup.id)
        (call,) = [each for each in calls if each.attributes["shardbag.shard"] == slot]
        assert call.attributes["server.port"] == process.port
        (pool,) = collector.find(parent=call.id)
        assert (pool.service, pool.protocol, pool.state) == ("rows", "grpc", "vendor=7")
        assert pool.attributes["shardbag.request_ids"] == lookup.attributes["shardbag.request_ids"]
        assert lookup.start <= call.start <= pool.start < pool.end <= call.end <= lookup.end


@each_front
def test_a_malformed_traceparent_starts_a_new_trace(fleet, collector, send):
    bad = ["nonsense", f"00-{'0' * 32}-{'0' * 16}-01", "ff" + new_caller()[2]["traceparent"][2:]]
    before = len(collector.find(name="shardbag.router", parent=""))
    for traceparent in [*bad, "0" * 4000]:
        send(fleet.router, {"traceparent": traceparent})
    collector.wait_for(before + 4, name="shardbag.router", parent="")
    trace, _, headers = new_caller()
    for _ in range(5):
        send(fleet.router, headers | {"tracestate": "=,=,bad state"})
    collector.wait_for(25, trace=trace)
    assert fleet.router.log().count("bad state") + fleet.router.log().count("tracestate") <= 2


def test_the_lookups_of_an_explanation_are_timed_apart(fleet, collector):
    trace, caller, headers = new_caller()
    assert fleet.router.request("/v1/explain", {"features": FEATURES}, headers)[0] == 200
    assert collector.outline(trace, caller, 10) == [("router", FAN_OUT)] * 2
    first, second = sorted(collector.find(parent=caller), key=lambda span: span.end)
    assert second.start > (first.start + first.end) / 2


def test_only_sampled_lookups_have_spans(fleet, collector):
    before = len(collector.spans)
    for path in ("/readyz", "/metrics", "/v1/model"):
        fleet.router.request(path)
    over_http(fleet.router, new_caller("00")[2])
    trace, _, headers = new_caller()
    over_http(fleet.router, headers)
    collector.wait_for(5, trace=trace)
    assert {span.trace for span in collector.spans[before:]} == {trace}


@pytest.mark.parametrize("body", [{"features": {"sum": [[99]]}}, b"not JSON"])
def test_a_failure_is_on_its_span_and_its_line_names_the_trace(fleet, collector, body):
    trace, caller, headers = new_caller()
    _, text = fleet.router.request("/v1/lookup", body, headers)
    (span,) = collector.wait_for(1, trace=trace, parent=caller)
    assert span.error == json.loads(text)["error"]
    assert span.attributes["shardbag.outcome"] == "invalid_request"
    assert json.loads(fleet.router.log().splitlines()[-1])["trace_id"] == trace


@pytest.mark.parametrize("direct", [False, True])
@pytest.mark.parametrize("kind", ["blocking", "background", "async"])
def test_a_client_continues_the_current_span(fleet, collector, application, kind, direct):
    async def look_up():
        async with AsyncClient(fleet.address, direct=direct, **OPTIONS) as client:
            await client.lookup(FEATURES)

    with Client(fleet.address, direct=direct, **OPTIONS) as client:
        with application.start_as_current_span("page") as page:
            if kind == "async":
                asyncio.run(look_up())
            elif kind == "blocking":
                client.lookup(FEATURES)
            else:
                client._start_lookup(FEATURES).result()
        outline = collector.outline(*ids_of(page), 6 if direct else 8)
    assert outline == [("lookup", FAN_OUT if direct else ROUTED)]


def test_a_client_uses_the_global_provider_and_imports_nothing_without_one(fleet, collector):
    code = """
        client = Client(address, 30, local_bytes=0)
        client.lookup(features)
        assert not [name for name in sys.modules if name.startswith("opentelemetry")]
        from opentelemetry import trace
        client.lookup(features)
        from opentelemetry.sdk.trace import TracerProvider
        trace.set_tracer_provider(TracerProvider())
        with trace.get_tracer("application").start_as_current_span("page") as page:
            client.lookup(features)
        print(f"{page.context.trace_id:032x}")
    """
    (trace,) = run_script(code, address=fleet.address, features=FEATURES)
    collector.wait_for(2, trace=trace, name="shardbag.shard")


def join_in_a_client(fleet, application, bags, direct=False):
    """The trace of each lookup, and its outcome. The first is made outside any span."""

    async def look_up(client, bag):
        with application.start_as_current_span("page") as page:
            (outcome,) = await asyncio.gather(client.lookup({"sum": [bag]}), return_exceptions=True)
        return ids_of(page)[0], outcome

    async def main():
        async with AsyncClient(fleet.address, direct=direct, **OPTIONS) as client:

            async def untraced():
                return await asyncio.gather(client.lookup(FEATURES))

            return (await asyncio.gather(untraced(), *[look_up(client, bag) for bag in bags]))[1:]

    return asyncio.run(main())


@pytest.mark.parametrize("direct", [False, True])
def test_a_batch_joined_in_a_client_links_to_its_members(fleet, collector, application, direct):
    traces = [trace for trace, _ in join_in_a_client(fleet, application, [[0, 3]] * 3, direct)]
    members = [collector.find(trace=trace, name="shardbag.lookup")[0] for trace in traces]
    outline = collector.outline(traces[0], members[0].id, 7 if direct else 9)
    assert outline == [("batch", FAN_OUT if direct else ROUTED)]
    (batch,) = collector.find(parent=members[0].id)
    assert batch.attributes["shardbag.lookups"] == 4
    assert batch.links == {member.id for member in members}
    assert [member.links for member in members] == [{batch.id}] * 3


def test_a_bad_member_fails_only_its_own_span(fleet, collector, application):
    (good, _), (bad, error) = join_in_a_client(fleet, application, [[0, 3], [99]])
    assert isinstance(error, InvalidRequest)
    assert collector.find(trace=bad, name="shardbag.lookup")[0].error == str(error)
    assert collector.find(trace=good, name="shardbag.lookup")[0].error == ""
    # The batch that failed, and then the lookup alone.
    outcomes = collector.wait_for(2, trace=good, name="shardbag.router")
    assert {span.attributes["shardbag.outcome"] for span in outcomes} == {"invalid_request", "ok"}


def test_a_batch_joined_in_the_router_is_sampled_if_any_member_is(fleet, collector):
    callers = [new_caller(flags) for flags in ("00", "01", "01")]
    with raw_stream(fleet.address, ROUTER_STREAM) as stream:
        stream.call(*[lookup_call(FEATURES) | headers for _, _, headers in callers])
    assert collector.outline(*callers[1][:2], 6) == [("router", [("batch", FAN_OUT)])]
    members = [collector.wait_for(1, parent=caller)[0] for _, caller, _ in callers[1:]]
    (batch,) = collector.find(parent=members[0].id)
    assert batch.attributes["shardbag.lookups"] == 3
    assert batch.links == {member.id for member in members}
    assert members[1].links == {batch.id}


def test_each_attempt_has_a_span_and_shows_in_the_timings(fleet, collector, counting_dir):
    with ExitStack() as stack:
        twin = stack.enter_context(shard(counting_dir, 1, 2))
        env = collector.variables("grpc")
        front = stack.enter_context(router([*fleet.shards, twin], "--local-bytes=0", env=env))
        front.wait_ready()
        wait_until(lambda: list(states(front).values()) == ["serving"] * 3, "it has all three")
        trace, _, headers = new_caller()
        with frozen(twin):  # Replicas take turns, so one of two lookups tries it first.
            body = {"features": {"sum": [[3]]}, "timings": True}
            answers = [json.loads(front.request("/v1/lookup", body, headers)[1]) for _ in range(2)]
        collector.wait_for(2, trace=trace, name="shardbag.router")
    call = max((each["timings"]["calls"][0] for each in answers), key=lambda c: c["attempts"])
    assert (call["attempts"], call["address"]) == (2, fleet.shards[1].address)
    assert call["stages"]["retries"] > 0.02
    assert sum(call["stages"].values()) == pytest.approx(call["seconds"], abs=1e-4)
    names = "server.port", "shardbag.attempt", "shardbag.outcome"
    attempts = collector.find(trace=trace, name="shardbag.call")
    seen = {tuple(span.attributes[name] for name in names) for span in attempts}
    assert (twin.port, "first", "cancelled") in seen
    assert seen & {(fleet.shards[1].port, reason, "ok") for reason in ("hedge", "stalled")}


def test_the_call_that_missed_the_deadline_is_marked(fleet, collector):
    trace, _, headers = new_caller()
    with frozen(fleet.shards[1]):
        body = {"features": FEATURES, "timeout": 0.3}
        assert fleet.router.request("/v1/lookup", body, headers)[0] == 504
    collector.wait_for(2, trace=trace, name="shardbag.call")
    calls = [span.attributes for span in collector.find(trace=trace, name="shardbag.call")]
    outcomes = {each["shardbag.shard"]: each["shardbag.outcome"] for each in calls}
    assert outcomes[1] == "deadline_exceeded"
    wait_until(lambda: set(states(fleet.router).values()) == {"serving"}, "it answers again")


@pytest.mark.heavy
@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
@pytest.mark.parametrize("state", ["dead", "hanging"])
def test_a_lost_collector_costs_no_lookup_and_little_else(fleet, protocol, state):
    with socket.create_server(("127.0.0.1", 0)) as never_accepts:
        port = never_accepts.getsockname()[1] if state == "hanging" else free_port()
        env = variables(protocol, port, OTEL_BSP_MAX_QUEUE_SIZE="16")
        env["OTEL_BSP_MAX_EXPORT_BATCH_SIZE"] = "16"
        with router(fleet.shards, "--slow-seconds=30", env=env).wait_ready() as front:
            with Client(front.address, **OPTIONS) as client:
                for _ in range(50):
                    assert client.lookup(FEATURES).values.tolist() == [[5, 5]]
            started = time.monotonic()
            assert front.stop() == 0
            assert time.monotonic() - started < 8  # One export alone may take 10 s.
            # One each from the exporter, the SDK's full queue, and the flush.
            assert 1 <= sum(" info " not in line for line in front.log().splitlines()) <= 3
            assert "Traceback" not in front.log()


@pytest.mark.heavy
def test_serve_and_its_children_send_their_last_spans_as_they_stop(counting_dir, collector):
    trace, caller, headers = new_caller()
    env = collector.variables("grpc", OTEL_BSP_SCHEDULE_DELAY="600000")
    with serve(counting_dir, "--shards=2", env=env) as served:
        over_http(served, headers)
        assert not collector.find(trace=trace)
        assert served.stop(signal.SIGINT) == 0
    assert collector.outline(trace, caller, 5) == [("router", FAN_OUT)]
    services = {span.service for span in collector.find(trace=trace)}
    assert services == {"shardbag-router", "shardbag-shard"}
