"""What a cluster looks like now, for `status`, the debug page and direct clients."""

from dataclasses import asdict

from shardbag import native
from shardbag.cluster.cluster import Cluster
from shardbag.cluster.served_model import ServedModel
from shardbag.cluster.status_poll import failure_of
from shardbag.request.request import Limits, Options
from shardbag.transport.connection import Connection
from shardbag.v1 import embeddings_pb2 as pb
from shardbag.v1.model_pb2 import VERSION_STATE_READY, ShardStatus


def describe_cluster(cluster: Cluster, limits: Limits, wanted: pb.GetClusterRequest) -> pb.Cluster:
    """For one model. On a root, if none is named and there is no default, for the shards alone."""
    catalog = cluster.catalog
    model = catalog.model_for(wanted.model) if wanted.model else catalog.find(None)
    report = pb.Cluster(
        problem=model.problem() if model else catalog.problem(),
        limits=asdict(limits),
        native=native.IMPLEMENTATION,
        is_root=catalog.is_root,
        default_model=catalog.default_name if catalog.is_root else "",
        models=[] if wanted.is_brief else summarize_models(cluster),
    )
    if model is not None and model.current is not None:
        served = model.version_for(Options(wanted.model or None)).model
        report.version_uid, report.plan_id = model.current.key
        report.version, report.model_name = served.version, served.name
        report.num_shards = served.plan.num_shards
    polled = cluster.polled
    for connection in sorted(polled, key=lambda each: (polled[each].status.slot, each.address)):
        if connection.ended is None:
            report.replicas.append(_describe_replica(cluster, model, connection))
            if wanted.is_brief:
                report.replicas[-1].status.ClearField("versions")
    for address, down in sorted(cluster.peers.problems.items()):
        # It gets no status, since direct clients dial every replica that has one.
        problem, last = str(down.error), cluster.last_seen.get(address)
        report.replicas.add(address=str(address), state="down", problem=problem, last_seen=last)
    return report


def summarize_models(cluster: Cluster) -> list[pb.ModelSummary]:
    return [
        pb.ModelSummary(
            name=name,
            version=model.current.model.version if model.current else 0,
            problem=(model.current and model.problem()) or model.load_failure() or model.problem(),
        )
        for name, model in cluster.catalog.by_name().items()
    ]


def _describe_replica(
    cluster: Cluster, model: ServedModel | None, connection: Connection
) -> pb.Replica:
    whole, refusal = cluster.polled[connection].status, cluster.refusals.get(connection, "")
    own = model.polled.get(connection) if model else None
    status = own.status if own else _without_models(whole)
    if connection.is_stalled:
        state, problem = "stalled", "it has stopped answering"
    elif whole.HasField("root") != cluster.catalog.is_root:
        serves = "a root of models" if whole.HasField("root") else "one model directory"
        state, problem = "foreign", f"it serves {serves}, unlike the shards that are in use"
    elif model is None:
        state, problem = "serving" if whole.root.has_started else "loading", refusal
    else:
        state, problem = _state_for(model, status, refusal)
    return pb.Replica(
        address=str(connection.address),
        server_name=connection.server_name,
        state=state,
        problem=problem or (whole.root.problem and f"new models: {whole.root.problem}"),
        status=status,
    )


def _without_models(whole: ShardStatus) -> ShardStatus:
    status = ShardStatus()
    status.CopyFrom(whole)
    for model in whole.models:
        status.device, status.kernel = model.device or status.device, model.kernel or status.kernel
    del status.models[:]
    return status


def _state_for(model: ServedModel, status: ShardStatus, refusal: str) -> tuple[str, str]:
    """A replica's state, and what is wrong with it, if anything."""
    current, failure = model.current, failure_of(status)
    ready = [held for held in status.versions if held.state == VERSION_STATE_READY]
    if current is not None and status.model_id not in ("", current.model.id):
        return "foreign", f"it holds another model, {status.model_name!r} with id {status.model_id}"
    if not ready:
        return "loading", failure
    if current is not None and current.key in [(held.version_uid, held.plan_id) for held in ready]:
        return "serving", failure or refusal
    holds = f"it holds version {ready[-1].version} under plan {ready[-1].plan_id}"
    return "standby", refusal or failure or holds
