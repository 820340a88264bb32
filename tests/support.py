"""Small float64 learners, and the comparison with plain fastai on real large batches."""

import copy
import gc
import warnings
from functools import partial
from itertools import accumulate

import torch
import torch.nn.functional as F
from fastai.basics import SGD, Adam, Callback, DataLoader, DataLoaders, Learner, get_model, noop
from fastai.callback.core import CancelStepException, CancelValidException
from fastai.callback.fp16 import MixedPrecision
from fastai.callback.progress import ProgressCallback
from torch import nn

from fastai_accum import AccumulateGradients, AccumulationWarning

EXACT = 1e-9
EXACT_FLOAT32 = 1e-5
OPTIMIZERS = {"sgd": partial(SGD, mom=0.9), "adam": Adam}


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def mlp(outputs=3, inputs=5):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs)).double()


def classes(n=37):
    return randn(n, 5), torch.randint(3, (n,))


def padded_tokens(n=37, length=6, ignore=-100, shortest=0):
    "Inputs of shape (n, length, 5), and targets 0 to 2 padded with `ignore`."
    kept = torch.arange(length) < torch.randint(shortest, length + 1, (n, 1))
    kept[::4, 0] = True  # no window of the reference is 0/0
    return randn(n, length, 5), torch.randint(3, (n, length)).where(kept, ignore)


class ClassesFirst(nn.Module):
    "A per-token model with outputs of shape (n, classes, length), as torch's losses want."

    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, x):
        return self.body(x).movedim(-1, 1)


def loader(data, bs):
    "Batches of `bs`, or of the sizes that it lists."
    if isinstance(bs, int):
        return DataLoader(list(zip(*data, strict=True)), bs=bs)
    return list(zip(*(tensor.split(bs) for tensor in data), strict=True))


def uneven_loader(data, bs):
    "Batches that cannot be joined: every other one has a spare column, which `Cropping` leaves out."
    return [(F.pad(x, (0, index % 2)), *others) for index, (x, *others) in enumerate(loader(data, bs))]


class Cropping(nn.Module):
    def __init__(self, body, width=5):
        super().__init__()
        self.body, self.width = body, width

    def forward(self, x, *others):
        return self.body(x[..., : self.width], *others)


def learner(model, data, bs, loss, cbs=(), opt=OPTIMIZERS["sgd"], n_inp=None, progress=False, **kwargs):
    "A quiet learner on copies of `model` and `loss`. `data` is a tuple of tensors, or a loader."
    dls = DataLoaders(*(loader(data, bs) if isinstance(data, tuple) else data for _ in range(2)))
    dls._device = torch.device("cpu")
    if n_inp:
        dls.n_inp = n_inp
    learn = Learner(dls, copy.deepcopy(model), copy.deepcopy(loss), opt, cbs=list(cbs), **{"lr": 0.05, **kwargs})
    if not progress:
        learn.remove_cb(ProgressCallback)
    learn.logger = noop
    return learn


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def error(learn, reference, start):
    moved = weights(reference.model) - weights(start)
    assert moved.norm() > 0
    return float((weights(learn.model) - weights(reference.model)).norm() / moved.norm())


def fit_two_epochs(learn):
    learn.fit(2)


def trained_pair(model, data, loss, cbs=None, bs=4, window=16, shared=list, fit=fit_two_epochs, **kwargs):
    "Ours and the reference after the same training. `shared` makes the callbacks that both have."
    reference_loss = kwargs.pop("reference_loss", loss)
    ours = learner(model, data, bs, loss, [*(cbs or [AccumulateGradients(window)]), *shared()], **kwargs)
    reference = learner(model, data, window, reference_loss, shared(), **kwargs)
    for learn in ours, reference:
        torch.manual_seed(1)
        fit(learn)
    return ours, reference


def accumulation_error(model, *args, **kwargs):
    return error(*trained_pair(model, *args, **kwargs), model)


