"""One model on a shard, and what the shard tells routers about it."""

from dataclasses import dataclass, field

from shardbag.transport.windows import Window
from shardbag.v1 import model_pb2 as pb
from shardbag_shards.versions.manager import VersionManager

_LONGEST_PROBLEM = 1000


@dataclass(eq=False)
class HeldModel:
    """A model under its served name. On a root it may have a `problem` in place of versions."""

    name: str
    id: str = ""
    versions: VersionManager | None = None
    problem: str = ""
    is_removed: bool = False
    """Its folder has gone. It answers until routers have heard of that."""
    window: Window = field(default_factory=Window)

    def describe(self, status: pb.ShardStatus) -> None:
        """Fill in the part of a status that is about one model."""
        status.model_name, status.model_id, status.is_removed = self.name, self.id, self.is_removed
        status.model_problem = self.problem[:_LONGEST_PROBLEM]
        if self.versions is not None:
            _describe_versions(self.versions, status)
            _describe_lines(self.versions, status)


def _describe_lines(manager: VersionManager, status: pb.ShardStatus) -> None:
    lines = {head.line.uid: head.line for head in manager.needed_heads()}
    for version, loaded in manager.held.items():
        # The number of a version that was deleted by hand may now be another line's.
        if version not in manager.withdrawn:
            line = loaded.line
            lines[line.uid] = line.with_runs(lines.get(line.uid, line).runs)
    for uid, line in lines.items():
        runs = [number for run in line.runs for number in run]
        head = manager.heads[uid].newest.number if uid in manager.heads else 0
        status.lines.add(uid=uid, runs=runs, is_kept=uid in manager.wanted.kept, newest=head)


def _describe_versions(manager: VersionManager, status: pb.ShardStatus) -> None:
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
            entry.line_uid, entry.is_behind = loaded.line.uid, loaded.is_behind
            entry.is_withdrawn = version in manager.withdrawn
            if newest_of[loaded.copy] == version:
                entry.table_bytes = loaded.copy.overlay.nbytes
        elif version in failures:
            entry.state = pb.VERSION_STATE_FAILED
            entry.problem = str(failures[version].error)[:_LONGEST_PROBLEM]
        else:
            entry.state = pb.VERSION_STATE_LOADING
