"""Time to the first batch at the start of a 1M-sample epoch, and when resuming near its end.

python benchmarks/resume.py
"""

import contextlib
import io
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

from lit_mm import MultimodalDataModule

RECORDS = 1_000_000
INDEX = "import sys; from lit_mm.sources.opening import Source, open_source; open_source(Source(sys.argv[1]))"


def first_batch(path: Path, packing: bool, share: float) -> float:
    options = {"train": {"chats": {"path": path}}, "processor": "tiny", "num_workers": 0, "packing": packing}
    with contextlib.redirect_stdout(io.StringIO()):
        earlier = MultimodalDataModule(**options)
        next(iter(earlier.train_dataloader()))
        # Moving the cursors is what consuming that share of the epoch would do to the state.
        state, jump = earlier.state_dict(), int(share * RECORDS / 4)
        stream = state["stream"]
        stream["batches"] += int(share * stream["steps_per_epoch"])
        stream["cursors"] = {lane: [n + jump for n in cursor] for lane, cursor in stream["cursors"].items()}
        start = time.perf_counter()
        data = MultimodalDataModule(**options)
        data.setup("fit")
        if share:
            data.load_state_dict(state)
        next(iter(data.train_dataloader()))
    return time.perf_counter() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "chats.jsonl"
        Image.new("RGB", (64, 64)).save(path.with_name("a.jpg"))
        with open(path, "w") as file:
            for n in range(RECORDS):
                turns = [{"from": "human", "value": "<image>What?"}, {"from": "gpt", "value": "a box " * (n % 40 + 1)}]
                file.write(json.dumps({"id": n, "image": "a.jpg", "conversations": turns}) + "\n")
        subprocess.run([sys.executable, "-c", INDEX, path], check=True)
        print(f"building the index: {resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime:.0f} s of CPU time")
        for packing in (False, True):
            rounds = [[first_batch(path, packing, share) for share in (0, 0.99)] for _ in range(5)]
            start, late = map(statistics.median, zip(*rounds, strict=True))
            print(f"packing={packing}: start {start:.2f} s, resume at 99% {late:.2f} s, ratio {late / start:.2f}")


if __name__ == "__main__":
    main()
