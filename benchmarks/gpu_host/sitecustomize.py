"""Gives a shard, of today's code or the release's, a GPU whose work takes no time.

It runs its GPU code on CPU tensors. The kernel, and the copies that a GPU makes by itself, do
nothing, so its answers are meaningless. Every copy that the host would make is still made.
"""

import os
import sys


def _use_an_idle_gpu() -> None:
    import torch

    from shardbag_shards.kernels import choose

    class IdleKernel:
        name, tolerance = "fbgemm", 0

        def __init__(self, _name, rows, pieces):
            self.rows, self.pieces = rows, pieces

        def prepare(self, pieces):
            width = sum(self.pieces[at].dim for at in pieces)
            return lambda ids, offsets, weights, half: torch.empty(
                (len(offsets) - 1) // len(pieces), width, dtype=torch.half if half else torch.float
            )

    filled, upload = {}, choose.upload

    def copy(target, source, non_blocking=False):
        # Memory that was never written is one shared page of zeros, and too quick to read.
        if filled.get(target.data_ptr(), 0) < target.nbytes:
            filled[target.data_ptr()] = target.zero_().nbytes
        return target

    def upload_and_go_idle(*arguments):
        uploaded = upload(*arguments)
        torch.Tensor.copy_ = copy
        torch.Tensor.index_select = lambda rows, _, at: rows.new_empty(len(at), *rows.shape[1:])
        torch.cat = lambda parts: parts[0].new_empty(sum(map(len, parts)))
        return uploaded

    choose.upload, choose.load_kernel = upload_and_go_idle, IdleKernel
    choose.self_check = lambda *_: None
    choose.choose_gpu = lambda *_: torch.device("cpu")
    if hasattr(choose, "open_staged"):  # The release knows a GPU by its name.
        from shardbag_shards import workers

        workers._is_cpu_fbgemm = lambda _: False
        choose.open_on_host = lambda buffer, pieces, kernel, room: choose.open_staged(
            buffer, pieces, kernel, torch.device("cpu"), room
        )


def _leave_only_grpc() -> None:
    """Answers each batch with a frame as large as an earlier one of its size got, unread."""
    import torch

    from shardbag.transport.outbox import reply_in_frames
    from shardbag_shards.kernels.gpu.device import open_gpu
    from shardbag_shards.server.shard import Shard

    pool, answer, known = Shard._pool, Shard._answer, {}

    def remember(self, call, found, reply):
        if reply.messages:
            known[len(call.request)] = [sum(map(len, reply.data))]
        return answer(self, call, found, reply)

    def answer_unread(self, call):
        if (sizes := known.get(len(call.request))) is None:
            return pool(self, call)
        allocate = open_gpu(torch.device("cpu")).pinned.allocate
        return reply_in_frames(call.call_id, b"", sizes, allocate)

    Shard._pool, Shard._answer = answer_unread, remember


try:
    _use_an_idle_gpu()
    if os.environ.get("SHARDBAG_BENCHMARK_FLOOR"):
        _leave_only_grpc()
except Exception as error:
    # Python would only print it, and the shard would then pool for real.
    print(f"cannot stand in for a GPU: {error!r}", file=sys.stderr)
    os._exit(1)
