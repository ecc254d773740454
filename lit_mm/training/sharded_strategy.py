"""`trainer=fsdp`: share a model's weights out over the ranks with FSDP2.

Each rank reads and writes only its own rows, of the base's files and of a checkpoint. The checkpoint is the same
file as on one device.
"""

import mmap
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor import empty as distributed_empty
from torch.nn import Parameter
from torch.optim import Optimizer

from lit_mm.errors import ConfigError
from lit_mm.models.weight_types import (
    copy_into,
    held_types,
    let_types_mix,
    local_part,
    own_rows,
    release_pages,
    widen_buffers,
)
from lit_mm.runtime.cache import remove_drafts, replacing
from lit_mm.training.checkpoint.saving import save_draft


def shard(model: Any, mesh: DeviceMesh, dtype: torch.dtype, gather_as: torch.dtype | None) -> None:
    """The model is sharded on the meta device, and then filled from the weights that it had, which may be mapped.

    The vision tower stays in the root's unit, so no collective depends on the images.
    """
    sources = {name: weight.data for name, weight in model.named_parameters()}
    _to_meta(model, held_types(model, dtype))
    # Inputs keep their types, as they do on one device.
    policy = MixedPrecisionPolicy(gather_as, gather_as and torch.float32, cast_forward_inputs=False)
    for layer in model.get_decoder().layers:
        fully_shard(layer, mesh=mesh, mp_policy=policy)
    fully_shard(model, mesh=mesh, mp_policy=policy, reshard_after_forward=False)
    buffers = dict(model.named_buffers(remove_duplicate=False))  # `to_empty` forgets their values.
    model.to_empty(device=mesh.device_type)
    for name, values in buffers.items():
        model.get_buffer(name).copy_(values)
    # Largest first: resized embeddings are whole on every rank until their rows are taken.
    for name in sorted(sources, key=lambda name: -sources[name].nbytes):
        copy_into(model.get_parameter(name), sources.pop(name))
    widen_buffers(model, dtype)
    if gather_as:
        let_types_mix(model)


def _to_meta(model: torch.nn.Module, types: dict[str, torch.dtype]) -> None:
    """Weights that are tied stay so, and buffers stay as they are."""
    empty = {
        id(weight): Parameter(torch.empty_like(weight, dtype=types.get(name), device="meta"), weight.requires_grad)
        for name, weight in model.named_parameters()
    }
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, empty[id(weight)])


