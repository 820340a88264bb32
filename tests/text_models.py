import torch
from fastai.text.all import AWD_LSTM, DataLoaders, ProgressCallback, awd_lstm_lm_config, language_model_learner, noop
from support import OPTIMIZERS
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel

VOCABULARY = 12


class CausalLM(nn.Module):
    "Takes token ids padded with -100. With `own_loss` it returns Hugging Face's output, which is float32."

    def __init__(self, own_loss, dropout=0.0):
        super().__init__()
        drops = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
        config = GPT2Config(
            vocab_size=VOCABULARY,
            n_embd=8,
            n_layer=1,
            n_head=2,
            n_positions=16,
            bos_token_id=0,
            eos_token_id=0,
            **drops,
        )
        self.gpt, self.own_loss = GPT2LMHeadModel(config).double(), own_loss

    def forward(self, ids):
        labels = ids if self.own_loss else None
        output = self.gpt(ids.clamp(min=0), attention_mask=ids >= 0, labels=labels, use_cache=False)
        return output if self.own_loss else output.logits.transpose(1, 2)


def padded_ids(n=22, length=9):
    ids = torch.randint(VOCABULARY, (n, length))
    return ids.where(torch.arange(length) < torch.randint(2, length + 1, (n, 1)), -100)


def awd_lstm_learner(dl, loss, cbs, drop_mult=1e-30):  # fastai cannot reset the model at exactly 0
    dls = DataLoaders(dl, dl)
    dls._device, dls.vocab = torch.device("cpu"), list(range(VOCABULARY))
    torch.manual_seed(0)
    config = awd_lstm_lm_config | {"emb_sz": 6, "n_hid": 8, "n_layers": 2}
    learn = language_model_learner(
        dls, AWD_LSTM, config, drop_mult, pretrained=False, cbs=cbs, opt_func=OPTIMIZERS["sgd"], lr=0.1
    )
    learn.loss_func = loss
    learn.model.double()
    learn.logger = noop
    return learn.remove_cb(ProgressCallback)


def token_loss(logits, y):
    return nn.functional.cross_entropy(logits.flatten(0, 1), y.flatten(), ignore_index=1)
