"""What a cluster looks like now, for `status`, the debug page and direct clients."""

from dataclasses import asdict

from shardbag import native
from shardbag.cluster.cluster import Cluster
from shardbag.cluster.status_poll import failure_of
from shardbag.request.request import Limits
from shardbag.transport.connection import Connection
from shardbag.v1 import embeddings_pb2 as pb
from shardbag.v1.model_pb2 import VERSION_STATE_READY, ShardStatus


def describe_cluster(cluster: Cluster, limits: Limits) -> pb.Cluster:
    report = pb.Cluster(
        problem=cluster.model.problem(), limits=asdict(limits), native=native.IMPLEMENTATION
    )
    if cluster.model.current is not None:
        model = cluster.model.current.model
        report.version_uid, report.plan_id = cluster.model.current.key
        report.version, report.model_name = model.version, model.name
        report.num_shards = model.plan.num_shards
    polled = cluster.polled
    for connection in sorted(polled, key=lambda each: (polled[each].status.slot, each.address)):
        status = polled[connection].status
        if connection.ended is None:
            state, problem = replica_state(cluster, connection, status)
            report.replicas.add(
                address=str(connection.address),
                server_name=connection.server_name,
                state=state,
                problem=problem,
                status=status,
            )
    for address, down in sorted(cluster.peers.problems.items()):
        report.replicas.add(address=str(address), state="down", problem=str(down.error))
    return report


def replica_state(cluster: Cluster, connection: Connection, status: ShardStatus) -> tuple[str, str]:
    """A replica's state, and what is wrong with it, if anything."""
    current = cluster.model.current
    failure = failure_of(status)
    ready = [held for held in status.versions if held.state == VERSION_STATE_READY]
    if connection.is_stalled:
        return "stalled", "it has stopped answering"
    if current is not None and status.model_id != current.model.id:
        return "foreign", f"it holds another model, {status.model_name!r} with id {status.model_id}"
    if not ready:
        return "loading", failure
    if current is not None and current.key in [(held.version_uid, held.plan_id) for held in ready]:
        return "serving", failure or cluster.refusals.get(connection, "")
    holds = f"it holds version {ready[-1].version} under plan {ready[-1].plan_id}"
    return "standby", cluster.refusals.get(connection) or failure or holds
