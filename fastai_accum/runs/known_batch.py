"""Tell another model, loss or data pipeline by its results, where the settings look the same"""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from fastai_accum.batch.rows import loaded
from fastai_accum.core.engine import Engine
from fastai_accum.core.loaders import batch_size, count_read_ahead, is_stream
from fastai_accum.loss.stock import is_stock, loss_modules
from fastai_accum.measure.dry_run import with_own_state
from fastai_accum.measure.meter import measure_memory
from fastai_accum.model.trial import ParameterGuard
from fastai_accum.model.wrappers import is_fully_sharded, unwrapped
from fastai_accum.runs.generators import Generators
from fastai_accum.runs.identity import DATA, Difference
from fastai_accum.runs.loader_pass import count_workers, has_state
from fastai_accum.runs.objects import LOSS, Objects, addressed, by_name, is_users
from fastai_accum.runs.places import put
from fastai_accum.runs.reader import Reader
from fastai_accum.runs.state import Weights
from fastai_accum.runs.values import decode, encode, fingerprint
from fastai_accum.utils.attributes import is_opaque, is_ours, own_attributes, swapped
from fastai_accum.utils.deferred import Deferred, computed
from fastai_accum.utils.devices import autocast_dtype
from fastai_accum.utils.errors import may_fail
from fastai_accum.utils.fastai_private import split_batch
from fastai_accum.utils.graphs import nodes_behind
from fastai_accum.utils.nests import map_tensors, tensors_in
from fastai_accum.utils.sizes import bytes_in
from fastai_accum.utils.snapshot import WITH_GATHERED_PARAMETERS, RandomState, digest, leaving_no_trace
from fastai_accum.utils.summaries import are_alike, summarise
from fastai_accum.utils.tolerances import Precision, tolerance
from fastai_accum.utils.torch_private import DisableTorchFunction, hook_registries
from fastai_accum.utils.trials import IN_TRIAL, trial_mode

_MOST_BYTES, _MOST_TOKENS = 2**24, 64


def _kept(nest: Any) -> Any:
    "Return a copy of `nest` that a record can hold, or raise if it is too large."
    if bytes_in(tensors_in(nest)) > _MOST_BYTES or any(isinstance(each, Deferred) for each in tensors_in(nest)):
        raise ValueError("it is too large to keep")
    return encode(map_tensors(lambda each: each.detach().as_subclass(Tensor).to("cpu", copy=True), nest))


def _result(nest: Any, device: torch.device, lowered: Precision = None) -> dict[str, Any]:
    "Return a summary of the floats in `nest`, and how far another machine's rounding might move it."
    floats = [computed(each) for each in tensors_in(nest) if each.is_floating_point()]
    rounding = tolerance(*(each.dtype for each in floats), lowered, None if device.type == "cpu" else "TF32")
    return {"summary": summarise(floats), "tolerance": max(1e-4, 3 * rounding.loss)}


def _agree(first: dict[str, Any], second: dict[str, Any]) -> bool:
    return are_alike(first["summary"], second["summary"], max(first["tolerance"], second["tolerance"]))


def unsaved_parts(model: nn.Module) -> list[Any]:
    "Return something that changes when a layer gets a hook, or one of its helper objects is edited."
    helpers = {
        id(each): each
        for layer in model.modules()
        for each in own_attributes(layer).values()
        if is_opaque(each) and not isinstance(each, dict)
    }
    hooks = [len(each) for layer in model.modules() for each in hook_registries(layer)]
    return [hooks, *filter(None, map(digest, helpers.values()))]


def one_sample(batch: Any, size: int | None) -> Any:
    "Return the first sample of a loader's batch, encoded, or None if it cannot be kept."
    with may_fail():
        one = loaded(batch, size).take([0])
        tensors = tensors_in(parts := (*one.xb, *one.yb))
        if all(each.ndim == 2 and each.shape == tensors[0].shape and not each.is_floating_point() for each in tensors):
            parts = map_tensors(lambda each: each[:, :_MOST_TOKENS], parts)
        return _kept(parts)
    return None


