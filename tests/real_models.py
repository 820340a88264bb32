"""Small copies of the models that people train, with batches as their loaders make them."""

import copy
from array import array
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from fastai.basics import SGD, DataLoader, DataLoaders, Learner, TrainEvalCallback
from support import EXACT, EXACT_FLOAT32, weights
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from fastai_accum.utils.trials import IN_TRIAL

WINDOW = 8
TINY = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}


class Wired(nn.Module):
    "`forward(self, *inputs)` over the named parts. Plain tensors become buffers."

    def __init__(self, forward, **parts):
        super().__init__()
        self.function = forward
        for name, part in parts.items():
            self.register_buffer(name, part) if type(part) is torch.Tensor else setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


class Rows:
    "A hook that notes how many rows a layer is given. It keeps them where a trial's snapshot cannot take them back."

    def __init__(self):
        self.seen = array("q")

    def __call__(self, layer, inputs):
        if torch.is_grad_enabled() or not IN_TRIAL.get():  # a test without a graph has room for more rows
            self.seen.append(len(inputs[0]))

    @property
    def most(self):
        return max(self.seen, default=0)


class RealRows(Rows):
    "The same, without any run of the model's test."

    def __call__(self, layer, inputs):
        if not IN_TRIAL.get():
            super().__call__(layer, inputs)


@dataclass
class Setup:
    model: nn.Module
    items: list
    loss: object = F.cross_entropy
    collate: object = None
    n_inp: int = 1
    heavy: tuple = ()  # the layers that must see micro-batches only
    tolerance: float = EXACT
    lr: float = 0.02
    dtype: torch.dtype = torch.float64

    def learner(self, bs, *cbs, validates=True):
        loaders = [
            DataLoader(items, bs=bs, create_batch=self.collate) for items in (self.items, self.items * validates)
        ]
        dls = DataLoaders(*loaders, device="cpu")
        dls.n_inp = self.n_inp
        cbs = [TrainEvalCallback(), *cbs]
        return Learner(dls, copy.deepcopy(self.model).to(self.dtype), self.loss, SGD, cbs=cbs, default_cbs=False)

    def trained(self, bs, *cbs, **options):
        learn, rows = self.learner(bs, *cbs, **options), Rows()
        for name in self.heavy:
            learn.model.get_submodule(name).register_forward_pre_hook(rows)
        torch.manual_seed(1)
        learn.fit(1, self.lr)
        return learn.model, rows.most

    def error(self, bs, *cbs, window=WINDOW, reference_loss=None, compares_buffers=True, **options):
        "Against the reference, and the most rows that a heavy layer saw. Buffers must agree if the weights do."
        ours, rows = self.trained(bs, *cbs, **options)
        reference, _ = replace(self, loss=reference_loss or self.loss).trained(window, **options)
        error = float((weights(ours) - weights(reference)).norm() / (weights(reference) - weights(self.model)).norm())
        if compares_buffers and error < self.tolerance:
            torch.testing.assert_close(dict(ours.named_buffers()), dict(reference.named_buffers()))
        return error, rows


def own_loss(output, *_):
    return output["loss"]


def sentences(n=19):
    return [torch.randint(3, 30, (int(length),)) for length in torch.randint(3, 10, (n,))]


def _detection(make, *heads):
    def target(count):
        corners = torch.rand(count, 2).double() * 12
        return {"boxes": torch.cat([corners, corners + 13], 1), "labels": torch.randint(1, 3, (count,))}

    def collate(batch):
        images, targets = map(list, zip(*batch, strict=True))
        return images, targets, targets

    def loss(output, targets):  # in validation a detector gives its detections
        return sum(output.values()) if isinstance(output, dict) else sum(each["scores"].sum() for each in output)

    backbone = nn.Sequential(nn.Conv2d(3, 32, 8, 8), nn.Tanh())
    backbone.out_channels = 32
    items = [(torch.rand(3, 32, 32 + 8 * (i % 3)).double(), target(1 + i * i % 4)) for i in range(19)]
    model = make(backbone, num_classes=3, min_size=32, max_size=48)
    return Setup(model, items, loss, collate, n_inp=2, heavy=("backbone.0", *heads), tolerance=1e-7, lr=0.002)


def retinanet():
    from torchvision.models.detection import RetinaNet
    from torchvision.models.detection.anchor_utils import AnchorGenerator

    anchors = AnchorGenerator(((8, 16),), ((1.0,),))
    return _detection(lambda *a, **k: RetinaNet(*a, anchor_generator=anchors, **k), "head.regression_head.conv")


