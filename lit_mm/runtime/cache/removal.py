"""Remove items of the cache, but never one that a job is using or making."""

import shutil
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from lit_mm.runtime.cache.holds import FOLDER, is_alive, is_held, is_locked, no_new_holds


def mapped_files(root: Path) -> set[Path]:
    """The indexes that processes of this machine have open. It finds the jobs that take no holds: those of earlier
    releases, and those that can only read the cache. Only Linux tells."""
    folder, found = f"{(root / 'index').resolve()}/", set()
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            mappings = (process / "maps").read_text(encoding="utf-8", errors="surrogateescape")
            found |= {root / "index" / rest.partition("\n")[0] for rest in mappings.split(folder)[1:]}
    return found


def is_in_use(files: Sequence[Path], mapped: Collection[Path]) -> bool:
    """For the files of one item."""
    if files[0].parent.name == FOLDER:
        return is_alive(files[0])
    locks = (file for file in files if file.suffix == ".lock" or file.parent.name == "feature_locks")
    return any(file in mapped for file in files) or is_held(files[0]) or any(map(is_locked, locks))


def remove_unless_in_use(files: Sequence[Path], mapped: Collection[Path]) -> bool:
    """Whether the files and folders of this one item have been removed. Links are removed, and not followed."""
    with no_new_holds(files[0].parent.parent):
        if is_in_use(files, mapped):
            return False
        for file in files:
            if file.is_dir() and not file.is_symlink():
                # Half a folder must not pass for a whole one, if this is interrupted.
                draft = file.with_suffix(".partial")
                if draft != file:
                    shutil.rmtree(draft, ignore_errors=True)
                shutil.rmtree(file.rename(draft))
            else:
                file.unlink(missing_ok=True)
    return True
