"""The demo data: scenes that are drawn into the cache on first use, in the real formats."""

import shutil
from hashlib import blake2b
from pathlib import Path

from lit_mm.runtime.cache import Label, cache_folder, hold, lock_for


def demo_folder() -> Path:
    """The folder of the demo's files. Its name is a hash of the code that draws them, so they are never stale."""
    code = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))
    folder = cache_folder("demo") / blake2b(code, digest_size=4).hexdigest()
    hold(folder)
    if folder.is_dir():
        return folder
    with lock_for(folder):
        if not folder.is_dir():
            from lit_mm.demo.scenes import write_demo

            Label(f"the demo {folder.name}, which checkpoints of it need").write(folder)
            draft = folder.with_suffix(".partial")
            shutil.rmtree(draft, ignore_errors=True)
            write_demo(draft)
            draft.rename(folder)
    return folder