def fcos():
    from torchvision.models.detection import FCOS
    from torchvision.models.detection.anchor_utils import AnchorGenerator

    anchors = AnchorGenerator(((8,),), ((1.0,),))
    return _detection(lambda *a, **k: FCOS(*a, anchor_generator=anchors, **k), "head.regression_head.conv")


def faster_rcnn():
    "Its samplers draw from the same random state, since they see the whole batch."
    from torchvision.models.detection import FasterRCNN
    from torchvision.models.detection.anchor_utils import AnchorGenerator
    from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
    from torchvision.ops import MultiScaleRoIAlign

    def make(backbone, num_classes, **sizes):
        anchors, pool = AnchorGenerator(((8, 16),), ((1.0,),)), MultiScaleRoIAlign(["0"], 2, 1)
        heads = {"box_head": TwoMLPHead(32 * 4, 8), "box_predictor": FastRCNNPredictor(8, num_classes)}
        return FasterRCNN(backbone, rpn_anchor_generator=anchors, box_roi_pool=pool, **heads, **sizes)

    return _detection(make, "rpn.head.conv")


def detr():
    "Its loss takes float32 only."
    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

    def collate(batch):
        images, labels = zip(*batch, strict=True)
        return {"pixel_values": torch.stack(images), "labels": list(labels)}, torch.zeros(len(batch))

    def target(count):
        return {"class_labels": torch.randint(3, (count,)), "boxes": 0.3 + 0.3 * torch.rand(count, 4)}

    backbone = ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], out_features=["stage1"])
    halves = {"layers": 1, "ffn_dim": 16, "attention_heads": 2}
    sizes = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in halves.items()}
    config = DetrConfig(backbone_config=backbone, d_model=16, num_queries=5, num_labels=3, dropout=0.0, **sizes)
    model = Wired(lambda m, batch: m.net(**batch), net=DetrForObjectDetection(config))
    items = [(torch.rand(3, 16, 16), target(1 + i * i % 4)) for i in range(19)]
    heavy = ("net.model.backbone", "net.model.input_projection", "net.model.decoder.layers.0.mlp")
    return Setup(model, items, own_loss, collate, heavy=heavy, tolerance=1e-4, lr=0.002, dtype=torch.float32)


def clip():
    from transformers import CLIPConfig, CLIPModel

    text = {"vocab_size": 30, "bos_token_id": 1, "eos_token_id": 2, **TINY}
    config = CLIPConfig(text_config=text, vision_config={"image_size": 8, "patch_size": 4, **TINY}, projection_dim=8)
    model = Wired(lambda m, words, image: m.net(words, image, return_loss=True), net=CLIPModel(config))
    items = list(zip(torch.randint(3, 30, (19, 6)), torch.randn(19, 3, 8, 8).double(), torch.zeros(19), strict=True))
    heavy = ("net.text_model.encoder.layers.0.mlp", "net.vision_model.encoder.layers.0.mlp")
    return Setup(model, items, own_loss, n_inp=2, heavy=heavy, tolerance=EXACT_FLOAT32, lr=0.002)


def mixtral(use_cache=False):
    from transformers import MixtralConfig, MixtralForCausalLM

    def collate(batch):
        ids = pad_sequence(batch, batch_first=True)
        return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.where(ids != 0, -100)}, ids

    options = {"num_key_value_heads": 2, "num_local_experts": 4, "experts_implementation": "eager"}
    net = MixtralForCausalLM(MixtralConfig(vocab_size=30, router_aux_loss_coef=0.5, **options, **TINY))
    model = Wired(lambda m, batch: m.net(**batch, output_router_logits=True, use_cache=use_cache), net=net)
    heavy = ("net.model.layers.0", "net.lm_head")
    items = [each.repeat(3) for each in sentences()]  # a square batch would be tested by its columns too
    return Setup(model, items, own_loss, collate, heavy=heavy, tolerance=EXACT_FLOAT32)


def _scorer():
    "The log-probability of each padded sequence under a small GPT-2."
    from text_models import CausalLM

    def score(m, ids):
        logits = m.lm(ids % 12 - 100 * (ids == 0))[:, :, :-1]
        return -(F.cross_entropy(logits, ids[:, 1:] % 12, reduction="none") * (ids[:, 1:] != 0)).sum(1)

    return Wired(score, lm=CausalLM(own_loss=False))


