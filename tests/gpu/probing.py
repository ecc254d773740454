import json
from pathlib import Path

import torch
from lightning.pytorch import Callback
from torch.distributed.tensor import DTensor

from lit_mm.metrics.mean import MeanScore
from lit_mm.training.losses import sample_losses


class NotesItsRank(MeanScore):
    def __init__(self, folder):
        super().__init__()
        self.folder = Path(folder)

    def score(self, prediction, target):
        (self.folder / f"scored_by_{torch.distributed.get_rank()}").touch()
        return 1.0


class Probe(Callback):
    """Makes the tiny model's loss go in chunks, as a large one's does, and writes to `path` how the run computed."""

    def __init__(self, path):
        self.path, self.chunk, self.computed = Path(path), sample_losses.CHUNK, set()

    def on_train_start(self, trainer, pl_module):
        sample_losses.CHUNK = 7 * pl_module.model.lm_head.out_features
        layer = pl_module.model.get_decoder().layers[0].mlp
        layer.register_forward_hook(lambda layer, inputs, output: self.computed.add(str(output.dtype)))

    def on_train_end(self, trainer, pl_module):
        weights = list(pl_module.parameters())
        facts = {
            "device": pl_module.device.type,
            "computed": sorted(self.computed),
            "trained": sorted({str(weight.dtype) for weight in weights if weight.requires_grad}),
            "frozen": sorted({str(weight.dtype) for weight in weights if not weight.requires_grad}),
            "sharded": any(isinstance(weight, DTensor) for weight in weights),
            "backend": torch.distributed.get_backend() if torch.distributed.is_initialized() else None,
        }
        if trainer.is_global_zero:
            self.path.write_text(json.dumps(facts))
        sample_losses.CHUNK = self.chunk

    def on_exception(self, trainer, pl_module, exception):
        sample_losses.CHUNK = self.chunk
