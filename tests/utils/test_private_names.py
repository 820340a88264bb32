"""The private names of torch and fastai that we use still do what we take them to do."""

import copy

import pytest
import torch
import torch.nn.functional as F
from fastai.basics import Learner, SkipToEpoch
from fastai.callback.tracker import SaveModelCallback
from fastai.data.load import DataLoader
from support import classes, learner, mlp
from torch import nn

from fastai_accum.utils import fastai_private, torch_private


def test_graph_numbers_and_versions():
    first, x = torch_private.next_graph_number(), torch.ones(2, requires_grad=True).exp()
    assert first == torch_private.graph_number(x.grad_fn) == torch_private.next_graph_number() - 1
    assert torch_private.version(x) + 1 == torch_private.version(x.mul_(2))


def test_what_a_node_tells_of_its_operation():
    x = torch.ones(4, 3, requires_grad=True)
    node = F.nll_loss(x, torch.tensor([0, 1, -100, 2])).grad_fn
    assert (torch_private.saved(node, "reduction"), torch_private.saved(node, "total_weight")) == (1, 3)
    node = (x * 2).mean(0).grad_fn
    assert (torch_private.input_shape(node), torch_private.result_shape(node)) == ((4, 3), (3,))


def test_telling_backward_passes_apart():
    x, seen = torch.ones((), requires_grad=True), []
    for go_backward in torch.Tensor.backward, lambda y: torch.autograd.grad(y, x):
        (y := x.exp()).register_hook(
            lambda _: seen.append((torch_private.backward_pass_id(), torch_private.backward_fills_grad()))
        )
        go_backward(y)
    assert torch_private.backward_pass_id() == -1 < seen[0][0] < seen[1][0] and [fills for _, fills in seen] == [
        True,
        False,
    ]


def test_a_modules_call_can_be_overridden_above_its_hooks():
    layer, hooked = nn.Identity(), []
    layer.register_forward_hook(lambda *_: hooked.append(True))
    call = torch_private.own_call(layer)
    setattr(layer, torch_private.CALL_OVERRIDE, lambda x: call(call(x)) + 1)
    assert layer(1) == 2 and hooked == [True, True] and copy.copy(layer)(1) == 1


def test_the_small_ones():
    parameter, tensors = nn.Parameter(torch.ones(1)), [torch.ones(1)]
    parameter.register_hook(abs), parameter.register_post_accumulate_grad_hook(print)
    assert [list(hooks.values()) for hooks in torch_private.gradient_hooks(parameter)] == [[abs], [print]]
    torch_private.multiply_all(tensors, 3)
    assert torch_private.tree_leaves({"a": tensors}) == [3] and torch_private.tree_map_only(int, str, [1]) == ["1"]
    torch_private.zero_all(tensors)
    assert tensors == [0]
    (layer := nn.Identity()).compile()
    assert list(map(torch_private.is_compiled, [layer, torch.compile(nn.Identity()), nn.Identity()])) == [
        True,
        True,
        False,
    ]
    assert (
        isinstance(nn.SyncBatchNorm(1), torch_private.BatchNorm) and "_forward_hooks" in torch_private.MODULE_MACHINERY
    )


def test_hooks_and_modes_can_be_found():
    parameter, layer = nn.Parameter(torch.ones(1)), nn.Identity()
    node = torch.autograd.graph.get_gradient_edge(parameter).node
    node.register_prehook(print), layer.register_forward_hook(print)
    assert print in [hook for hooks in torch_private.accumulator_hooks([parameter])[0] for hook in hooks.values()]
    assert [hook for hooks in torch_private.hook_registries(layer) for hook in hooks.values()] == [print]
    with torch_private.FunctionMode() as mode:
        entered = torch_private.function_modes()
    assert entered == [mode] and not torch_private.function_modes()
    assert torch_private.output_hooks(nn.Sequential(layer)) == [print]


