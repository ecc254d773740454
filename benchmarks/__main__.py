"""Run the benchmarks: python -m benchmarks DATA [NAME ...]

DATA is a folder with coco/, sroie/, bccd/, omniglot/ and llamafactory/.
`python -m benchmarks families` needs no data. It verifies each architecture, and updates docs/models.md.
`training` is meant for a GPU, and runs only when it is named. For its options: python -m benchmarks.training --help
"""

import argparse
import importlib
import os
import sys
import tempfile
import warnings
from pathlib import Path

NAMES = (
    "throughput",
    "large_inputs",
    "long_chats",
    "device_resize",
    "kernels",
    "growth",
    "second_setup",
    "indexing",
    "packing",
    "fewshot",
    "copies",
    "episodes",
    "layout",
    "planning",
    "fidelity",
    "exact_pixels",
    "family_speed",
    "memory",
    "loss_memory",
    "map_memory",
    "feature_cache",
    "review_page",
    "compare",
    "step_log",
    "preferences",
    "predicting",
    "training",
)
DEFAULT_NAMES = tuple(name for name in NAMES if name != "training")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: {' '.join(DEFAULT_NAMES)}")
    parser.add_argument("--weights", action="store_true", help="with families: also run a published checkpoint")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    if "families" in (str(arguments.data), *arguments.names):
        if len(arguments.names) > (str(arguments.data) != "families"):
            parser.error("run families on its own.")
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["LIT_MM_CACHE"] = scratch
            sys.exit(not importlib.import_module("benchmarks.families").sweep(arguments.weights))
    for name in arguments.names or DEFAULT_NAMES:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["LIT_MM_CACHE"] = f"{scratch}/cache"
            print(f"\n{name}", flush=True)
            importlib.import_module(f"benchmarks.{name}").main(arguments.data.absolute(), Path(scratch))
