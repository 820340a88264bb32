"""Batches as users' loaders make them: how they are counted, and how they are split."""

import pytest
import torch
import torch.nn.functional as F
from fastai.basics import DataLoader
from real_models import WINDOW, Rows, Setup, Wired, own_loss, sentences
from support import EXACT, EXACT_FLOAT32, Watch, classes, error, learner, mlp, randn
from torch import nn
from transformers import DataCollatorWithFlattening, LlamaConfig, LlamaForCausalLM
from wording import refuses, warns

from fastai_accum import AccumulateGradients, MicroBatch
from fastai_accum.utils.trials import IN_TRIAL

N = 27


def columns(batch):
    return list(map(list, zip(*batch, strict=True)))


def listed_boxes():
    def loss(pred, targets):
        errors = [
            (p.view(3, 2)[: len(t["boxes"])] - t["boxes"]).square().sum() for p, t in zip(pred, targets, strict=True)
        ]
        return sum(errors) / len(targets)

    def collate(batch):
        xs, targets = columns(batch)
        return torch.stack(xs), targets

    items = [(randn(5), {"boxes": randn(i * i % 4, 2)}) for i in range(N)]
    return Setup(mlp(6), items, loss, collate, heavy=("0",))


def listed_images(container=list):
    "Three channels, so that three images look like a list of three tensors with three rows."
    model = Wired(lambda m, images: m.net(torch.stack([image.mean(1) for image in images])), net=mlp(inputs=3))
    items = [(randn(3, 2 + i % 3), torch.tensor(i % 3)) for i in range(N)]
    return Setup(
        model, items, collate=lambda b: (container(columns(b)[0]), torch.stack(columns(b)[1])), heavy=("net.0",)
    )


def shared_parts():
    def collate(batch):
        x, y = map(torch.stack, columns(batch))
        return {"positions": torch.arange(5.0)[None], "scale": torch.tensor(0.5), "x": x, "mode": "train"}, y

    model = Wired(lambda m, b: m.net(b["x"] * b["scale"] + b["positions"]), net=mlp())
    loss = lambda pred, y: F.cross_entropy(pred, y, reduction="sum") / len(y)  # noqa: E731
    return Setup(model, list(zip(*classes(N), strict=True)), loss, collate, heavy=("net.0",))


def concatenated_labels():
    def collate(batch):
        inputs, labels = columns(batch)
        return torch.stack(inputs), torch.cat(labels), torch.tensor([len(label) for label in labels])

    def loss(pred, labels, lengths):
        return F.ctc_loss(pred.log_softmax(-1).transpose(0, 1), labels, torch.full((len(pred),), 8), lengths)

    items = [(randn(8, 5), torch.randint(1, 3, (1 + i * i % 3,))) for i in range(N)]
    return Setup(mlp(), items, loss, collate, heavy=("0",))


def time_first(steps=11):
    def loss(pred, y):
        return (pred - y).square().sum() / y.shape[1] / 8

    model = Wired(lambda m, x: m.out(m.rnn(x)[0]), rnn=nn.GRU(5, 6), out=nn.Linear(6, 2))
    items = list(zip(randn(N, steps, 5), randn(N, steps, 2), strict=True))
    return Setup(model, items, loss, lambda batch: tuple(torch.stack(part, 1) for part in columns(batch)))


def graphs():
    "Nodes and edges of all the graphs together, and one label for each graph."

    def collate(batch):
        nodes, labels = columns(batch)
        graph = torch.cat([torch.full((len(each),), index) for index, each in enumerate(nodes)])
        edges = (graph[:, None] == graph).nonzero().T
        return torch.cat(nodes), edges, graph, torch.stack(labels)

    def forward(m, x, edges, graph):
        h = m.embed(x).tanh()
        h = h.index_add(0, edges[0], h[edges[1]] / 4)
        return m.head(h.new_zeros(int(graph.max()) + 1, 6).index_add(0, graph, h))

    items = [(randn(3 + i * i % 4, 5), torch.tensor(i % 3)) for i in range(N)]
    model = Wired(forward, embed=nn.Linear(5, 6), head=nn.Linear(6, 3))
    return Setup(model, items, collate=collate, n_inp=3)


def clouds():
    setup = graphs()
    with_edges, forward = setup.collate, setup.model.function
    setup.collate, setup.n_inp = lambda batch: with_edges(batch)[:1] + with_edges(batch)[2:], 2
    setup.model.function = lambda m, x, cloud: forward(m, x, torch.zeros(2, 0).long(), cloud)
    return setup


