"""As `throughput`, where there are many pixels: a grid of tiles, photos of 12 megapixels, and warped receipts."""

import csv
from pathlib import Path

from PIL import Image
from transformers import AutoProcessor

from benchmarks import peers
from benchmarks.running import SMOLVLM
from benchmarks.throughput import COCO, captioned, compare, installed, llava_spec, ours, print_versions
from lit_mm.sources.opening import open_source
from lit_mm.sources.source import Source


def enlarged(pairs: peers.Pairs, table: Path) -> peers.Pairs:
    """Copies at 4000 × 3000, which lie beside the table that lists them."""
    large = [(str(table.with_name(f"{number}.jpg")), text) for number, (_, text) in enumerate(pairs)]
    for (file, _), (original, _) in zip(large, pairs, strict=True):
        Image.open(original).convert("RGB").resize((4000, 3000), Image.Resampling.BICUBIC).save(file, quality=90)
    with open(table, "w", newline="") as rows:
        csv.writer(rows).writerows([("image", "caption"), *large])
    return large


def main(data: Path, scratch: Path) -> None:
    print_versions()
    processor, coco = AutoProcessor.from_pretrained(SMOLVLM), captioned(data / COCO)
    loaders = {"lit_mm": ours({"path": data / COCO}, processor), "processor": peers.processor_recipe(coco, processor)}
    compare("COCO, default tiling", loaders)

    large = enlarged(coco[:16], scratch / "large.csv")
    loaders = {
        "lit_mm": ours({"path": scratch / "large.csv"}, processor, max_tiles=1),
        "floor": peers.floor(large, 512),
        "processor": peers.processor_recipe(large, processor, do_image_splitting=False),
    }
    compare("12 megapixels, one tile", loaders)

    scans = open_source(Source(str(data / "sroie")))[2]
    receipts = [(scan.image.path, " ".join(word.text for word in scan.words)) for scan in scans]
    spec = llava_spec(processor.tokenizer, 1024)
    loaders = {"lit_mm": ours({"path": data / "sroie", "task": {"name": "ocr", "style": "document"}}, spec)}
    if installed("megatron"):
        transform = peers.document_transform(1024)
        loaders["Energon"] = peers.energon(receipts, scratch / "shard", transform, spec.tokenizer, 576)
    compare("Receipts, document at 1024", loaders)
