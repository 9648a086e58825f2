"""What a shard tells routers about its versions."""

from shardbag.v1 import model_pb2 as pb
from shardbag_shards.versions.manager import VersionManager

_LONGEST_PROBLEM = 1000


def describe_versions(manager: VersionManager, status: pb.ShardStatus) -> None:
    """Fill in the part of the status that changes."""
    wanted, failures = manager.wanted, manager.failures.by_version
    status.activation.CopyFrom(
        pb.Activation(epoch=wanted.epoch, version=wanted.version, is_pinned=wanted.is_pinned)
    )
    status.problem = manager.directory_problem[:_LONGEST_PROBLEM]
    # Versions that share a copy of the rows must report its bytes only once.
    newest_of = {loaded.copy: version for version, loaded in sorted(manager.held.items())}
    for version in sorted({*manager.held, *failures, manager.loading or wanted.id}):
        entry = status.versions.add(version=version.number, version_uid=version.uid)
        if (loaded := manager.held.get(version)) is not None:
            status.device, status.kernel = loaded.pooler.device, loaded.pooler.kernel
            entry.state, entry.plan_id = pb.VERSION_STATE_READY, loaded.model.plan.id
            entry.description_id = loaded.description_id
            entry.is_withdrawn = version in manager.withdrawn
            if newest_of[loaded.copy] == version:
                entry.table_bytes = loaded.copy.overlay.nbytes
        elif version in failures:
            entry.state = pb.VERSION_STATE_FAILED
            entry.problem = str(failures[version].error)[:_LONGEST_PROBLEM]
        else:
            entry.state = pb.VERSION_STATE_LOADING