def test_telling_what_a_call_is_under():
    def note(x):
        seen.append((torch_private.is_transforming(), torch_private.saving_hooks() is not None))
        return x.exp()

    def outside(x):
        note(x), torch.func.grad(note)(x), torch.utils.checkpoint.checkpoint(note, x, use_reentrant=False)
        with torch.autograd.forward_ad.dual_level():
            note(x)

    seen = []
    outside(torch.ones(()))
    assert seen == [(False, False), (True, False), (False, torch.__version__ >= "2.8"), (True, False)]


def test_a_nodes_function_and_a_modules_backward_hook():
    class Same(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x + 0)

    assert torch_private.function_of(Same.apply(torch.ones(1, requires_grad=True)).grad_fn) is Same
    layer = nn.Identity()
    assert not torch_private.has_backward_hook(layer)
    layer.register_full_backward_hook(print)
    assert torch_private.has_backward_hook(layer)


def test_what_an_operation_allocates():
    aten, x, weight = torch.ops.aten, torch.ones(8, 16, 32, 32), torch.ones(16, 16, 3, 3)
    operations = aten.mm.default, aten.view.default, aten.add_.Tensor
    assert list(map(torch_private.only_makes_tensors, operations)) == [True, False, False]
    settings = [1, 1], [1, 1], [1, 1], False, [0, 0], 1
    assert torch_private.unfolds_patches(x.double(), weight.double(), settings)
    assert torch_private.unfolds_patches(x, weight, settings) != torch.backends.mkldnn.is_available()


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_l1_loss_keeps_its_weight_under_our_modes(reduction):
    class Plain(torch_private.FunctionMode):
        def call(self, func, args, kwargs):
            return func(*args, **kwargs)

    a, b, weight = torch.rand(3, 4)
    with Plain(), Plain():
        ours = F.l1_loss(a, b, reduction=reduction, weight=weight)
    torch.testing.assert_close(ours, F.l1_loss(a, b, reduction=reduction, weight=weight))


def test_a_fit_passes_through_the_learners_methods_that_we_replace():
    names = [
        getattr(fastai_private, name)
        for name in ["WITH_EVENTS", "SET_DEVICE", "BACKWARD", "STEP", "DO_FIT", "DO_VALIDATION"]
    ]
    learn, called = learner(mlp(), classes(), 16, F.cross_entropy), set()
    for name in (names := [*names, *fastai_private.BATCH_LOOP]):
        vars(learn)[name] = lambda *args, name=name: called.add(name) or getattr(Learner, name)(learn, *args)
    learn.fit(1)
    assert called == set(names)


def test_fastais_small_ones(tmp_path):
    learn, batch = learner(mlp(), classes(), 16, F.cross_entropy, [SaveModelCallback(fname="now")]), classes()
    assert fastai_private.split_batch(learn, batch) == (batch[:1], batch[1:])
    fastai_private.save_now(learn.save_model)
    assert (tmp_path / "models" / "now.pth").exists() and fastai_private.first_epoch(SkipToEpoch(3)) == 3
    assert {"force_train", "do_wd"} == fastai_private.KEPT_ON_CLEAR


def test_where_a_loader_keeps_its_workers():
    theirs = torch.utils.data.DataLoader(range(4), num_workers=1, persistent_workers=True)
    assert fastai_private.worker_loader(theirs) is theirs and not torch_private.has_live_workers(theirs)
    iter(theirs)
    assert torch_private.has_live_workers(theirs)
    stand_in = fastai_private.worker_loader(DataLoader(range(4), num_workers=0))
    assert all(hasattr(stand_in, name) for name in ("collate_fn", "worker_init_fn", "generator", "prefetch_factor"))


def test_an_optimizers_hooks_and_its_schedulers_counter():
    opt = torch.optim.SGD(mlp().parameters(), 0.1)
    assert not torch_private.has_step_hooks(opt) and not torch_private.is_step_counter(opt.step)
    torch.optim.lr_scheduler.StepLR(opt, 1)
    with opt.register_step_post_hook(print):
        assert torch_private.has_step_hooks(opt) and torch_private.is_step_counter(opt.step)
