"""Run a module on the pieces of a batch, as often as is needed, as if it had run once on all of them"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from fastcore.basics import noop
from torch import Tensor, nn

from fastai_accum.batch.rows import Batch
from fastai_accum.model.examination import Named, Verdict
from fastai_accum.model.norms import Statistics
from fastai_accum.model.outputs import CannotSplit, prepared
from fastai_accum.model.recurrent import HiddenState, recurrent_cores
from fastai_accum.model.verdicts import Tested
from fastai_accum.utils.classes import is_a
from fastai_accum.utils.nests import map_tensors
from fastai_accum.utils.snapshot import Place, RandomState, Snapshot
from fastai_accum.utils.torch_private import BatchNorm, next_graph_number


@contextmanager
def dropping_graph() -> Iterator[None]:
    "Free all that the block has saved for a backward pass when it ends, even if a hook has kept one of its results."
    kept: list[Tensor] = []

    def pack(tensor: Tensor) -> int:
        kept.append(tensor)
        return len(kept) - 1

    def unpack(index: int) -> Tensor:
        if not kept:
            raise ValueError(
                "The loss uses a value that the model computed but did not return, and it is that of one micro-batch. "
                "Return it from forward, or name the layers around it with MicroBatch(modules=[...])."
            )
        return kept[index]

    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            yield
    finally:
        kept.clear()


class Passes:
    "The runs of `module`, through `call`, on the pieces of one batch."

    def __init__(
        self,
        module: nn.Module,
        call: Callable[[Any], Any],
        tested: Tested,
        pieces: list[Batch],  # those that are known ahead
        statistics: Statistics,
        retest: Callable[[Batch, bool], Verdict] | None,  # it is given a piece, and whether that drew random numbers
        streams: int = 0,  # the rows of a recurrent state that is to be split with the batch
    ) -> None:
        self.module, self.pieces, self.statistics = module, pieces, statistics
        self.call, self._tested, self._retest = call, tested, retest
        self._hidden = HiddenState(recurrent_cores(module), streams) if streams and self.verdict.has_cores else None
        self.start, self._moving = self.snapshot(), Snapshot(places=self._places(self.verdict.moving))
        self._settled = self.start  # the state that BatchNorm's latest pass has left
        self.shrunk: Callable[[Any], Any] = noop  # it may take the values from outputs that nobody is expected to read
        self.on_graph: Callable[[Any, int], None] = (
            noop  # it is shown a first pass's outputs, and their first node's number
        )

    @property
    def verdict(self) -> Verdict:
        return self._tested.verdict

    def _places(self, names: Iterable[Named]) -> list[Place]:
        return [(self.module.get_submodule(path), name) for path, name in names]

    def snapshot(self) -> Snapshot:
        "Return the module's present state. Only what it is known to change is looked at closely."
        return Snapshot(self.module, closely={owner for owner, _ in self._places(self.verdict.changing)})

    def settle(self) -> None:
        "Let BatchNorm make the passes that it needs before the one whose outputs count."

        def run(count: int) -> None:
            for index, piece in enumerate(self.pieces[:count]):
                with dropping_graph():
                    self.run(index, piece, is_first=True)
            self._settled = self.snapshot()
            self.start.restore()

        self.statistics.settle(run, [piece.samples for piece in self.pieces])

    def first_run(self, index: int, piece: Batch) -> Any:
        "Return the `prepared` output of `piece`, from the pass that counts."
        if (known := self.statistics.known_output(index)) is None:
            return self.run(index, piece, is_first=True)
        if piece is self.pieces[-1]:
            self._settled.restore()
        return known

    def run(self, index: int, piece: Batch, is_first: bool = False) -> Any:
        "Return the `prepared` output of `piece`. In a first pass, the module is tested again if it takes a new path."
        verdict, path, first = self.verdict, 0, next_graph_number()

        def output() -> Any:
            nonlocal path
            xb = piece.xb if piece.trimmed is None else piece.trimmed
            result = self.call(map_tensors(torch.clone, xb) if verdict.changes_inputs else xb)
            path, result = next_graph_number() - first, self.shrunk(result)
            result = result if piece.trimmed is None else piece.padded(result)
            return prepared(verdict.axes, result, piece) if verdict.has_numbers else result

        if verdict.moving:
            self._moving.restore()
        torch.clear_autocast_cache()  # the casts in it belong to another piece's graph
        random_state = RandomState()
        with self._hidden.of_piece(index, piece) if self._hidden else nullcontext():
            result = self.statistics.piece(index, output)
        if is_first:
            self.on_graph(result, first)
        if is_first and self._retest:
            is_new = torch.is_grad_enabled() and self._tested.wants_test(path)
            if is_new or (index in (0, len(self.pieces) - 1) and self._has_new_state()):
                self._test_again(piece, random_state)
        return result

    def _has_new_state(self) -> bool:
        known = set(self._places(self.verdict.changing))
        changed = [owner for owner, _ in self.start.changed(by_value=False) - known]
        return not all(isinstance(owner, BatchNorm) or is_a(owner, "AWD_LSTM") for owner in changed)

    def _test_again(self, piece: Batch, random_state: RandomState) -> None:
        "The piece starts from the same random state, so that a toss of a coin falls as it did."
        assert self._retest is not None
        now, has_drawn = self.snapshot(), random_state.has_moved()
        paths = {each: path for path, each in self.module.named_modules()}
        changed = {(paths[owner], name) for owner, name in self.start.changed(False) if owner in paths}
        self.start.restore()
        random_state.restore()
        try:
            found = self._retest(piece if piece.trimmed is None else Batch(piece.trimmed, (), piece.samples), has_drawn)
            if not found.has_failed:
                self._tested.verdict = replace(found, changing=found.changing | changed | self.verdict.changing)
            self._moving = Snapshot(places=self._places(self.verdict.moving))
        finally:
            now.restore()
        if found.obstacle:
            raise CannotSplit(found.obstacle)

    def end_forward(self) -> None:
        "Leave the module as one call on the whole batch would have."
        torch.clear_autocast_cache()
        if self._hidden:
            self._hidden.join()
        self.statistics.end_forward()