def _preference(chosen, rejected):
    return -F.logsigmoid(0.5 * (chosen - rejected)).mean()


def _stacked(batch):
    chosen, rejected = zip(*batch, strict=True)
    return pad_sequence([*chosen, *rejected], batch_first=True)


def _dpo(model, loss, collate, **options):
    pairs = list(zip(sentences(), sentences(), strict=True))
    heavy = tuple(name for name, _ in model.named_modules() if name.endswith("h.0.mlp"))
    return Setup(model, pairs, loss, collate, heavy=heavy, **options)


def dpo_as_two_tensors():
    def collate(batch):
        return *(pad_sequence(part, batch_first=True) for part in zip(*batch, strict=True)), torch.zeros(len(batch))

    model = Wired(lambda m, chosen, rejected: (m.score(chosen), m.score(rejected)), score=_scorer())
    return _dpo(model, lambda pred, _: _preference(*pred), collate, n_inp=2)


def dpo_stacked_with_a_target_for_each_pair():
    return _dpo(_scorer(), lambda pred, _: _preference(*pred.chunk(2)), lambda b: (_stacked(b), torch.zeros(len(b))))


def dpo_stacked_with_a_target_for_each_row():
    return _dpo(_scorer(), lambda pred, _: _preference(*pred.chunk(2)), lambda b: (_stacked(b), _stacked(b)))


def dpo_stacked_and_paired_in_the_model():
    model = Wired(lambda m, ids: torch.sub(*m.score(ids).chunk(2)), score=_scorer())
    return _dpo(model, lambda margin, y: _preference(margin, y), lambda b: (_stacked(b), torch.zeros(len(b))))


class Quantiser(nn.Module):
    "It moves its codes by a moving average, kept in a buffer, in a parameter's data or in a new parameter."

    def __init__(self, keeps):
        super().__init__()
        self.keeps, codes = keeps, 0.3 * torch.randn(6, 4)
        self.register_buffer("codes", codes) if keeps == "buffer" else setattr(self, "codes", nn.Parameter(codes))

    def forward(self, z):
        flat, codes = z.movedim(1, -1).reshape(-1, 4), self.codes.detach().clone()
        chosen = F.one_hot(torch.cdist(flat, codes).argmin(1), len(codes)).to(z.dtype)
        if self.training:
            counts = chosen.sum(0)[:, None]
            moved = codes.lerp(torch.where(counts > 0, chosen.T @ flat.detach() / counts.clamp(min=1), codes), 0.2)
            if self.keeps == "new parameter":
                self.codes = nn.Parameter(moved)
            else:
                self.codes.data.copy_(moved)
        quantised = (chosen @ codes).view(z.movedim(1, -1).shape).movedim(-1, 1)
        perplexity = torch.special.entr(chosen.mean(0)).sum().exp()
        return z + (quantised - z).detach(), F.mse_loss(z, quantised), perplexity


def vq_vae(keeps="buffer"):
    def forward(m, x):
        z, commitment, _ = m.quantise(m.encode(x))
        return m.decode(z), commitment

    def loss(output, x):
        return F.mse_loss(output[0], x) + 0.25 * output[1]

    encode = nn.Sequential(nn.Conv2d(1, 6, 2, 2), nn.Tanh(), nn.Conv2d(6, 4, 1))
    model = Wired(forward, encode=encode, quantise=Quantiser(keeps), decode=nn.ConvTranspose2d(4, 1, 2, 2))
    items = [(x, x) for x in torch.randn(19, 1, 4, 4).double()]
    return Setup(model, items, loss, heavy=("encode.0", "decode"), lr=0.3)


def gan_critic():
    from fastai.vision.gan import gan_critic

    items = list(zip(torch.randn(19, 3, 16, 16).double(), torch.rand(19, 1).double(), strict=True))
    model = gan_critic(nf=8, n_blocks=1, p=0.0)
    return Setup(model, items, F.binary_cross_entropy_with_logits, heavy=("0.0",))


MODELS = {
    make.__name__: make
    for make in (
        retinanet,
        fcos,
        faster_rcnn,
        detr,
        clip,
        mixtral,
        dpo_as_two_tensors,
        dpo_stacked_with_a_target_for_each_pair,
        dpo_stacked_with_a_target_for_each_row,
        dpo_stacked_and_paired_in_the_model,
        vq_vae,
        gan_critic,
    )
}
