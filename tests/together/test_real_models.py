import copy

import pytest
import torch
import torch.nn.functional as F
from fastai.text.all import (
    AWD_LSTM,
    SGD,
    Categorize,
    Datasets,
    Numericalize,
    ProgressCallback,
    SortedDL,
    awd_lstm_clas_config,
    noop,
    pad_input_chunk,
    text_classifier_learner,
)
from fastai.vision.gan import GANLearner, gan_critic
from real_models import MODELS, WINDOW, Rows, dpo_as_two_tensors, mixtral, vq_vae
from support import EXACT, EXACT_FLOAT32, error, learner, randn, weights
from torch import nn

from fastai_accum import AccumulateGradients, MicroBatch
from fastai_accum.utils.trials import IN_TRIAL


@pytest.mark.long(one_in=5)
@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("name", MODELS)
def test_exact_under_micro_batch(name, size):
    setup = MODELS[name]()
    gap, rows = setup.error(WINDOW, MicroBatch(size))
    assert gap < setup.tolerance and 0 < rows <= max(size, 2) * (2 if "stacked" in name else 1)


# Their samples meet, and their batches cannot be joined: each is padded to its own width, or stacks pairs.
REFUSED = [
    "mixtral",
    "dpo_stacked_with_a_target_for_each_pair",
    "dpo_stacked_with_a_target_for_each_row",
]


@pytest.mark.long(one_in=5)
@pytest.mark.parametrize("name", MODELS)
def test_exact_or_refused_under_accumulate_gradients(name):
    setup = MODELS[name]()
    if name in REFUSED:
        with pytest.raises(ValueError, match="use MicroBatch"):
            setup.trained(2, AccumulateGradients(WINDOW))
    else:
        assert setup.error(2, AccumulateGradients(WINDOW))[0] < setup.tolerance


@pytest.mark.long(one_in=6)
@pytest.mark.parametrize("name", MODELS)
def test_the_check_agrees(name):
    learn = MODELS[name]().learner(WINDOW, MicroBatch(3))
    before = copy.deepcopy(learn.model.state_dict())
    assert learn.check_accumulation().exact
    torch.testing.assert_close(learn.model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("keeps", ["data", "new parameter"])
def test_a_codebook_that_is_a_parameter(keeps):
    setup = vq_vae(keeps)
    gap, rows = setup.error(WINDOW, MicroBatch(3))
    assert gap < EXACT and rows == 3
    assert setup.error(2, AccumulateGradients(WINDOW))[0] < EXACT


def test_a_cache_that_the_blocks_share_leaves_them_the_whole_batch():
    gap, rows = mixtral(use_cache=True).error(WINDOW, MicroBatch(3))
    assert gap < EXACT_FLOAT32 and rows == WINDOW


@pytest.mark.parametrize("name", ["fcos", "retinanet"])
@pytest.mark.parametrize("size", [1, 2])
def test_a_detector_with_images_that_hold_no_object(name, size):
    "A loss that divides by at least one object would count one for each micro-batch that has none."
    setup = MODELS[name]()
    for index in 2, 3, 12, 13:
        image, target = setup.items[index]
        setup.items[index] = image, {key: each[:0] for key, each in target.items()}
    # With images of one size, a micro-batch is padded as the whole batch is.
    setup.items = [(image[..., :32], target) for image, target in setup.items]
    assert setup.error(WINDOW, MicroBatch(size), validates=False)[0] < setup.tolerance


def test_preference_pairs_without_their_padding():
    assert dpo_as_two_tensors().error(WINDOW, MicroBatch(3, pad_idx=0))[0] < EXACT


def text_classifier(*cbs, frozen):
    words = [f"w{number}" for number in range(20)]
    texts = [[words[i] for i in torch.randint(20, (int(length),))] for length in torch.randint(3, 15, (27,))]
    items = list(range(len(texts)))
    tfms = [[lambda i: texts[i], Numericalize(["xxunk", "xxpad", *words])], [lambda i: str(i % 3), Categorize()]]
    datasets = Datasets(items, tfms, splits=[list(range(19)), list(range(19, 27))], dl_type=SortedDL)
    pad = lambda samples: pad_input_chunk(samples, seq_len=4)  # noqa: E731
    dls = datasets.dataloaders(bs=8, before_batch=pad, shuffle=False, drop_last=False, num_workers=0, device="cpu")
    config = awd_lstm_clas_config | {"emb_sz": 6, "n_hid": 8, "n_layers": 2}
    learn = text_classifier_learner(
        dls, AWD_LSTM, 4, config, pretrained=False, drop_mult=1e-30, ps=[0.0], cbs=list(cbs)
    )
    learn.model.double()
    learn.opt_func, learn.logger, learn.loss_func = SGD, noop, F.cross_entropy
    learn.freeze() if frozen else learn.unfreeze()
    return learn.remove_cb(ProgressCallback)


@pytest.mark.long(one_in=2)
@pytest.mark.parametrize("frozen", [False, True])
def test_fastais_text_classifier(frozen):
    start, ours, reference = (
        torch.manual_seed(0) and text_classifier(*cbs, frozen=frozen) for cbs in ([], [MicroBatch(3)], [])
    )
    ours.model[0].module.rnns[0].register_forward_pre_hook(rows := Rows())
    for learn in ours, reference:
        learn.fit(2, 0.05)
    assert error(ours, reference, start.model) < EXACT_FLOAT32 and rows.most == 3  # its regulariser is in float32
    assert list(ours.recorder.values[-1]) == pytest.approx(list(reference.recorder.values[-1]))


@pytest.mark.long(one_in=2)
@pytest.mark.parametrize("gen_first", [False, True])
def test_a_gan_with_spectral_norm_on_both_sides(gen_first):
    generator = nn.Sequential(nn.utils.spectral_norm(nn.Linear(4, 3 * 16 * 16)), nn.Unflatten(1, (3, 16, 16))).double()
    critic, data, rows = gan_critic(nf=8, n_blocks=1, p=0.0).double(), (randn(32, 4), randn(32, 3, 16, 16)), Rows()

    def trained(bs, *cbs):
        dls, nets = learner(nn.Linear(1, 1), data, bs, F.mse_loss).dls, copy.deepcopy([generator, critic])
        losses = lambda fake, *_: -fake.mean(), lambda real, fake: fake.mean() - real.mean()
        learn = GANLearner(dls, *nets, *losses, gen_first=gen_first, switch_eval=False, opt_func=SGD, cbs=list(cbs))
        learn.logger = noop
        if cbs:
            nets[1][0][0].register_forward_pre_hook(lambda *call: None if IN_TRIAL.get() else rows(*call))
        learn.remove_cb(ProgressCallback).fit(1, 0.05)
        return weights(learn.model)

    ours, reference, start = trained(8, MicroBatch(3)), trained(8), torch.cat([weights(generator), weights(critic)])
    assert (ours - reference).norm() < EXACT * (reference - start).norm() and rows.most == 3
