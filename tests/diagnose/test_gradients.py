import pytest
import torch
import torch.nn.functional as F
from fastai.vision.all import CrossEntropyLossFlat, SchedLin, TensorCategory, TensorImage
from support import EXACT, ClassesFirst, classes, error, learner, mlp, padded_tokens, randn
from vision_models import cnn, images
from wording import refuses

from fastai_accum import AccumulateGradients, GradientNoiseScale, MicroBatch


def one_at_a_time(model, loss, x, y):
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    rows = [torch.autograd.grad(loss(model(x[i : i + 1]), y[i : i + 1]), list(trained.values())) for i in range(len(x))]
    return dict(zip(trained, map(torch.stack, zip(*rows, strict=True)), strict=True))


@pytest.mark.parametrize("chunk", [1, 5, 64])
@pytest.mark.parametrize(
    "make", [lambda: (cnn().eval(), images(12)), lambda: (ClassesFirst(), padded_tokens(12, shortest=1))]
)
def test_per_sample_gradients_equal_a_loop(make, chunk):
    model, data = make()
    next(model.parameters()).requires_grad_(False)
    learn = learner(model, data, 12, F.cross_entropy)
    torch.testing.assert_close(
        learn.per_sample_grads(chunk=chunk), one_at_a_time(model, F.cross_entropy, *data), rtol=1e-9, atol=1e-12
    )
    assert all(parameter.grad is None for parameter in learn.model.parameters())


def test_fastais_tensor_types_and_flat_losses():
    model, (x, y) = mlp().float(), classes(6)
    learn = learner(model, (x, y), 2, CrossEntropyLossFlat())
    found = learn.per_sample_grads((TensorImage(x), TensorCategory(y)))
    torch.testing.assert_close(found, one_at_a_time(model, F.cross_entropy, x.float(), y))


def test_batchnorm_in_training_mode_is_explained():
    with refuses("no gradient per sample", 1):
        learner(cnn(), images(), 4, F.cross_entropy).per_sample_grads()


@pytest.mark.parametrize("bs, filling", [(8, lambda: AccumulateGradients(64)), (64, lambda: MicroBatch(24))])
@pytest.mark.long(one_in=3)
def test_the_noise_scale_is_that_of_the_per_sample_gradients(bs, filling):
    model, x = mlp(), randn(3200, 5)
    y = x[:, :3].argmax(1)
    noise = GradientNoiseScale(smoothing=1)
    learn = learner(model, (x, y), bs, F.cross_entropy, [filling(), noise])
    learn.fit(1, 0.0)
    rows = torch.cat([part.flatten(1) for part in one_at_a_time(model, F.cross_entropy, x, y).values()], 1)
    assert len(noise.noise_scales) == 50
    assert noise.noise_scales[-1] == pytest.approx(float(rows.var(0).sum() / rows.mean(0).square().sum()), rel=0.1)
    assert not any(parameter._backward_hooks for parameter in learn.model.parameters())


def test_the_noise_scale_needs_micro_batches():
    with refuses("no window"):
        learner(mlp(), classes(), 4, F.cross_entropy, [GradientNoiseScale()]).fit(1)


def test_a_scheduled_window():
    model, data = mlp(), classes(40)
    ours = learner(model, data, 4, F.cross_entropy, [AccumulateGradients(SchedLin(4, 24))])
    # At 0%, 10%, 30% and 60% of the fit the schedule asks for 4, 6, 10 and 16 samples.
    reference = learner(model, data, [4, 8, 12, 16], F.cross_entropy)
    for learn in ours, reference:
        learn.fit(1)
    assert error(ours, reference, model) < EXACT
    with refuses("bad schedule"):
        learner(model, data, 4, F.cross_entropy, [AccumulateGradients(SchedLin(8, 0))]).fit(1)