class ShardedStrategy(ModelParallelStrategy):
    def __init__(self, *, save_distributed_checkpoint: bool = False, **options: Any) -> None:
        if save_distributed_checkpoint:
            raise ConfigError("each rank saves its own shard already. Leave save_distributed_checkpoint false.")
        super().__init__(save_distributed_checkpoint=False, **options)

    @property
    def lightning_restore_optimizer(self) -> bool:
        return True

    def lightning_module_state_dict(self) -> dict[str, Any]:
        assert self.model is not None
        return self.model.state_dict()

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return optimizer.state_dict()

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        """The first rank writes the file with room for each tensor, all fill it, and then it gets its name."""
        with ExitStack() as writing:
            draft = None
            if self.is_global_zero:
                remove_drafts(Path(filepath))
                draft = writing.enter_context(replacing(Path(filepath))).absolute()
                _write_outline(checkpoint, draft)
            draft = self.broadcast(draft)
            assert draft is not None
            if not self.reduce_boolean_decision(draft.is_file()):
                self._fill_from_first_rank(checkpoint, draft)
                return
            # Nodes take turns, as a network file system may lose one of two writes to a page.
            for node in range(self.num_nodes):
                if node == self.node_rank:
                    self._fill_own_rows(checkpoint, draft)
                self.barrier()

    def _fill_own_rows(self, checkpoint: dict[str, Any], draft: Path) -> None:
        for tensor, room in _tensor_pairs(checkpoint, _mapped_for_writing(draft), self.is_global_zero):
            if isinstance(tensor, DTensor) and tensor.placements[0].is_shard(0):
                room[own_rows(tensor)].copy_(tensor.to_local())
            elif self.is_global_zero:
                room.copy_(local_part(tensor))
            release_pages(room)
        with open(draft, "rb+") as file:
            os.fsync(file.fileno())

    def _fill_from_first_rank(self, checkpoint: dict[str, Any], draft: Path) -> None:
        """Where the nodes share no disk. One tensor is gathered at a time."""
        outline = _mapped_for_writing(draft) if self.is_global_zero else checkpoint
        for tensor, room in _tensor_pairs(checkpoint, outline, self.is_global_zero):
            whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
            if self.is_global_zero:
                release_pages(room.copy_(whole))

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        return self.checkpoint_io.load_checkpoint(self.broadcast(checkpoint_path))

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self.model is not None
        own, state = self.model.state_dict(), dict(checkpoint["state_dict"])
        for name, stored in state.items():
            if isinstance(own.get(name), DTensor) and own[name].shape == stored.shape:
                copy_into(own[name], stored)
                state[name] = own[name]
        self.model.load_state_dict(state, strict=strict)  # Loads the buffers, and reports what does not fit.

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, stored in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
            numbers = (number for group in stored["param_groups"] for number in group["params"])
            weights = (weight for group in optimizer.param_groups for weight in group["params"])
            state = {
                number: {name: _sharded_like(weight, value) for name, value in stored["state"][number].items()}
                for number, weight in zip(numbers, weights, strict=False)
                if number in stored["state"]
            }
            optimizer.load_state_dict({**stored, "state": state})


def _sharded_like(weight: Any, value: Any) -> Any:
    """A piece of an optimizer's state. What has another shape than its weight, as Adafactor's, is on every rank."""
    if not isinstance(value, Tensor) or not value.ndim:
        return value
    placements = weight.placements if value.shape == weight.shape else [Replicate()]
    sharded = distributed_empty(value.shape, dtype=value.dtype, device_mesh=weight.device_mesh, placements=placements)
    copy_into(sharded, value)
    return sharded


def _write_outline(checkpoint: dict[str, Any], path: Path) -> None:
    rooms: dict[tuple[int, torch.Size], Tensor] = {}

    def outlined(value: Any) -> Any:
        if isinstance(value, Tensor):  # Tied weights share their room. Its memory is never touched.
            place = local_part(value).data_ptr()
            return rooms.setdefault((place, value.shape), torch.empty(value.shape, dtype=value.dtype))
        if isinstance(value, dict):
            return {key: outlined(item) for key, item in value.items()}
        return type(value)(map(outlined, value)) if type(value) in (list, tuple) else value

    outline = outlined(checkpoint)
    with torch.serialization.skip_data():
        save_draft(outline, path)
    if hasattr(os, "posix_fallocate"):  # A full disk is an error here. In a write through a map it would be a crash.
        with open(path, "rb+") as file:
            os.posix_fallocate(file.fileno(), 0, path.stat().st_size)


def _mapped_for_writing(path: Path) -> dict[str, Any]:
    with torch.serialization.set_default_mmap_options(mmap.MAP_SHARED):
        return torch.load(path, mmap=True, weights_only=True)


def _tensor_pairs(
    checkpoint: dict[str, Any], outline: dict[str, Any], first_rank: bool
) -> Iterator[tuple[Tensor, Tensor]]:
    """Each tensor with its room in the file. Only the weights and their optimizer's state come from all ranks."""

    def pairs(ours: Any, theirs: Any) -> Iterator[tuple[Tensor, Tensor]]:
        if isinstance(ours, Tensor):
            yield ours.detach(), theirs
        elif isinstance(ours, dict) or type(ours) in (list, tuple):
            for key in ours if isinstance(ours, dict) else range(len(ours)):
                yield from pairs(ours[key], theirs[key])

    for key in checkpoint:
        if first_rank or key in ("state_dict", "optimizer_states"):
            yield from pairs(checkpoint[key], outline[key])
