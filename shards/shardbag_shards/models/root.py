"""The models of a root, which come and go as its subfolders do."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from shardbag.base.errors import Error
from shardbag.planner.sharing import left_out
from shardbag.store.root import Root
from shardbag.v1.model_pb2 import ShardStatus
from shardbag.v1.shards_pb2 import StatusRequest
from shardbag_shards.models.folder import Folder, ShardSettings
from shardbag_shards.models.held_model import HeldModel
from shardbag_shards.models.member import Member
from shardbag_shards.versions.manager import LISTEN_SECONDS
from shardbag_shards.versions.memory import SharedMemory

log = logging.getLogger(__name__)

# Quiet folders are polled at this pace between them, however many there are.
_QUIET_POLLS_A_SECOND = 10
# Readiness, leases and removals move on without a poll, so they are looked at this often.
_RECHECK_SECONDS = 0.2
# One model's slow load or storage must not take the threads that the others poll and load on.
_THREADS = 256


class RootOfModels:
    """The `Models` of a root. One that is damaged or does not fit stops no other."""

    only_name = ""

    def __init__(self, root: Root, default_model: str, settings: ShardSettings) -> None:
        root.check()
        self._root, self._default_model, self._settings = root, default_model, settings
        self._memory = SharedMemory()
        self._folders: dict[str, Folder] = {}
        self._members: dict[str, Member] = {}
        self._polls: dict[str, asyncio.Task[None]] = {}
        self._on_change: Callable[[], None] = lambda: None
        self._problem = ""
        self._has_looked = self._has_heard = False
        self._listen_until = time.monotonic() + LISTEN_SECONDS

    @property
    def all(self) -> list[HeldModel]:
        return [member.model for member in self._members.values()]

    @property
    def are_several(self) -> bool:
        return len(self._members) > 1

    def find(self, name: str) -> HeldModel | None:
        member = self._members.get(name or self._default_model)
        return member.model if member else None

    def answer_status(self, request: StatusRequest, status: ShardStatus) -> None:
        self._record_leases(request)
        if not request.knows_roots:
            if model := self.find(""):
                model.describe(status)
            else:
                status.problem = "it serves a root with no default model; upgrade this caller"
            return
        root, wanted = status.root, set(request.only_models)
        root.default_model, root.problem = self._default_model, self._problem
        root.has_looked, root.has_started = self._has_looked, self._memory.is_serving
        for name, member in self._members.items():
            if name in wanted or not request.is_filtered:
                member.model.describe(status.models.add())

    def why_unready(self) -> str:
        """Until every model has had its try. Failures hold it back only if all leased ones fail."""
        if not self._has_looked:
            return f"looking for models in {self._root}"
        for name, member in self._members.items():
            versions = member.model.versions
            if versions is None and not member.model.problem:
                return "waiting to hear which models routers use"
            if versions is not None and (reason := versions.why_unready(may_fail=True)):
                return f"model {name!r}: {reason}"
        leased = [member for member in self._members.values() if member.is_leased]
        if leased and not any(member.has_rows for member in leased):
            return "none of the models that routers serve could be loaded"
        return ""

    async def run(self, on_change: Callable[[], None], set_ready: Callable[[], None]) -> None:
        self._on_change = on_change
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS, "model"))
        await self._look()
        await asyncio.gather(*self._polls.values())
        self._has_looked = True
        on_change()
        watching = asyncio.create_task(self._watch())
        try:
            while not watching.done():
                await self._share_memory()
                if not self._memory.is_serving and not self.why_unready():
                    self._memory.is_serving = True
                    set_ready()
                    on_change()
                await asyncio.sleep(_RECHECK_SECONDS if self._memory.is_serving else 0.02)
            watching.result()
        finally:
            watching.cancel()

    def _record_leases(self, request: StatusRequest) -> None:
        """A caller's leases replace all that it had, also on models that it no longer names."""
        self._has_heard |= self._has_looked
        by_name = {each.name: each for each in request.models}
        for name, member in self._members.items():
            own = StatusRequest(caller=request.caller)
            if name in by_name:
                own.model_id = by_name[name].model_id
                own.leases.extend(by_name[name].leases)
            elif name == self._default_model and not request.knows_roots:
                own = request
            member.record_leases(own)

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(self._settings.retention.poll_seconds)
            await self._look()

    async def _look(self) -> None:
        """List the root, and start a poll of each model that is due for one."""
        for name in [name for name, task in self._polls.items() if task.done()]:
            self._polls.pop(name).result()
        try:
            due = await asyncio.to_thread(self._list, set(self._polls))
        except Error as error:
            self._set_problem(str(error))  # A listing that fails removes no model.
            return
        self._set_problem("")
        for name in self._members.keys() - self._folders.keys():
            self._members[name].set_removed(True)
        for folder in due:
            self._polls[folder.name] = asyncio.create_task(self._poll(folder))

    def _list(self, busy: set[str]) -> list[Folder]:
        self._folders = folders = {
            name: self._folders.get(name) or Folder(name, self._root.directory(name))
            for name in self._root.names()
        }
        quiet_seconds = len(folders) / _QUIET_POLLS_A_SECOND
        return [f for name, f in folders.items() if name not in busy and f.is_due(quiet_seconds)]

    async def _poll(self, folder: Folder) -> None:
        has_versions = await asyncio.to_thread(folder.has_versions)
        if (member := self._members.get(folder.name)) is None and has_versions:
            member = Member(folder, self._settings, self._memory, self._on_change)
            await member.poll()
            self._members[folder.name] = member
            self._on_change()
        elif member is not None and has_versions:
            await member.poll()
        elif member is not None:
            member.set_removed(True)

    async def _share_memory(self) -> None:
        """Let go of removed models, and start or stop the others as memory allows."""
        for name, member in list(self._members.items()):
            member.raise_if_failed()
            if member.is_done:
                del self._members[name]
                self._folders.pop(name, None)  # So that a model in its place is seen at once.
                self._on_change()
                await member.stop()
        members = {name: member for name, member in self._members.items() if member.needs}
        needs = {name: member.needs or [] for name, member in members.items()}
        leased = {name for name, member in members.items() if member.is_leased}
        refused = left_out(needs, limit := self._settings.planning.memory, leased)
        is_contested = limit is not None and not self._memory.is_serving
        if is_contested and not self._has_heard and time.monotonic() < self._listen_until:
            return  # Only routers know which models and versions are in use.
        for name in refused:
            await members[name].stop(refused[name])
        is_leased_only = is_contested and any(each.lacks_leased for each in members.values())
        for name in members.keys() - refused.keys():
            if name in leased or not is_leased_only:
                members[name].start(is_leased_only)

    def _set_problem(self, problem: str) -> None:
        if problem != self._problem:
            if problem:
                log.error("cannot look for models: %s", problem)
            self._problem = problem
            self._on_change()
