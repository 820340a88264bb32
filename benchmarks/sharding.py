"""Sharding

The Llama of the last section on two processes of one thread each, on one machine's CPU, over gloo. Each takes 8 micro-
batches of one row of 32 tokens for an update. The error is that of one update under SGD, against plain fastai on all 16
rows in one process. The rest is under Adam. The peak is the larger of the processes': its weights plus what torch's
profiler saw in a whole fit of two updates, over that of one process under `MicroBatch(1)`. It errs upwards, since the
profiler misses what gloo's threads free. Collectives are those of one update, counted by the profiler on a narrow copy
of the model. Times are of a whole fit of three updates, in 3 rounds. The loop is written by hand on `fully_shard`, with
torch's Adam.
"""

import copy
import gc
import os
import warnings
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from common import interleaved, launched, megabytes, quiet_learner, ratio, table
from fastai.basics import SGD, Adam, noop
from fastai.callback.progress import ProgressCallback
from stepping import OwnLoss, llama
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.profiler._utils import traverse_dfs

from fastai_accum import AccumulateGradients, MicroBatch, hf_learner

LOOP = "FSDP2 loop, syncing each micro-batch"


def learner(model: nn.Module, batches: list[Tensor], callback: Any, opt: Any) -> Any:
    learn = hf_learner(model, [{"input_ids": ids, "labels": ids} for ids in batches], cbs=[callback], opt_func=opt)
    learn.logger = noop
    return learn.remove_cb(ProgressCallback)


def ours(is_split: bool, model: nn.Module, ids: Tensor, updates: int, is_adam: bool) -> Any:
    callback, size = (MicroBatch(1), len(ids) // 2) if is_split else (AccumulateGradients(len(ids)), 1)
    learn = learner(model, list(ids.split(size)) * updates, callback, Adam if is_adam else SGD)
    return partial(learn.to_sharded().fit, 1)


def by_hand(always_syncs: bool, model: Any, ids: Tensor, updates: int, is_adam: bool) -> Any:
    mesh, rows = init_device_mesh("cpu", (2,)), ids.chunk(2)[dist.get_rank()].split(1)
    for unit in [*model.model.layers, model]:
        fully_shard(unit, mesh=mesh)
    optimizer = (torch.optim.Adam if is_adam else torch.optim.SGD)(model.parameters())

    def fit(lr: float) -> None:
        optimizer.param_groups[0]["lr"] = lr
        for row in rows * updates:
            model.set_requires_gradient_sync(always_syncs or row is rows[-1])
            (model(input_ids=row, labels=row, use_cache=False).loss / len(rows)).backward()
            if row is rows[-1]:
                optimizer.step()
                optimizer.zero_grad()

    return fit


WAYS = {
    LOOP: partial(by_hand, True),
    "FSDP2 loop, syncing the last": partial(by_hand, False),
    "`to_sharded`, `AccumulateGradients`": partial(ours, False),
    "`to_sharded`, `MicroBatch(1)`": partial(ours, True),
}


def profiled_peak(run: Any) -> int:
    "The profiler misses what gloo's own threads free. Such a block counts until its place is given out again."
    gc.collect()
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    events = traverse_dfs(profile.profiler.kineto_results.experimental_event_tree())
    blocks: dict[int, int] = {}
    peak = 0
    for event in sorted((each for each in events if each.name == "[memory]"), key=lambda each: each.start_time_ns):
        start, size = event.extra_fields.ptr, event.extra_fields.alloc_size
        if abs(size) >= 1024:
            blocks = {at: own for at, own in blocks.items() if at + own <= start or start + abs(size) <= at}
            blocks |= {start: size} if size > 0 else {}
            peak = max(peak, sum(blocks.values()))
    return peak


def measure() -> str:
    def moved(model: nn.Module) -> Tensor:
        whole = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in model.parameters()]
        return torch.cat([(new - old).detach().flatten() for new, old in zip(whole, start.parameters(), strict=True)])

    def error(way: Any) -> str:
        way(model := copy.deepcopy(start), ids[:16], 1, False)(10.0)
        return f"{(moved(model) - expected).norm() / expected.norm():.0e}"

    def peak(way: Any) -> str:
        fit = way(model := copy.deepcopy(start), ids[:16], 2, True)
        held = torch.tensor(sum(each.to_local().nbytes for each in model.parameters()))
        dist.all_reduce(held.add_(profiled_peak(partial(fit, 1e-4))), dist.ReduceOp.MAX)
        return f"{held / single:.2f}× ({held / size:.2f})"

    def collectives(way: Any, micro_batches: int) -> int:
        counts = []
        for updates in 1, 2:
            fit = way(llama(width=16), ids[: 2 * micro_batches], updates, False)
            with torch.profiler.profile() as profile:
                fit(1e-4)
            counts.append(sum(each.name().startswith("c10d::") for each in profile.profiler.kineto_results.events()))
        return counts[1] - counts[0]

    torch.manual_seed(0)
    start, ids = llama(), torch.randint(4000, (32, 32))
    size = sum(each.nbytes for each in start.parameters())
    with patch.dict(os.environ, WORLD_SIZE="0", RANK="0"):
        plain = quiet_learner(OwnLoss(copy.deepcopy(start)), [(ids[:16], ids[:16])], lambda loss, _: loss)
        plain.fit(1, 10.0)
        expected = moved(plain.model)
        single = size + profiled_peak(
            partial(learner(copy.deepcopy(start), [ids[:16]] * 2, MicroBatch(1), Adam).fit, 1)
        )
    fits = {name: partial(way(copy.deepcopy(start), ids[:16], 3, True), 1e-4) for name, way in WAYS.items()}
    seconds = interleaved(fits, 3, warm_up=False)
    fits.clear()
    rows = [
        [name, error(way), peak(way), collectives(way, 2), collectives(way, 16), ratio(seconds[name], seconds[LOOP])]
        for name, way in WAYS.items()
    ]
    header = ["error", "peak (in weights)", "collectives, 2 micro-batches", "16", "time"]
    return table([f"one process: {megabytes(single)}", *header], rows)


def run() -> list[str]:
    return [launched(__file__, 2)]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo")
    result = measure()
    if dist.get_rank() == 0:
        print("RESULT", result)
    dist.destroy_process_group()
