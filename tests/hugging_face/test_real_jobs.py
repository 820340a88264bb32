"""What a fine-tuning job meets besides its batches: optimizers, new tokens, generation and pairs."""

import copy
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from fastai.basics import Adam, Callback, ranger
from fastai.callback.schedule import ParamScheduler, SchedLin
from fastai.callback.training import GradientClip
from keyword_models import WORDS, collate, llama, ours, reference, task, torch_loader
from support import EXACT_FLOAT32, error, profiled_peak, weights
from wording import warns

from fastai_accum import ChunkOutputLayer, GrowNetwork, IdentityBlock, MicroBatch, hf_learner


def test_the_lines_of_moving_over_give_the_trainers_weights(tmp_path):
    model, items = task("causal", 24)
    arguments = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "learning_rate": 0.01}
    others = {"train_sampling_strategy": "sequential", "save_strategy": "no", "use_cpu": True, "report_to": []}
    trainer = hf.Trainer(copy.deepcopy(model), hf.TrainingArguments(tmp_path, **arguments, **others), collate, items)
    trainer.train()
    adamw = partial(torch.optim.AdamW, weight_decay=0)
    learn = ours(model, torch_loader(items), [MicroBatch(4), GradientClip(1.0)], opt_func=adamw)
    learn.fit(3, cbs=ParamScheduler({"lr": SchedLin(0.01, 0)}))
    assert error(learn, trainer, model) < 1e-4


def test_no_validation_set_is_no_cause_for_a_warning():
    model, items = task("causal")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        hf_learner(model, torch_loader(items), opt_func=torch.optim.AdamW, cbs=MicroBatch(4)).fit(1)
    assert not [each for each in caught if "empty" in str(each.message)]


@pytest.mark.long(one_in=5)
@pytest.mark.parametrize("opt", [Adam, ranger, torch.optim.AdamW])
@pytest.mark.parametrize("is_tied", [True, False])
def test_new_tokens_keep_the_old_rows_state(is_tied, opt):
    def moments(learn):
        state = getattr(learn.opt, "opt", learn.opt).state
        own = [state[layer.weight] for layer in (learn.model.get_input_embeddings(), learn.model.lm_head)]
        return torch.stack([each.get("sqr_avg", each.get("exp_avg_sq")) for each in own]).clone()

    def grow(model):
        seen.append(moments(learn))
        return model.resize_token_embeddings(WORDS + 4, mean_resizing=False)

    seen, cbs = [], [MicroBatch(3), ChunkOutputLayer(), GrowNetwork(grow, at=7, warmup=1)]
    learn = ours(llama(tie_word_embeddings=is_tied), torch_loader(task("causal")[1]), cbs, opt_func=opt)
    learn.fit(3, cbs=Callback(after_step=lambda own: own.train_iter == 7 and seen.append(moments(learn))))
    before, after = seen
    assert torch.equal(after[:, :WORDS], before) and after[1, WORDS:].any() and after.shape[1] == WORDS + 4
    assert (learn.model.lm_head.weight is learn.model.get_input_embeddings().weight) == is_tied


@pytest.mark.long(one_in=2)
@pytest.mark.parametrize("position", [1, 2])
def test_a_new_decoder_block_runs_or_is_reported(position):
    def grow(is_counted, model):
        model.model.layers.insert(position, IdentityBlock(copy.deepcopy(model.model.layers[0])))
        model.config.num_hidden_layers += is_counted

    def fitted(is_counted):
        learn = ours(model, torch_loader(items), [MicroBatch(3), GrowNetwork(partial(grow, is_counted), at=1)])
        learn.fit(1)
        return learn

    model, items = llama(use_cache=False).double(), task("causal")[1]
    with warns("idle block", "layers.2"):
        fitted(False)
    expected = reference(model, torch_loader(items), [GrowNetwork(lambda glued: grow(True, glued.model), at=1)])
    expected.fit(1)
    learn = fitted(True)
    assert learn.model.model.layers[position].gate != 0
    torch.testing.assert_close(weights(learn.model), weights(expected.model), rtol=1e-5, atol=1e-7)


@pytest.mark.long(one_in=5)
@pytest.mark.parametrize("event", ["before_batch", "after_step", "after_epoch"])
@pytest.mark.parametrize("do_sample", [False, True])
def test_generating_in_a_callback(event, do_sample):
    def generate(callback):
        prompts = torch.full((5, 3), 7)
        seen.append(callback.learn.model.generate(prompts, min_new_tokens=3, max_new_tokens=3, do_sample=do_sample))

    (model, items), seen = task("causal"), []
    learn = ours(model, torch_loader(items), [MicroBatch(3), ChunkOutputLayer(), Callback(**{event: generate})])
    learn.fit(1), (expected := reference(model, torch_loader(items))).fit(1)
    assert error(learn, expected, model) < EXACT_FLOAT32 and seen[0].shape == (5, 6)


@pytest.mark.long(one_in=2)
@pytest.mark.parametrize("words", [4000, WORDS])
def test_a_budget_for_a_pairwise_loss(words):
    def loss(logits, labels):
        rows.append(len(labels))
        chosen, rejected = logits[:, :-1].log_softmax(-1).gather(2, labels[:, 1:, None]).sum((1, 2)).chunk(2)
        return -F.logsigmoid(0.1 * (chosen - rejected)).mean()

    model, rows = llama(vocab_size=words).double(), []
    batches = [{"input_ids": ids, "labels": ids} for ids in torch.randint(words, (3, 16, 64))]
    learn, expected = (ours(model, batches, loss_func=loss) for _ in range(2))
    budget = int(profiled_peak(partial(expected.fit, 1)) * 0.4)
    assert profiled_peak(lambda: learn.to_budget(budget).fit(1)) + weights(model).nbytes <= budget
    assert error(learn, expected, model) < EXACT_FLOAT32 and min(rows) > 1


def test_a_models_loss_that_gains_a_term_in_the_middle_of_a_fit():
    def fitted(cbs):
        def add_term(_, args, output):
            if learn.train_iter > 1:
                output.loss = output.loss + output.logits.square().mean()

        learn = ours(model, torch_loader(items), cbs)
        learn.model.register_forward_hook(add_term)
        learn.fit(1)
        return learn

    model, items = task("causal", 32)
    assert error(fitted([MicroBatch(2)]), fitted([]), model) < EXACT_FLOAT32


@pytest.mark.long(one_in=2)
@pytest.mark.parametrize("whole_loss", ["auto", True])
def test_dpo_against_the_model_without_its_adapter(whole_loss):
    def fitted(cbs):
        def scores(logits, ids):
            return logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None]).sum((1, 2))

        def loss(logits, ids):
            with torch.no_grad(), learn.model.disable_adapter():
                before = scores(learn.model(input_ids=ids).logits, ids)
            chosen, rejected = (scores(logits, ids) - before).chunk(2)
            return -F.logsigmoid(chosen - rejected).mean()

        learn = ours(model, batches, cbs, loss_func=loss)
        learn.fit(2)
        return learn

    model, batches = task("LoRA")[0], [{"input_ids": ids, "label_ids": ids} for ids in torch.randint(WORDS, (2, 8, 9))]
    split = fitted([MicroBatch(3, whole_loss=whole_loss), ChunkOutputLayer()])
    assert error(split, fitted([]), model) < EXACT_FLOAT32