def one_by_one_pair(model, data, loss, cbs=None, bs=4, shared=list, **kwargs):
    "The same as `trained_pair`, on batches that cannot be joined."
    model = Cropping(model, data[0].shape[-1])
    batches = uneven_loader(data, [len(each) for each in data[0].split(bs)])
    ours = learner(model, batches, None, loss, [*(cbs or [AccumulateGradients(16)]), *shared()], **kwargs)
    reference = learner(model, data, 16, loss, shared(), **kwargs)
    for learn in ours, reference:
        torch.manual_seed(1)
        learn.fit(2)
    return ours, reference


def one_by_one_error(model, *args, **kwargs):
    return error(*one_by_one_pair(model, *args, **kwargs), model)


def said(function, *args, **kwargs):
    "What the call gave, and the messages of our warnings."
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = function(*args, **kwargs)
    return result, [str(each.message) for each in caught if each.category is AccumulationWarning]


def recorded_losses(learn):
    return torch.stack(learn.recorder.losses)


class Watch(Callback):
    "Notes `read(learn)` at each `event` of training."

    order = 100

    def __init__(self, event, read=lambda learn: None):
        self.seen, self.read = [], read
        setattr(self, event, self.note)

    def note(self):
        if self.learn.training:
            self.seen.append(self.read(self.learn))


class Trained(Callback):
    "Notes, for each update, which parameters train, whose optimizer state is new, and which modules are evaluating."

    order = 100

    def __init__(self):
        self.notes = []

    def before_step(self):
        model, opt = get_model(self.learn.model), self.learn.opt
        named, state = dict(model.named_parameters()), getattr(opt, "opt", opt).state
        training = {name for name, parameter in named.items() if parameter.requires_grad}
        fresh = {name for name in training if not any(map(torch.is_tensor, state[named[name]].values()))}
        self.notes.append((training, fresh, {name for name, module in model.named_modules() if not module.training}))


class Retrace(Callback):
    "Makes the same choices in plain fastai. A block that grows later is there from the start, frozen as the identity."

    run_valid = False

    def __init__(self, trained):
        self.notes, self.done = trained.notes, 0

    def before_batch(self):
        training, fresh, evaluating = self.notes[self.done]
        state = getattr(self.learn.opt, "opt", self.learn.opt).state
        model = get_model(self.learn.model)
        for name, parameter in model.named_parameters():
            if not parameter.requires_grad_(name in training).requires_grad:
                parameter.grad = None
            if name in fresh:
                state[parameter] = {key: value for key, value in state[parameter].items() if isinstance(value, bool)}
        for name, module in model.named_modules():
            module.training = name not in evaluating
        self.done += 1


class RaiseAt(Callback):
    "Raises `exception` the `count`th time that `event` fires."

    def __init__(self, event, count, exception):
        self.left, self.exception = count, exception
        setattr(self, event, self.tick)

    def tick(self):
        self.left -= 1
        if self.left == 0:
            raise self.exception("stop")


class CpuMixedPrecision(Callback):
    "fastai's `MixedPrecision`, event for event, but on the CPU, where that one does nothing."

    order = 10

    def __init__(self, dtype, **scaler_options):
        self.dtype, self.scaler_options = dtype, scaler_options

    def before_fit(self):
        self.autocast = torch.autocast("cpu", self.dtype)
        self.learn.scaler = torch.amp.GradScaler("cpu", enabled=self.dtype == torch.float16, **self.scaler_options)

    before_batch, after_pred, after_loss = (
        MixedPrecision.before_batch,
        MixedPrecision.after_pred,
        MixedPrecision.after_loss,
    )
    before_backward, after_step = MixedPrecision.before_backward, MixedPrecision.after_step
    param_groups, step = MixedPrecision.param_groups, MixedPrecision.step

    def before_step(self):
        self.skipped = True
        self.learn.scaler.step(self)
        if self.skipped:
            raise CancelStepException


class SkipValidation(Callback):
    def before_validate(self):
        raise CancelValidException


def profiled_peak(run):
    "The most bytes that the CPU allocator held for `run` at once, as torch's profiler saw it."
    gc.collect()  # or garbage from an earlier profile, freed during this one, would lower the count
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
