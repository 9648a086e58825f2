"""What a shard tells routers about its versions."""

from shardbag.v1 import model_pb2 as pb
from shardbag_shards.keeper import Keeper

_LONGEST_PROBLEM = 1000


def describe_versions(keeper: Keeper, status: pb.ShardStatus) -> None:
    """Fill in the part of the status that changes."""
    wanted, failures = keeper.wanted, keeper.failures.by_version
    status.activation.CopyFrom(pb.Activation(**wanted._asdict()))
    status.problem = keeper.directory_problem[:_LONGEST_PROBLEM]
    newest_of = {loaded.copy: version for version, loaded in sorted(keeper.held.items())}
    for version in sorted({*keeper.held, *failures, keeper.loading or wanted.version}):
        if (loaded := keeper.held.get(version)) is not None:
            status.device, status.kernel = loaded.pooler.device, loaded.pooler.kernel
            status.versions.add(
                version=version,
                version_uid=loaded.model.version_uid,
                plan_id=loaded.model.plan.id,
                state=pb.VERSION_STATE_READY,
                table_bytes=loaded.copy.overlay.nbytes if newest_of[loaded.copy] == version else 0,
                description_id=loaded.description_id,
            )
        elif version in failures:
            problem = str(failures[version].error)[:_LONGEST_PROBLEM]
            status.versions.add(version=version, state=pb.VERSION_STATE_FAILED, problem=problem)
        else:
            status.versions.add(version=version, state=pb.VERSION_STATE_LOADING)
