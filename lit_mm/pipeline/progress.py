"""How far training has come in the stream, as it is stored in a checkpoint."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from lit_mm import migrations
from lit_mm.errors import ConfigError, warn
from lit_mm.pipeline.worker_batches import TrainingStream
from lit_mm.runtime import ranks
from lit_mm.stream.lanes import Cursor, Topology

VERSION = 3


@dataclass
class Progress:
    global_batch: int
    accumulation: int
    steps_per_epoch: int
    identity: dict[str, str]
    """Everything else that decides the stream, in words, so that a change can be named."""
    batches: int = 0
    """Consumed by each rank. Prefetched ones do not count."""
    cursors: dict[int, Cursor] = field(default_factory=dict)
    """Of packed lanes. While training runs, only those of this rank are up to date."""
    reread: list[str] = field(default_factory=list)
    """The entries whose fingerprints an earlier version made in another way, so that they cannot be compared."""
    is_earlier: bool = False
    """Whether an earlier version stored it, which selected samples in another way."""

    def state(self, topology: Topology, packed: bool) -> dict[str, Any]:
        """With packing on several ranks, all of them must call this together, as Lightning does to save."""
        cursors = self.cursors
        if packed and topology.ranks > 1 and ranks.started():
            own = [lane for batch in range(topology.accumulation) for lane in topology.lanes(batch)]
            gathered = ranks.from_each_rank({lane: cursors[lane] for lane in own if lane in cursors}, by_host=False)
            cursors = {lane: cursor for part in gathered for lane, cursor in part.items()}
        lanes = {lane: [cursor.taken, *cursor.waiting] for lane, cursor in sorted(cursors.items())}
        return {**vars(self), "version": VERSION, "identity": dict(self.identity), "cursors": lanes}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "Progress":
        state = migrations.stream_state(state)
        if state.get("version") != VERSION:
            raise ConfigError(f"the stream's state has version {state.get('version')}, not {VERSION}. Upgrade lit_mm.")
        cursors = {int(lane): Cursor(taken, tuple(waiting)) for lane, (taken, *waiting) in state["cursors"].items()}
        plain = {name: value for name, value in state.items() if name not in ("version", "cursors")}
        return cls(**plain, cursors=cursors)

    def changes(self, identity: Mapping[str, str], reselected: Collection[str] = ()) -> list[str]:
        """How `identity` differs from the stored one, in words, but for what an earlier version accounts for.

        A `reread` entry must have as many samples as it had. One that may have been `reselected` need not.
        """
        then = self.identity
        differing = [name for name in {**then, **identity} if then.get(name) != identity.get(name)]
        known = [name for name in (*self.reread, *reselected) if name in identity and name in then]
        recounted = [name for name in known if then[name].split()[0] != identity[name].split()[0]]
        excused = [name for name in known if name not in recounted or name in reselected]
        if any(name in reselected for name in recounted):
            excused += [name for name in differing if name.startswith(("the share of", "an epoch of"))]
        return [
            f"{name} was {then.get(name, 'absent')} and is now {identity.get(name, 'absent')}"
            for name in differing
            if name not in excused
        ]

    def check_resumable(
        self, topology: Topology, identity: Mapping[str, str], allow_changes: bool, reselected: Collection[str] = ()
    ) -> None:
        if (topology.global_batch, topology.accumulation) != (self.global_batch, self.accumulation):
            rows, spare = divmod(self.global_batch, self.accumulation * topology.ranks)
            fix = (
                f"batch_size={rows}"
                if not spare
                else f"a number of devices that divides {self.global_batch // self.accumulation}"
            )
            raise ConfigError(
                f"the checkpoint took {self.global_batch} rows per step in {self.accumulation} accumulated "
                "batches, and "
                f"this run would take {topology.global_batch} in {topology.accumulation}. "
                f"To resume on {topology.ranks} "
                f"devices, use {fix} and accumulate_grad_batches={self.accumulation}. "
                "Other trainers call that `accumulation` or `gradient_accumulation_steps`."
            )
        changes = self.changes(identity, reselected)
        if changes and not allow_changes:
            raise ConfigError(
                f"the data has changed since the checkpoint: {'; '.join(changes)}. Undo that, or set "
                "allow_changed_data=true to go on from the same step with the new data."
            )
        if changes:
            warn(f"resuming with changed data, so samples may be repeated or skipped: {'; '.join(changes)}.")
        earlier = [name for name in identity if name in (*self.reread, *reselected) and name in self.identity]
        if other := [name for name in earlier if identity[name] != self.identity[name]]:
            warn(f"{', '.join(other)}: {migrations.REREAD}")


def identity_of(stream: TrainingStream) -> dict[str, str]:
    """All that decides the stream beside the global batch. Checkpoints hold these very words."""
    options, mix = stream.options, stream.mix
    packed = {"max_length": options.row_length, "max_row_tiles": options.max_row_tiles}
    of_rows = packed if options.packing else {"group_by_length": options.group_by_length}
    settings = {"seed": options.seed, "packing": options.packing, **of_rows, "max_tiles": options.max_tiles}
    identity = {name: str(value) for name, value in settings.items()}
    identity["the order of the entries"] = ", ".join(mix.names)
    for entry in stream.entries:
        dataset = entry.dataset
        identity[dataset.label] = dataset.fingerprint
        identity[f"the share of {dataset.label}"] = f"{mix.shares[dataset.name]:.9g}"
        identity[f"the task of {dataset.label}"] = entry.producer.setup.task_name
        if dataset.config.slices:
            identity[f"the side of the slices of {dataset.label}"] = str(dataset.config.slices)
        if entry.groups:
            identity[f"the balance of {dataset.label}"] = f"by {dataset.config.balance_by}"
        if entry.producer.bundles:
            identity[f"an epoch of {dataset.label}"] = entry.producer.bundles.description
    return identity