@contextmanager
def _evaluating(engine: Engine, attributes: dict[str, Any]) -> Iterator[None]:
    "Put the model into evaluation mode and give its layers these saved `attributes`, for the block."
    model = unwrapped(engine.learn.model)
    with ExitStack() as stack:
        if is_fully_sharded(model):
            WITH_GATHERED_PARAMETERS.update(model.modules())
            stack.callback(model.reshard)  # type: ignore[arg-type]
        taking_keywords = getattr(type(engine.learn), "taking_keywords", nullcontext)
        for context in (
            taking_keywords(engine.learn),
            leaving_no_trace(model),
            swapped(engine.splitter, is_paused=True),
        ):
            stack.enter_context(context)
        layers = {f"model.{name}": layer for name, layer in model.named_modules()}
        for (name, way), value in addressed(attributes).items():
            if name in layers:
                put(layers[name], way[0], decode(copy.deepcopy(value), engine.device), (False, False))
        for layer in layers.values():
            # Not `eval()`, which may merge an adapter. And bitsandbytes repacks a quantised layer that evaluates.
            layer.training = not all(each.is_floating_point() for each in layer.parameters(recurse=False))
        guard = ParameterGuard(model)
        stack.callback(guard.restore)
        with torch.no_grad(), trial_mode(), guard:
            yield


def outputs_on(
    sample: Any, engine: Engine, attributes: dict[str, Any], room: float | None = None
) -> dict[str, Any] | None:
    "Return a summary of the model's outputs for `sample`, or None if that takes more than `room` or does not repeat."
    model, device, results = unwrapped(engine.learn.model), engine.device, []
    meter = nullcontext() if room is None else measure_memory(device, ceiling=room)
    with may_fail(even_for_memory=True), _evaluating(engine, attributes), meter:
        start = RandomState()
        for _ in range(2):
            getattr(model, "reset", tuple)()  # as fastai does for a recurrent model
            xb, _ = split_batch(engine.learn, decode(copy.deepcopy(sample), device))
            results.append(_result(model(*xb), device, autocast_dtype(engine.device)))
        return results[0] if _agree(*results) and not start.has_moved() else None
    return None


def _reads_more_than(pred: Any, loss: Tensor) -> bool:
    ends = {torch.autograd.graph.get_gradient_edge(each).node for each in tensors_in(pred) if each.requires_grad}
    return any(hasattr(node, "variable") and node not in ends for node in nodes_behind(loss.grad_fn, ends.__contains__))


@contextmanager
def noting_first_loss(engine: Engine, objects: Objects, known: dict[str, Any]) -> Iterator[None]:
    "Put the first training call of a loss of the user's into `known`."
    learn, own = engine.learn, engine.learn.loss_func

    def note(loss_func: Any, pred: Any, *yb: Any) -> Any:
        if "loss" in known or loss_func is not own or not learn.training or IN_TRIAL.get():
            return loss_func(pred, *yb)
        known["loss"], start, arguments, lowered = None, RandomState(), None, autocast_dtype(engine.device)
        with DisableTorchFunction(), may_fail(), swapped(learn, loss_func=own):  # the engine has put this in its place
            users = {LOSS, *(name for name, each in by_name(learn.cbs).items() if is_users(each))}
            arguments, is_sure = _kept((pred, *yb)), not any(name in users for name, _ in objects.changed())
        loss = loss_func(pred, *yb)
        with DisableTorchFunction():
            if arguments is not None and not start.has_moved():
                is_sure = is_sure and not _reads_more_than(pred, loss)
                found = {"arguments": arguments, "is_sure": is_sure, "autocast": lowered}
                known["loss"] = _result(loss, engine.device, lowered) | found
        engine.around_loss.remove(note)
        return loss

    if "loss" not in known and not (is_stock(own) or is_ours(own)):
        engine.around_loss.insert(0, note)
    yield


