"""Run a model in training mode without its random draws"""

import inspect
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, cast

import torch
import torch.nn.functional as F
from fastcore.basics import noop
from torch import Tensor, nn

from fastai_accum.utils.messages import names
from fastai_accum.utils.snapshot import RandomState
from fastai_accum.utils.torch_private import DisableTorchFunction, FunctionMode

_DROPOUTS = {F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout, torch.dropout}
_RECURRENT = {torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu}
_DROPOUT_POSITION: dict[Any, int] = {
    F.scaled_dot_product_attention: 4,
    F.multi_head_attention_forward: list(inspect.signature(F.multi_head_attention_forward).parameters).index(
        "dropout_p"
    ),
}


class NoDropout(FunctionMode):
    "While entered, every dropout mask is replaced by its expected value."

    def call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if func in _DROPOUTS:
            return args[0].clone()  # fastai's WeightDropout cannot take its own parameter back
        if func is Tensor.bernoulli_:  # how fastai, timm and torchvision make masks of their own
            return args[0].fill_(args[1] if len(args) > 1 else kwargs.get("p", 0.5))
        if func in _RECURRENT:
            args = [0.0 if isinstance(argument, float) else argument for argument in args]
        elif func in _DROPOUT_POSITION and len(args) > (position := _DROPOUT_POSITION[func]):
            args = [*args[:position], 0.0, *args[position + 1 :]]
        elif func in _DROPOUT_POSITION:
            kwargs = {**kwargs, "dropout_p": 0.0}
        return func(*args, **kwargs)


_NORMAL, _UNIFORM = names("randn randn_like normal normal_"), names("rand rand_like uniform_")
_DRAWS = _NORMAL | _UNIFORM | names("randint randint_like randperm bernoulli")
_BY_VALUE = names("_standard_gamma _sample_dirichlet poisson")  # how much these draw depends on the values
_MOST_DRAWS = 10_000  # code that draws until it likes the result would never end


def _evenly_spread(like: Tensor) -> Tensor:
    "Return a fixed sequence of numbers between 0 and 1, one for each place in the last dimension of `like`."
    count = like.shape[-1] if like.ndim > 1 else 1
    spread = (torch.arange(1, count + 1, dtype=torch.float64) * 0.381966 % 1).clamp(1e-3, 1 - 1e-3).float()
    return spread.to(like.device) if like.ndim else spread[0].to(like.device)


def _given(args: Sequence[Any], kwargs: dict[str, Any], **defaults: Any) -> list[Any]:
    return [*args, *[kwargs.get(name, value) for name, value in defaults.items()][len(args) :]][: len(defaults)]


def _fixed_draw(name: str, args: Sequence[Any], kwargs: dict[str, Any], drawn: Tensor) -> Any:
    spread = _evenly_spread(drawn)
    if name == "randperm":
        return torch.arange(len(drawn)).roll(1)
    if name == "bernoulli":
        return spread < (args[1] if args[1:] else kwargs.get("p", args[0]))
    if name in _UNIFORM:
        low, high = _given(args[1:], kwargs, **{"from": 0, "to": 1}) if name == "uniform_" else (0, 1)
        return low + (high - low) * spread
    if name in _NORMAL:
        own = args[name == "normal_" :] if name.startswith("normal") else ()
        mean, std = _given(own, kwargs, mean=0, std=1)
        return mean + std * torch.special.ndtri(spread)
    bounds = [each for each in (kwargs.get("low"), *args, kwargs.get("high")) if isinstance(each, int)]
    low, high = [0, *bounds][-2:]
    return (low + (high - low) * spread).floor()


def is_random(func: Any) -> bool:
    "Whether `EqualNoise` has a say in it."
    is_dropout = func in _DROPOUTS or func in _RECURRENT or func in _DROPOUT_POSITION or func is Tensor.bernoulli_
    return is_dropout or getattr(func, "__name__", "") in _DRAWS | _BY_VALUE


class EqualNoise(NoDropout):
    "While entered, torch's common draws give each sample the same noise, and move no generator."

    def __init__(self) -> None:
        super().__init__()
        self.draws = 0

    def call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name, is_new_weight = getattr(func, "__name__", ""), bool(args) and isinstance(args[0], nn.Parameter)
        if name in _BY_VALUE:
            self.draws += 1
            return args[0] / args[0].sum(-1, keepdim=True) if name == "_sample_dirichlet" else args[0].clone()
        if name not in _DRAWS or is_new_weight or self.draws >= _MOST_DRAWS:
            return super().call(func, args, kwargs)
        self.draws += 1
        state = RandomState()
        drawn = func(*args, **{**kwargs, "generator": None} if "generator" in kwargs else kwargs)
        state.restore()
        with torch.no_grad():
            drawn.copy_(_fixed_draw(name, args, kwargs, drawn))
        return drawn


SMALL = 2**18  # bytes that make no difference to any fit


class SavedTensors:
    "Those of a trial's graph. They may take `room`, or only `spare` where real passes would have recomputed them."

    def __init__(self, room: float = 0, spare: float = 0) -> None:
        self._room, self._spare, self._tensors = room, spare, list[Tensor]()
        self._storages: dict[int, Any] = {}
        self.nbytes, self.are_recomputed = 0, False

    @property
    def are_kept(self) -> bool:
        return self.nbytes <= (self._spare if self.are_recomputed else self._room) > 0

    def pack(self, tensor: Tensor) -> int | Tensor:
        with DisableTorchFunction():
            if not tensor.ndim:  # what a loss divides by is read from these
                return tensor.detach()
            is_weight = isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter)
            if tensor.layout == torch.strided and not is_weight:
                known = self._storages.get(id(storage := tensor.untyped_storage()))
                if known is None or known() is not storage:
                    self._storages[id(storage)] = weakref.ref(storage)
                    self.nbytes += storage.nbytes()
            if self.are_kept:
                self._tensors.append(tensor.detach())
            else:
                self._tensors.clear()
        return len(self._tensors) - 1

    def unpack(self, index: int | Tensor) -> Tensor:
        if isinstance(index, Tensor):
            return index
        return self._tensors[index] if self.are_kept else torch.empty(0)


IN_TRIAL: ContextVar[SavedTensors | None] = ContextVar("in_trial", default=None)


def runs_plainly() -> bool:
    "Whether code that saves memory for backward is in a trial, where it need not."
    if (saved := IN_TRIAL.get()) is not None:
        saved.are_recomputed = True
    return saved is not None


def own_graph(saves_tensors: bool = False) -> Any:
    "A context whose graph no checkpoint around it counts as its own."
    return torch.autograd.graph.saved_tensors_hooks(
        Tensor.detach if saves_tensors else lambda _: cast(Tensor, None), noop
    )


@contextmanager
def trial_mode(saved: SavedTensors | None = None) -> Iterator[None]:
    "Run eagerly, and by default save no tensors for backward."
    token = IN_TRIAL.set(saved := saved or SavedTensors())
    try:
        with (
            torch.compiler.set_stance("force_eager"),
            torch.autograd.graph.saved_tensors_hooks(saved.pack, saved.unpack),
        ):
            yield
    finally:
        IN_TRIAL.reset(token)
        torch.clear_autocast_cache()  # the weights cast just now cannot go backward


def is_due(calls: int) -> bool:
    "Return True for the 1st, 2nd, 4th, 8th call and so on, which is when the checks that take time are made."
    return calls & (calls - 1) == 0
