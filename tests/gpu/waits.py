"""Find the lines of code that wait for a GPU, with one and without."""

import sys
import traceback
import warnings
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from lightning.pytorch import Callback
from torch.overrides import TorchFunctionMode

_READS = {
    *("item", "tolist", "numpy", "cpu", "__array__", "__bool__", "__int__", "__float__", "__index__", "__contains__"),
    *("nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount", "equal", "allclose"),
}
"""They give Python a tensor's values, or a tensor whose shape depends on them."""
_BEHIND_IS_CPU = "_differ_on_the_cpu"
"""A function that no tensor on a device gets to, as tests/batches/test_edited_labels.py shows."""
_TORCH = Path(torch.__file__).parent


def _caller():
    """The innermost line that is not torch's own."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        file = frame.f_code.co_filename
        if not (file.startswith(f"{_TORCH}/") or file in (__file__, warnings.__file__)):
            return f"{file}:{line}"


def _index_waits(tensor, index):
    if isinstance(index, tuple):
        return any(_index_waits(tensor, part) for part in index)
    if torch.is_tensor(index):
        return index.dtype == torch.bool or index.device != tensor.device
    return isinstance(index, list)


class _Predicted(TorchFunctionMode):
    """Without a GPU: the calls that would wait if their tensors were on one."""

    def __init__(self, found):
        super().__init__()
        self.found = found

    def __torch_function__(self, function, types, arguments=(), options=None):
        name, options = getattr(function, "__name__", ""), options or {}
        result = function(*arguments, **options)
        if name == "numpy" and any(frame.name == _BEHIND_IS_CPU for frame in traceback.extract_stack(limit=4)):
            return result
        if (
            name in _READS
            or (name == "where" and len(arguments) == 1)
            or (name in ("__getitem__", "__setitem__") and _index_waits(*arguments[:2]))
            or (name in ("tensor", "as_tensor") and options.get("device") and not torch.is_tensor(arguments[0]))
            or name == "new_tensor"
            or (name == "to" and result.device != arguments[0].device and not options.get("non_blocking"))
        ):
            self.found.append(_caller())
        return result


@contextmanager
def _observed(found):
    """By torch's sync debug mode."""

    def note(message, *_):
        if "synchronizing CUDA operation" in str(message):
            found.append(_caller())

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = note
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")


@contextmanager
def waits(device):
    """Gives a list that grows by `FILE:LINE` for each wait."""
    found = []
    with _observed(found) if device == "cuda" else _Predicted(found):
        yield found


def ours(found):
    import lit_mm

    return sorted({place for place in found if Path(place).is_relative_to(Path(lit_mm.__file__).parent)})


class WatchSteps(Callback):
    """Writes to `path` the waits from the end of batch `after` to the end of batch `until`, fetching included."""

    def __init__(self, path, after, until):
        self.path, self.after, self.until, self.watching = Path(path), after, until, ExitStack()

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        if batch_idx == self.after:
            self.found = self.watching.enter_context(waits(pl_module.device.type))
        if batch_idx == self.until:
            self.watching.close()
            self.path.write_text("\n".join(self.found))

    def on_exception(self, trainer, pl_module, exception):
        self.watching.close()