def _has_other_loss(engine: Engine, first: dict[str, Any]) -> bool:
    learn, device = engine.learn, engine.device
    loss = with_own_state(learn.loss_func) if is_opaque(learn.loss_func) else learn.loss_func
    with (
        may_fail(even_for_memory=True),
        leaving_no_trace(*loss_modules(loss)),
        swapped(learn, training=True),
        torch.no_grad(),
    ):
        pred, *yb = map_tensors(lambda each: each.to(device, copy=True), decode(first["arguments"], device))
        with torch.autocast(device.type, first["autocast"], enabled=first["autocast"] is not None):
            return not _agree(first, _result(loss(pred, *yb), device))
    return False


def _conditions(engine: Engine, dl: Any) -> str | None:
    "Return what the loader's first batch depends on besides the data, or None if it cannot be read again."
    is_moved = (
        is_stream(dl) or has_state(dl) or getattr(dl, "persistent_workers", False) or count_read_ahead(engine.learn, dl)
    )
    if is_moved or engine.replicas.count > 1 or engine.processes.is_sharded:
        return None
    device = engine.device
    name = getattr(torch.get_device_module(device), "get_device_name", str)(device)
    return f"{batch_size(dl)} samples, {count_workers(dl)} workers, {name}, torch {torch.__version__}"


def first_batch(engine: Engine, reader: Reader, batch: Any) -> dict[str, Any] | None:
    "Return what it takes to compare a later reading with `batch`, the first that `reader` has given."
    state, events = reader.describe(), engine.events
    if state["place"]["index"] != 1 or (reader.tells_epochs and state["readings"] > 1):
        return None
    return {
        "conditions": _conditions(engine, reader.dl),
        "random": encode(state["place"]["start"]["random"]),
        "summary": summarise(batch),
        "mark": fingerprint(batch),
        "is_sure": not events.users("before_epoch", "before_train"),  # those may have set the loader up
    }


def _read_again(engine: Engine, first: dict[str, Any]) -> list[Any]:
    "Return the loader's first batch from the saved random state. If that is not the saved batch, return it twice."
    dl, batches = engine.learn.dls.train, list[Any]()
    generators = Generators({"dl": dl}, engine.device, others=[engine.learn, engine.learn.model])
    with may_fail(even_for_memory=True), ExitStack() as stack:
        stack.callback(generators.resume, generators.describe())
        for owner in (getattr(dl, name, None) for name in ("dataset", "sampler", "batch_sampler")):
            if hasattr(owner, "__dict__"):  # one may count its readings
                stack.enter_context(swapped(owner, **vars(owner)))
        while len(batches) < 2 and not (batches and are_alike(first["summary"], summarise(batches[0]))):
            generators.resume(decode(first["random"], engine.device))
            batches.append(next(iter(dl)))
    return batches


def compare_results(
    engine: Engine,
    known: dict[str, Any],
    checkpoint: dict[str, Any],
    weights: Weights | None,  # None leaves the model out
) -> tuple[list[Difference], bool]:
    "Return how this script's results differ from the saved ones, and whether its loader repeats bit for bit."
    found, repeats, shared = [], False, checkpoint["shared"]
    if (
        weights
        and known.get("sample")
        and (saved := shared.get("outputs"))
        and weights.has_layout_of(shared["weights"])
    ):
        with weights.tried(decode(shared["weights"], torch.device("cpu"))):
            outputs = outputs_on(known["sample"], engine, checkpoint["own"][0]["objects"]["attributes"])
        if outputs and not _agree(saved, outputs):
            found.append(Difference("fixed", "model", "with the saved weights, this one gives other outputs"))
    if (loss := known.get("loss")) and _has_other_loss(engine, loss):
        found.append(
            Difference("fixed" if loss["is_sure"] else "free", "loss function", "this one gives another value")
        )
    if (first := known.get("batch")) and first["conditions"] == (_conditions(engine, engine.learn.dls.train) or ""):
        marks = list(map(fingerprint, _read_again(engine, first)))
        repeats = marks == [first["mark"]]
        if marks[1:] and marks[0] == marks[1]:
            found.append(Difference("fixed" if first["is_sure"] else "free", DATA[0], "its first batch differs"))
    return engine.replicas.exchange(found)[0], repeats
