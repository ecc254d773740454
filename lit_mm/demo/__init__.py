"""The demo data: scenes that are drawn into the cache on first use, in the real formats."""

import shutil
from hashlib import blake2b
from pathlib import Path

from lit_mm.runtime.cache import cache_folder, lock_for


def demo_folder() -> Path:
    """Named after the code that draws it, so that another release never finds stale scenes."""
    code = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))
    folder = cache_folder("demo") / blake2b(code, digest_size=4).hexdigest()
    if folder.is_dir():
        return folder
    with lock_for(folder):
        if not folder.is_dir():
            from lit_mm.demo.files import write_demo

            draft = folder.with_suffix(".partial")
            shutil.rmtree(draft, ignore_errors=True)
            write_demo(draft)
            draft.rename(folder)
    return folder
