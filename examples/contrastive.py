"""Train an image encoder and a text encoder to agree, as CLIP does: python examples/contrastive.py [STEPS]"""

import sys
import zlib

import lightning as L
import torch
from torch import nn

from lit_mm import CaptionBatch, MultimodalDataModule
from lit_mm.demo import demo_folder

WIDTH, WORDS = 64, 1024


class Matcher(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        layers = [nn.Conv2d(3, WIDTH, 4, 4), nn.ReLU(), nn.Conv2d(WIDTH, WIDTH, 3), nn.ReLU()]
        self.see = nn.Sequential(*layers, nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.BatchNorm1d(WIDTH))
        self.read = nn.Embedding(WORDS, WIDTH)

    def forward(self, batch: CaptionBatch) -> torch.Tensor:
        """(images, captions): how well each fits each."""
        words = [[zlib.crc32(word.encode()) % WORDS for word in text.split()] for text in batch.captions]
        texts = torch.stack([self.read(torch.tensor(own, device=self.device)).mean(0) for own in words])
        return 10 * nn.functional.cosine_similarity(self.see(batch.images)[:, None], texts[None], dim=2)

    def training_step(self, batch: CaptionBatch) -> torch.Tensor:
        fits, right = self(batch), batch.matches.float()  # Two images may well have the same caption.
        both_ways = ((fits, right), (fits.T, right.T))
        return sum(nn.functional.cross_entropy(said, true / true.sum(1, keepdim=True)) for said, true in both_ways)

    def validation_step(self, batch: CaptionBatch) -> None:
        found = batch.matches.gather(1, self(batch).argmax(1, keepdim=True)).float().mean()
        self.log("found", found, batch_size=batch.weight * len(batch.captions), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=5e-3)


def main(steps: int = 500) -> float:
    L.seed_everything(0)
    entry = {"path": demo_folder() / "captions_train.json", "task": "contrastive", "size": 32, "holdout": 0.1}
    data = MultimodalDataModule(train={"scenes": entry}, batch_size=32, num_workers=0, steps_per_epoch=steps)
    trainer = L.Trainer(max_epochs=1, logger=False, enable_checkpointing=False)
    trainer.fit(Matcher(), data)
    return float(trainer.callback_metrics["found"])


if __name__ == "__main__":
    print(f"Held-out images that find their caption among 32: {main(*map(int, sys.argv[1:])):.2f}")