def flattened():
    def collate(batch):
        packed = DataCollatorWithFlattening()([{"input_ids": ids.tolist()} for ids in batch])
        return packed, packed["labels"]

    config = LlamaConfig(
        vocab_size=30, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    model = Wired(lambda m, batch: m.net(**batch, use_cache=False), net=LlamaForCausalLM(config))
    return Setup(model, sentences(N), own_loss, collate, tolerance=EXACT_FLOAT32)


def stacked_rows(length=4):
    "Two rows for each sample, of as many tokens as a small batch has samples."
    model = Wired(lambda m, ids: m.out(m.embed(ids).cumsum(1)).mT, embed=nn.Embedding(9, 4), out=nn.Linear(4, 9))
    loss = lambda pred, y: F.cross_entropy(pred, y, reduction="sum") / len(y)  # noqa: E731
    items = list(torch.randint(9, (N, 2, length)))
    return Setup(model, items, loss, lambda batch: (torch.cat(batch), torch.cat(batch)), heavy=("out",))


SPLIT = [listed_boxes, listed_images, lambda: listed_images(tuple), shared_parts, concatenated_labels]


@pytest.mark.parametrize("bs", [1, 2, 4])
@pytest.mark.parametrize("make", [*SPLIT, time_first, lambda: time_first(8), graphs, clouds, flattened, stacked_rows])
def test_windows_close_where_the_large_batch_ends(make, bs):
    setup = make()
    assert setup.error(bs, AccumulateGradients(WINDOW))[0] < setup.tolerance


def test_three_images_of_three_channels_are_told_from_the_model():
    assert listed_images().error(3, AccumulateGradients(9), window=9)[0] < EXACT


def test_points_are_split_by_their_share_of_the_samples():
    setup = clouds()
    setup.heavy = ("embed",)
    gap, rows = setup.error(WINDOW, MicroBatch(3))
    assert gap < EXACT and 3 < rows <= 3 * 4


def test_as_many_steps_as_samples_is_told_from_the_model():
    assert time_first(4).error(4, AccumulateGradients(WINDOW))[0] < EXACT


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("make", [*SPLIT, lambda: stacked_rows(WINDOW)])
def test_what_users_have_is_split(make, size):
    setup = make()
    learn, rows = setup.learner(WINDOW, MicroBatch(size)), Rows()
    learn.model.get_submodule(setup.heavy[0]).register_forward_pre_hook(
        lambda *call: None if IN_TRIAL.get() else rows(*call)
    )
    learn.fit(1)
    assert setup.error(WINDOW, MicroBatch(size))[0] < EXACT and rows.most <= size


def test_modules_takes_another_layout_too():
    setup = graphs()
    setup.heavy = ("embed",)
    gap, rows = setup.error(WINDOW, MicroBatch(3, modules="embed"))
    assert gap < EXACT and rows <= 3 * 4  # the nodes of three graphs


@pytest.mark.parametrize(
    "split, cause",
    [
        (lambda batch, size: None, "must return micro-batches"),
        (lambda batch, size: batch[0].split(size), "must return micro-batches"),
        (lambda batch, size: [batch], "1 piece of 8 samples"),
    ],
)
def test_a_split_that_is_wrong(split, cause):
    with pytest.raises(ValueError, match=cause):
        learner(mlp(), classes(), 8, F.cross_entropy, [MicroBatch(3, split=split)]).fit(1)


def test_one_packed_row_has_nothing_to_split():
    with warns("no part to split"):
        assert flattened().error(WINDOW, MicroBatch(3))[0] < EXACT_FLOAT32


@pytest.mark.parametrize("make", [time_first, flattened, stacked_rows])
def test_rescale_divides_by_the_loaders_samples(make):
    setup = make()
    setup.items = setup.items[:24]
    if make is flattened:
        setup.model = Wired(lambda m, batch: m.net(batch["input_ids"]), net=nn.Embedding(30, 2))
    setup.loss = lambda pred, y: pred.square().sum()
    gap = setup.error(
        2, AccumulateGradients(WINDOW, rescale="samples"), reference_loss=lambda pred, y: pred.square().sum() / WINDOW
    )[0]
    assert gap < EXACT


def test_a_count_in_doubt_is_refused_and_n_batches_settles_it():
    setup = graphs()
    small, large = ([setup.collate(setup.items[i : i + size]) for i in range(0, 24, size)] for size in (2, 8))
    model = setup.model.double()
    with refuses("count in doubt"):
        learner(model, small, None, F.cross_entropy, [AccumulateGradients(8)], n_inp=3).fit(1)
    learner(model, small, None, F.cross_entropy, [AccumulateGradients(8, exact=False)], n_inp=3).fit(1)
    ours = learner(model, small, None, F.cross_entropy, [AccumulateGradients(n_batches=4)], n_inp=3)
    reference = learner(model, large, None, F.cross_entropy, n_inp=3)
    for learn in ours, reference:
        learn.fit(1)
    assert error(ours, reference, model) < EXACT


def test_a_dataset_of_whole_batches_is_in_doubt():
    batches = list(zip(*(tensor.split(4) for tensor in classes(32)), strict=True))
    dl = torch.utils.data.DataLoader(batches, batch_size=1, collate_fn=lambda items: items[0])
    with refuses("count in doubt"):
        learner(mlp(), dl, None, F.cross_entropy, [AccumulateGradients(16)]).fit(1)


def test_a_batch_sampler_is_listened_to():
    class Sampler:
        def __len__(self):
            return 6

        def __iter__(self):
            return iter([[0], [1, 2, 3], [4, 5], [6, 7], [8, 9, 10], [11]])

    sampler, ends = Sampler(), Watch("after_step", lambda learn: learn.x.numel())
    dl = torch.utils.data.DataLoader(sentences(), batch_sampler=sampler, collate_fn=lambda b: (torch.cat(b)[None],) * 2)
    learner(nn.Embedding(30, 1), dl, None, lambda pred, y: pred.mean(), [AccumulateGradients(4), ends]).fit(1)
    assert ends.seen == [x.numel() for x, _ in dl][1::2] and dl.batch_sampler is sampler


def test_a_loader_that_makes_its_own_batches_is_counted_by_their_shapes():
    class InPairs(DataLoader):
        def __len__(self):
            return self.n // 2

        def chunkify(self, items):
            return zip(items, items, strict=True)

    ends = Watch("after_step", lambda learn: len(learn.x))
    dl = InPairs(list(zip(*classes(16), strict=True)), bs=64)
    learner(mlp(), dl, None, F.cross_entropy, [AccumulateGradients(8), ends]).fit(1)
    assert ends.seen == [8, 8]


@pytest.mark.parametrize("missing", [1, 2, 5])
def test_a_loader_that_yields_more_than_its_length(missing):
    class Modest(DataLoader):
        def __len__(self):
            return super().__len__() - missing

    model, data = mlp(), classes(43)
    ours = learner(model, Modest(list(zip(*data, strict=True)), bs=4), None, F.cross_entropy, [AccumulateGradients(16)])
    reference = learner(model, data, 16, F.cross_entropy)
    for learn in ours, reference:
        learn.fit(2)
    assert error(ours, reference, model) < EXACT


@pytest.mark.parametrize(
    "loss",
    [
        nn.CrossEntropyLoss(reduction="sum"),
        lambda pred, y: F.cross_entropy(pred, y) + 0.1 * pred.square().sum(),
        lambda pred, y: F.cross_entropy(pred, y, reduction="sum") / len(y),
    ],
)
@pytest.mark.parametrize("window", [{"n_samples": 16}, {"n_batches": 4}])
def test_a_summed_loss_is_shown_for_the_large_batch_and_validated_as_the_loader_gives_it(loss, window):
    model, data = mlp(), classes(37)
    ours, reference = learner(model, data, 4, loss, [AccumulateGradients(**window)]), learner(model, data, 16, loss)
    reference.dls.valid = ours.dls.valid
    for learn in ours, reference:
        learn.fit(2, 0.005)
    assert list(ours.recorder.values[-1]) == pytest.approx(list(reference.recorder.values[-1]))


@pytest.mark.parametrize("bs, make", [(4, lambda: AccumulateGradients(WINDOW)), (WINDOW, lambda: MicroBatch(3))])
@pytest.mark.parametrize("length", [4, WINDOW])
def test_a_collator_that_drops_samples(length, bs, make):
    "What is left of a batch then has as many tokens as the loader has samples, as if time came first."
    setup = stacked_rows(length)
    setup.items = [(ids[0], index not in (9, 18)) for index, ids in enumerate(setup.items)]
    setup.collate = lambda batch: (torch.stack([ids for ids, is_good in batch if is_good]),) * 2
    assert setup.error(bs, make())[0] < EXACT
