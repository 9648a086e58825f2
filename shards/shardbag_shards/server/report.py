"""What a shard tells routers about its versions."""

from shardbag.v1 import model_pb2 as pb
from shardbag_shards.versions.manager import Keeper

_LONGEST_PROBLEM = 1000


def describe_versions(keeper: Keeper, status: pb.ShardStatus) -> None:
    """Fill in the part of the status that changes."""
    wanted, failures = keeper.wanted, keeper.failures.by_version
    status.activation.CopyFrom(
        pb.Activation(epoch=wanted.epoch, version=wanted.version, is_pinned=wanted.is_pinned)
    )
    status.problem = keeper.directory_problem[:_LONGEST_PROBLEM]
    newest_of = {loaded.copy: version for version, loaded in sorted(keeper.held.items())}
    for version in sorted({*keeper.held, *failures, keeper.loading or wanted.id}):
        entry = status.versions.add(version=version.number, version_uid=version.uid)
        if (loaded := keeper.held.get(version)) is not None:
            status.device, status.kernel = loaded.pooler.device, loaded.pooler.kernel
            entry.state, entry.plan_id = pb.VERSION_STATE_READY, loaded.model.plan.id
            entry.description_id = loaded.description_id
            entry.is_withdrawn = version in keeper.withdrawn
            if newest_of[loaded.copy] == version:
                entry.table_bytes = loaded.copy.overlay.nbytes
        elif version in failures:
            entry.state = pb.VERSION_STATE_FAILED
            entry.problem = str(failures[version].error)[:_LONGEST_PROBLEM]
        else:
            entry.state = pb.VERSION_STATE_LOADING
