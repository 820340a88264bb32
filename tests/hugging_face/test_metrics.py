"""fastai's metrics get the labels that the loss gets, and the user's own get them as they come."""

from functools import partial
from types import SimpleNamespace

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from fastai.losses import CrossEntropyLossFlat
from fastai.metrics import CorpusBLEUMetric, F1Score, RocAucBinary, accuracy, error_rate, top_k_accuracy
from keyword_models import BERT, WORDS, collate, ours, sentence, task, torch_loader
from sklearn.metrics import f1_score, roc_auc_score

from fastai_accum import AccumulateGradients, ChunkOutputLayer, MicroBatch

WAYS = {"whole": list, "split": lambda: [MicroBatch(2)], "chunks": lambda: [MicroBatch(2), ChunkOutputLayer()]}


def metrics():
    return [accuracy, error_rate, partial(top_k_accuracy, k=8), F1Score(average="macro")]


def counted(model, items, shift, ignored=-100):
    "The logits and the labels of every counted position, from one sample at a time."
    pairs = []
    for item in items:
        labels, logits = item["labels"][shift:], model.eval()(**collate([item])).logits[0].detach()
        logits = logits[len(logits) - len(item["labels"]) : len(logits) - shift]
        pairs.append((logits[labels != ignored], labels[labels != ignored]))
    return pairs


def expected(*args, **kwargs):
    logits, labels = map(torch.cat, zip(*counted(*args, **kwargs), strict=True))
    right, near = ((logits.topk(k).indices == labels[:, None]).any(1).double().mean().item() for k in (1, 8))
    return pytest.approx([right, 1 - right, near, f1_score(labels, logits.argmax(1), average="macro")], abs=1e-6)


@pytest.mark.long(one_in=5)
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("name", "shift"), [("causal", 1), ("LoRA", 1), ("masked", 0), ("sequence to sequence", 0)])
def test_language_models(name, shift, way):
    model, items = task(name, 41)
    found = ours(model, torch_loader(items, 7), WAYS[way](), metrics=metrics()).validate()
    assert list(found[1:]) == expected(model, items, shift)


def test_training_metrics():
    model, items = task("causal")
    learn = ours(model, torch_loader(items, 2), [AccumulateGradients(8)], metrics=metrics())
    learn.recorder.train_metrics = True
    learn.fit(1, 0.0)
    assert list(learn.recorder.values[0][1:5]) == expected(model, items, 1)


def test_prompt_tuning_has_more_logits_than_labels():
    model, items = task("causal")
    model = peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)).double()
    items = [item | {"labels": item["labels"].index_fill(0, torch.tensor(0), -100)} for item in items]
    assert list(ours(model, torch_loader(items), metrics=metrics()).validate()[1:]) == expected(model, items, 1)


def shifting(logits, labels):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def not_shifting(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


@pytest.mark.parametrize(("loss", "shift"), [(shifting, 1), (not_shifting, 0), (CrossEntropyLossFlat(), 0)])
def test_a_loss_of_the_users_on_a_causal_model(loss, shift):
    model, items = task("causal")
    items = [item | {"labels": item["labels"].roll(shift - 1)} for item in items]
    found = ours(model, torch_loader(items), metrics=metrics(), loss_func=loss).validate()
    assert list(found[1:]) == expected(model, items, shift)


def test_a_tagger_with_a_batch_that_has_no_labels():
    model, items = hf.BertForTokenClassification(hf.BertConfig(num_labels=2, **BERT)), [sentence() for _ in range(12)]
    items = [item | {"labels": item["input_ids"] % 3 - 1} for item in items]
    items = [
        item | {"labels": item["labels"].where((item["labels"] >= 0) & (i > 3), -100)} for i, item in enumerate(items)
    ]
    logits, labels = map(torch.cat, zip(*counted(model, items, 0), strict=True))
    found = ours(model, torch_loader(items, 4), metrics=[accuracy, RocAucBinary()]).validate()
    right = (logits.argmax(1) == labels).float().mean().item()
    assert list(found[1:]) == pytest.approx([right, roc_auc_score(labels, logits.softmax(1)[:, 1])])


def test_bleu_leaves_out_the_padding():
    model, items = task("sequence to sequence")
    learn, plain = ours(model, torch_loader(items), metrics=CorpusBLEUMetric(WORDS)), CorpusBLEUMetric(WORDS)
    learn.validate(), plain.reset()
    for logits, labels in counted(model, items, 0):
        plain.accumulate(SimpleNamespace(training=False, pred=logits[None], y=labels[None]))
    assert (learn.metrics[0].corrects, learn.metrics[0].counts) == (plain.corrects, plain.counts)


def test_a_metric_of_the_users_gets_the_labels_as_they_come():
    seen = []

    def own(logits, labels):
        seen.append(labels)
        return torch.zeros(())

    model, items = task("causal", 8)
    ours(model, torch_loader(items), metrics=[accuracy, own]).validate()
    assert torch.equal(seen[0], collate(items)["labels"])
