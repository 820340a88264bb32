"""Use `isinstance` with a class that has not been imported"""

import sys
from typing import Any

_MODULES = {
    "fastai.callback.tensorboard": "TensorBoardProjectorCallback",
    "fastai.callback.training": "GradientAccumulation ShortEpochCallback",
    "fastai.callback.fp16": "NonNativeMixedPrecision",
    "fastai.callback.schedule": "LRFinder ParamScheduler",
    "fastai.callback.progress": "ProgressCallback",
    "fastai.callback.core": "GatherPredsCallback TrainEvalCallback",
    "fastai.callback.tracker": "TerminateOnNaNCallback",
    "fastai.callback.rnn": "RNNRegularizer",
    "fastai.learner": "Recorder",
    "fastai.distributed": "DistributedDL DistributedTrainer ParallelTrainer",
    "fastai.text.models.awdlstm": "AWD_LSTM",
    "fastai.text.models.core": "SentenceEncoder",
    "fastai.vision.gan": "AdaptiveGANSwitcher FixedGANSwitcher GANDiscriminativeLR GANTrainer",
    "fastai_accum.distributed.shares": "SharedDL",
    "torch._dynamo.eval_frame": "OptimizedModule",
    "torch.distributed.fsdp": "FSDPModule FullyShardedDataParallel",
    "transformers.modeling_utils": "PreTrainedModel",
    "deepspeed.runtime.engine": "DeepSpeedEngine",
}
_MODULE_OF = {name: module for module, classes in _MODULES.items() for name in classes.split()}


def is_a(value: Any, *names: str) -> bool:
    "Return whether `value` is an instance of one of these classes. If nobody has imported a class, it has none."
    return isinstance(value, tuple([getattr(sys.modules.get(_MODULE_OF[name]), name, ()) for name in names]))
