"""Work that all ranks of a sharded model do together. A failure on one is raised on all."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist
from torch import nn

from shardbag.base.errors import Error
from shardbag.torch.collection import is_sharded, lineage

T = TypeVar("T")

Ask = Callable[[Any, Iterable[int]], list[Any]]
"""Puts a question to these ranks, and gives their answers."""


class _Outcome(NamedTuple):
    value: Any = None
    failure: Error | None = None

    def result(self) -> Any:
        if self.failure is not None:
            raise self.failure
        return self.value


class Ranks:
    """The processes that hold a model: only this one, unless the model is sharded.

    `with_copies` also counts those that train a whole copy each, under DistributedDataParallel.
    """

    def __init__(self, model: nn.Module, *, with_copies: bool = False) -> None:
        groups = _process_groups(model, with_copies) if isinstance(model, nn.Module) else iter(())
        self._group = next(groups, None)
        self.count = 1 if self._group is None else dist.get_world_size(self._group)
        self.rank = 0 if self._group is None else dist.get_rank(self._group)

    def each(self, work: Callable[[], T]) -> list[T]:
        """Run `work` on every rank, and give every rank all the results, which must be small."""
        if self.count == 1:
            return [work()]
        outcome, cause = self._attempt(work)
        outcomes: list[Any] = [None] * self.count
        dist.all_gather_object(outcomes, outcome, self._group)
        if cause is not None:
            raise cause
        return [each.result() for each in outcomes]

    def lead(self, work: Callable[[Ask], T], answer: Callable[[Any], Any]) -> T:
        """Run `work` on rank 0 while all ranks `answer` its questions. All get its result."""
        if self.rank != 0:
            return self._follow(answer)  # type: ignore[no-any-return]

        def ask(question: Any, ranks: Iterable[int]) -> list[Any]:
            asked = sorted(set(ranks))
            # Every rank hears every question, so none waits long enough for its group to time out.
            self._broadcast((question, asked))
            outcomes = [self._receive(rank) for rank in asked if rank != 0]
            own = [answer(question)] if 0 in asked else []
            return own + [outcome.result() for outcome in outcomes]

        outcome, cause = self._attempt(lambda: work(ask))
        self._broadcast(outcome)
        if cause is not None:
            raise cause
        return outcome.result()  # type: ignore[no-any-return]

    def _follow(self, answer: Callable[[Any], Any]) -> Any:
        while not isinstance(message := self._broadcast(None), _Outcome):
            question, asked = message
            if self.rank in asked:
                outcome, _ = self._attempt(answer, question)
                dist.send_object_list([outcome], group=self._group, group_dst=0)
        return message.result()

    def _attempt(
        self, work: Callable[..., Any], *arguments: Any
    ) -> tuple[_Outcome, BaseException | None]:
        """What to tell the other ranks, and the exception, if any, as it was raised here."""
        try:
            return _Outcome(work(*arguments)), None
        except BaseException as error:
            if isinstance(error, Error):
                told = type(error)(f"on rank {self.rank}: {error}")
            else:
                told = Error(f"on rank {self.rank}: {type(error).__name__}: {error}")
            return _Outcome(failure=told), error

    def _broadcast(self, message: Any) -> Any:
        box = [message]
        if self.count > 1:
            dist.broadcast_object_list(box, group=self._group, group_src=0)
        return box[0]

    def _receive(self, rank: int) -> Any:
        box = [None]
        dist.recv_object_list(box, group=self._group, group_src=rank)
        return box[0]


def _process_groups(module: Any, with_copies: bool) -> Iterator[Any]:
    """Looks only at what all ranks have in common, so that they agree on working together."""
    is_parallel = "torchrec.distributed.model_parallel.DistributedModelParallel" in lineage(module)
    if (is_parallel or is_sharded(module)) and hasattr(module, "_env"):
        yield module._env.process_group
    for child in module.children():
        yield from _process_groups(child, with_copies)
    if any(hasattr(weight, "device_mesh") for weight in module._parameters.values()):
        yield dist.group.WORLD
    if with_copies and isinstance(module, nn.parallel.DistributedDataParallel):
        yield module.process_group
