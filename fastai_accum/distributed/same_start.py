"""Check that the processes share one dataset, and give them the same weights outside the model"""

from weakref import WeakKeyDictionary

import torch
from fastai.learner import Learner
from torch import Tensor

from fastai_accum.core.loaders import is_stream, samples_in_epoch
from fastai_accum.loss.stock import loss_modules
from fastai_accum.utils.fastai_private import optimized
from fastai_accum.utils.replicas import Replicas
from fastai_accum.utils.summaries import have_same_data, summarise_data

_COMPARED: WeakKeyDictionary[Learner, set[int]] = WeakKeyDictionary()


def refuse_other_data(learn: Learner, replicas: Replicas) -> None:
    "Raise in every process unless all of them hold the same training samples and the same validation samples."
    compared = _COMPARED.setdefault(learn, set())
    for name, dl in zip(("training", "validation"), learn.dls.loaders, strict=False):
        key = id(getattr(dl, "dataset", dl))
        own = None if key in compared or is_stream(dl) else (samples_in_epoch(dl), summarise_data(dl))
        everyones = [each for each in replicas.exchange(own) if each]
        if any(length != everyones[0][0] or not have_same_data(data, everyones[0][1]) for length, data in everyones):
            raise ValueError(
                f"The processes hold different {name} samples, or hold them in another order, so they cannot divide "
                "them. Make the same split in each: give the splitter a seed, as in RandomSplitter(seed=42), and sort "
                "any list of files."
            )
        compared.add(key)


def share_other_weights(learn: Learner, replicas: Replicas) -> None:
    "Give every process the first one's values for the loss's tensors, and for all else that trains outside the model."
    inside = {*learn.model.parameters(), *learn.model.buffers()}
    held = [each for loss in loss_modules(learn.loss_func) for each in (*loss.parameters(), *loss.buffers())]
    others: list[Tensor] = [each for each in dict.fromkeys([*held, *optimized(learn.opt)]) if each not in inside]
    firsts = replicas.exchange_tensors(None if replicas.rank else others, torch.device("cpu"))[0]
    for own, first in zip(others, firsts, strict=True) if replicas.rank else ():
        own.detach().copy_(first)
