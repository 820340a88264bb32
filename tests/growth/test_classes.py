"""New classes, matched to the old ones by name."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.tabular.all import Categorify, TabularDataLoaders, tabular_learner
from fastai.text.all import AWD_LSTM, TextBlock, awd_lstm_clas_config, text_classifier_learner
from fastai.vision.all import (
    CategoryBlock,
    DataBlock,
    ImageBlock,
    Learner,
    MaskBlock,
    MultiCategoryBlock,
    Normalize,
    ProgressCallback,
    TransformBlock,
    create_head,
    imagenet_stats,
    load_learner,
    noop,
)
from support import weights
from torch import nn

from fastai_accum import GrowNetwork, Resumable, widen

OLD, NEW = ["ant", "cat", "dog"], ["ant", "bee", "cat", "cow", "dog"]
IMAGES = np.random.default_rng(0).integers(256, size=(30, 8, 8, 3), dtype=np.uint8)


def loaders(kind, names):
    block, get_y = {
        "single": (CategoryBlock, lambda index: names[index % len(names)]),
        "multi": (MultiCategoryBlock, lambda index: [names[index % len(names)], names[index // 10]]),
        "masks": (MaskBlock(names), lambda index: IMAGES[index, :, :, 0] % len(names)),
    }[kind]
    blocks = DataBlock(
        (ImageBlock, block), get_x=IMAGES.__getitem__, get_y=get_y, splitter=lambda _: (range(20), range(20, 30))
    )
    return blocks.dataloaders(range(30), bs=5, num_workers=0, device="cpu")


def quiet(learn):
    learn.remove_cb(ProgressCallback).logger = noop
    return learn


def trained(kind, *last, path="."):
    head = nn.Conv2d(4, 3, 1) if kind == "masks" else create_head(4, 3, [4], ps=0)
    learn = quiet(Learner(loaders(kind, OLD), nn.Sequential(nn.Conv2d(3, 4, 1), nn.Tanh(), head, *last), path=path))
    learn.fit(2, 0.05)
    return learn


def scores(learn):
    "The scores of some images, by the name of the class."
    found = learn.model.eval()(torch.tensor(IMAGES).permute(0, 3, 1, 2) / 255).detach()
    return dict(zip(getattr(learn.dls, "vocab", None) or learn.dls.after_item.vocab, found.unbind(1), strict=False))


def head_of(learn):
    return [each for each in learn.model.parameters() if each.ndim > 1][-1]


@pytest.mark.parametrize("kind", ["single", "multi", "masks"])
def test_old_classes_keep_their_scores_and_their_state(kind):
    learn = trained(kind)
    before, state = scores(learn), learn.opt.state[head_of(learn)]["sqr_avg"]
    after = scores(learn.add_classes(loaders(kind, NEW)))
    torch.testing.assert_close({name: after[name] for name in OLD}, before)
    assert (torch.maximum(after["bee"], after["cow"]) <= torch.stack(list(before.values())).amax(0)).all()
    now = learn.opt.state[head_of(learn)]["sqr_avg"]
    assert torch.equal(now[[0, 2, 4]], state) and not now[[1, 3]].any()
    learn.fit(1)
    assert not torch.equal(head_of(learn)[1], head_of(learn)[3])


def test_a_softmax_after_the_head_keeps_the_predicted_names():
    learn = trained("single", nn.LogSoftmax(1))
    before = torch.stack(list(scores(learn).values())).argmax(0)
    after = torch.stack(list(scores(learn.add_classes(loaders("single", NEW))).values())).argmax(0)
    assert [OLD[each] for each in before] == [NEW[each] for each in after]


def test_codes_in_another_order_are_followed():
    learn = trained("masks")
    before = scores(learn)
    torch.testing.assert_close(scores(learn.add_classes(loaders("masks", OLD[::-1]))), before)


@pytest.mark.parametrize("in_a_fit", [False, True])
def test_a_vocabulary_that_moves_under_a_widened_head_stops_and_the_advice_works(in_a_fit, tmp_path):
    learn = trained("single", path=tmp_path)

    def grow(model):
        widen(model[2][-1], 4)

    learn.fit(1, 0.0, cbs=[GrowNetwork(grow, 1), Resumable("run")]) if in_a_fit else learn.grow(grow)
    before, values, learn.dls = scores(learn), weights(learn.model), loaders("single", NEW)
    for run in lambda: learn.fit(1), learn.validate:
        with pytest.raises(ValueError, match=r"'cat' was class 1.*'bee'.*learn\.add_classes"):
            run()
    assert torch.equal(weights(learn.model), values)
    after = scores(learn.add_classes(learn.dls))
    torch.testing.assert_close({name: after[name] for name in OLD}, before)
    learn.fit(1)


def test_classes_that_sort_last_need_only_widen_and_the_export_needs_nothing_of_ours(tmp_path):
    names = [*OLD, "eel"]
    block = partial(DataBlock, (TransformBlock, CategoryBlock), get_x=point, get_y=noop)
    old, new = (block().dataloaders(own * 10, bs=4, num_workers=0, device="cpu") for own in (OLD, names))
    learn = quiet(Learner(old, nn.Sequential(nn.Linear(2, 3)), path=tmp_path))
    learn.grow(lambda model: widen(model[0], 4))
    learn.dls = new
    learn.fit(1)
    learn.export()
    assert b"fastai_accum" not in (tmp_path / "export.pkl").read_bytes()
    with pytest.warns(UserWarning, match="pickle"):
        assert list(load_learner(tmp_path / "export.pkl").dls.vocab) == names


def point(item):
    return torch.tensor([ord(item[0]) / 100, 1.0])


def test_a_text_classifier_needs_the_old_tokens():
    def texts(names, vocab=None):
        block = TextBlock(noop, vocab=vocab, min_freq=1)
        blocks = DataBlock(
            (block, CategoryBlock),
            get_x=lambda name: ["a", name, "b"],
            get_y=noop,
            splitter=lambda _: (range(8), range(8, 12)),
        )
        return blocks.dataloaders(names * 4, bs=4, num_workers=0, device="cpu")

    config = awd_lstm_clas_config | {"emb_sz": 4, "n_hid": 6, "n_layers": 1}
    learn = quiet(text_classifier_learner(texts(OLD), AWD_LSTM, pretrained=False, config=config))
    x = learn.dls.one_batch()[0]
    before = learn.model.eval()(x)[0]
    with pytest.raises(ValueError, match="input tokens"):
        learn.add_classes(texts(NEW))
    learn.add_classes(texts(NEW, learn.dls.vocab[0]))
    torch.testing.assert_close(learn.model.eval()(x)[0][:, [0, 2, 4]], before)
    learn.fit(1)


@pytest.mark.parametrize(
    "last, dls, cause",
    [
        ((), lambda: loaders("single", ["ant", "bee", "cat"]), "lack the class 'dog'"),
        ((), lambda: None, "need a vocab"),
        ((nn.LayerNorm(3),), lambda: loaders("single", NEW), "for the head, add_classes would make the model fail"),
    ],
)
def test_what_cannot_be_added_leaves_the_learner(last, dls, cause):
    learn = trained("single", *last)
    before = scores(learn)
    with pytest.raises(ValueError, match=cause):
        learn.add_classes(dls())
    torch.testing.assert_close(scores(learn), before, rtol=0, atol=0)
    learn.fit(1)


def test_the_normalisation_that_a_vision_learner_has_added_is_carried_over():
    learn = trained("single")
    learn.dls.add_tfms([Normalize.from_stats(*imagenet_stats, cuda=False)], "after_batch")
    before = learn.get_preds(act=noop)[0]
    torch.testing.assert_close(learn.add_classes(loaders("single", NEW)).get_preds(act=noop)[0][:, [0, 2, 4]], before)


def test_a_table_needs_the_old_categories():
    def table(kinds, names):
        frame = pd.DataFrame({"kind": kinds * 15, "name": (names * 10)[:30]})
        return TabularDataLoaders.from_df(
            frame, ".", [Categorify], ["kind"], [], "name", valid_idx=range(25, 30), bs=5, device="cpu"
        )

    learn = quiet(tabular_learner(table(["u", "v"], OLD), [4]))
    before = learn.get_preds(act=noop)[0]
    with pytest.raises(ValueError, match="old categories"):
        learn.add_classes(table(["a", "u"], NEW))
    torch.testing.assert_close(learn.add_classes(table(["u", "v"], NEW)).get_preds(act=noop)[0][:, [0, 2, 4]], before)
