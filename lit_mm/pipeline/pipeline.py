"""The pipeline: entries in, loaders out, under any trainer or none."""

import copy
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, cast

import torch
from torchmetrics import MetricCollection

from lit_mm import migrations
from lit_mm.batches.batch import Batch
from lit_mm.errors import ConfigError, check_choice, located, unknown, warn
from lit_mm.families.chat_format import ChatFormat
from lit_mm.families.family import Family
from lit_mm.families.registry import FamilyChoice, is_registered, kind_for
from lit_mm.fewshot.audit import audit
from lit_mm.fewshot.manifest import write_manifest
from lit_mm.fewshot.study import Study
from lit_mm.metrics.slices import OnWholeImages
from lit_mm.pipeline.allowance import Allowance
from lit_mm.pipeline.arguments import Arguments, taking_fields_of
from lit_mm.pipeline.counts import SampleCounts
from lit_mm.pipeline.datasets import Datasets, show_entries, warn_of_half_exclusions
from lit_mm.pipeline.entry import STAGES
from lit_mm.pipeline.lengths import check_lengths
from lit_mm.pipeline.levels import with_levels
from lit_mm.pipeline.loaders import EvalLoader, TrainLoader
from lit_mm.pipeline.overlap import refuse_large_overlap, show_overlap
from lit_mm.pipeline.phases import Phase
from lit_mm.pipeline.producers import OpenEntry, as_val_entry, open_entries
from lit_mm.pipeline.progress import Progress
from lit_mm.pipeline.slices import sliced_as_trained, trained_sides
from lit_mm.pipeline.splitting import open_datasets
from lit_mm.pipeline.steps import Step, loss_weights
from lit_mm.pipeline.worker_batches import Batching, EvaluationBatches, TrainingStream
from lit_mm.results import Prediction
from lit_mm.runtime.console import show
from lit_mm.runtime.ranks import own_rank, world_size
from lit_mm.runtime.validation import Count, check
from lit_mm.stream.lanes import Topology

if TYPE_CHECKING:
    from transformers.tokenization_utils_base import PreTrainedTokenizerBase

STATE_VERSION = 1
State = Mapping[str, Any]


class GenerationOptions(TypedDict):
    max_new_tokens: int
    eos_token_id: list[int] | None
    pad_token_id: int


@dataclass(frozen=True)
class Process:
    """This process's place in a run. A trainer may know it before torch.distributed does."""

    rank: int = 0
    ranks: int = 1
    folder: Path | None = None
    """Serves where `run_dir` is not set."""
    ranks_on_node: int | None = None
    on_cpu: bool | None = None
    """Whether the model is. These two help to choose the number of workers."""
    num_workers: int | None = None
    """The trainer's own setting. Serves where the option is not set."""
    eval_batching: Callable[[str, str], Batching | None] | None = None
    """Given a stage and an entry's name, the batches that the model asks for. With None they are in order."""

    @property
    def allowance(self) -> Allowance:
        return replace(Allowance.here(self.ranks, self.ranks_on_node, self.on_cpu), asked=self.num_workers)

    @classmethod
    def current(cls) -> "Process":
        return cls(own_rank(), world_size())


def _is_another(family: Family, choice: FamilyChoice | None) -> bool:
    if choice is None or family.processor is None:  # A ModelSpec is its own family.
        return False
    return kind_for(family.processor, family.config, choice) is not type(family)


def checked_state(state: State) -> State:
    """In today's form."""
    if not {"stream", "fewshot"} <= set(state):
        raise ConfigError("this is not the state of a Pipeline or a DataModule. Save what their `state_dict` gives.")
    if state.get("version") != STATE_VERSION:
        raise ConfigError(f"the data's state has version {state.get('version')}, not {STATE_VERSION}. Upgrade lit_mm.")
    return migrations.loader_state(state)


def state_for_images(state: State) -> dict[str, Any]:
    """A state that holds only the other's `levels`, `slices` and `pad_pages`."""
    kept = {key: state[key] for key in ("version", "levels", "slices") if key in state}
    options = {"pad_pages": checked_state(state)["option_defaults"]["pad_pages"]}
    return {"stream": None, "fewshot": None, "family": None, "entry_defaults": {}, "option_defaults": options, **kept}


class Pipeline:
    """The loaders without Lightning. It takes the arguments of `MultimodalDataModule`.

    The constructor builds the indexes and loads the processor, so every fault in the settings shows there.

        pipeline = Pipeline(train={"photos": "captions.csv"}, processor="HuggingFaceTB/SmolVLM-256M-Instruct")
        for step in pipeline.steps(until=1000, accumulation=2):
            for batch, weight in step:
                (model(**batch.model_inputs()).loss * weight).backward()
            optimizer.step()
            optimizer.zero_grad()
    """

    @taking_fields_of(Arguments)
    def __init__(self, arguments: Arguments) -> None:
        """Named dataset entries in, batches for a vision-language model out."""
        self._take(arguments)

    def _take(self, arguments: Arguments, state: State | None = None, strict: bool = True) -> None:
        self.arguments, self.options = arguments, arguments.options
        self._strict = strict
        self._option_defaults: dict[str, Any] = {}
        if state:
            self._keep_options(state)
        self._split(state["entry_defaults"] if state else {})
        self._take_levels(state)
        self._sides = self._sides_to_use(state)
        self._fewshot = arguments.fewshot_config if strict else None
        self._done: set[str] = set()
        """What is printed or written only once, and has been."""
        self._start: State | None = state and state["stream"]
        """The place in the stream that the user has loaded. Each new run of a trainer starts there."""
        self._place = self._start
        """The place at which the next train loader starts."""
        self._family = self._family_to_use(state) if state else self.options.family
        self._open(self._shots_to_use(state) if state else None)
        self._warn_of_other_splits(state)

    @classmethod
    def from_arguments(cls, arguments: Arguments, state: State | None = None, *, strict: bool = True) -> "Pipeline":
        """A pipeline that starts from `state`, and so never draws or reads other shots than the state's.

        Without `strict` it covers all samples that can be read, whatever else the files hold and whatever the
        few-shot phase would leave out.
        """
        pipeline = cls.__new__(cls)
        pipeline._take(arguments, state and checked_state(state), strict)
        return pipeline

    def _keep_options(self, state: State) -> bool:
        """Take the state's values for the options that the user has not named. False if there are none to take."""
        kept = {name: value for name, value in state["option_defaults"].items() if name in self.arguments.unnamed}
        if kept := {name: value for name, value in kept.items() if value != getattr(self.options, name)}:
            self.arguments, self._option_defaults = replace(self.arguments, **kept), kept
            self.options = self.arguments.options
        return bool(kept)

    def _split(self, defaults: Mapping[str, Any]) -> None:
        """Open the entries and choose their samples. `defaults` are a state's values for keys of the train entries."""
        self._defaults, entries = dict(defaults), self.arguments.entries
        train = {
            name: replace(
                entry, **{key: getattr(entry, key) or defaults[key] for key in defaults if hasattr(entry, key)}
            )
            for name, entry in entries["train"].items()
        }
        open_stages = [stage for stage in ("val", "test") if not getattr(self.arguments, stage)]
        self._opened = open_datasets(
            entries | {"train": train}, open_stages, strict=self._strict, first_groups="first_groups" in defaults
        )

    def _take_levels(self, state: State | None) -> bool:
        """Those of the state, or else of the training images. False if no entry's levels change."""
        before = [dataset.index.levels for named in self._opened.values() for dataset in named.values()]
        self._opened, self._levels = with_levels(self._opened, state["levels"] if state else {})
        return before != [dataset.index.levels for named in self._opened.values() for dataset in named.values()]

    def _sides_to_use(self, state: State | None) -> list[int]:
        return trained_sides(self._opened) or (state["slices"] if state else [])

    def _open(self, shots: State | None) -> None:
        """Everything that depends on the few-shot shots."""
        phase = Phase.without_leaks(sliced_as_trained(self._opened, self._sides), self._fewshot, shots)
        self.entries = open_entries(phase, self.options, lambda: self.chat_format, self._defaults)
        """By stage, then by name."""
        for entry in self.entries["train"].values():
            if self._strict and entry.producer.has_tokens:
                check_lengths(entry, self.options, self.chat_format)
        self._phase = phase
        self.stream = TrainingStream.of(self.entries["train"], self.options) if self.entries["train"] else None
        """The mix of the train entries, if there are any."""
        self._loader: TrainLoader | None = None
        self._counts = {
            stage: SampleCounts(
                stage,
                {name: len(dataset) for name, dataset in named.items()},
                self.options.on_error,
                self.options.error_budget,
            )
            for stage, named in self.datasets.items()
        }
        self._done -= {"audit", "manifest"}
        if shots and shots["settings"]["phase"] == "novel" and own_rank() == 0:
            show(
                f"Using the shots stored in the checkpoint (k_shot={shots['settings']['k_shot']}, "
                f"seed={shots['settings']['seed']}), not those of this run's settings."
            )

    @property
    def chat_format(self) -> ChatFormat:
        """Loaded with the first entry that has tokens."""
        return self.arguments.chat_format(self._family)

    @property
    def _has_tokens(self) -> bool:
        return any(entry.producer.has_tokens for named in self.entries.values() for entry in named.values())

    @property
    def tokenizer(self) -> "PreTrainedTokenizerBase":
        """The model's, with any tokens that were added for the image or for boxes."""
        return self.chat_format.tokenizer

    @property
    def datasets(self) -> Datasets:
        return {stage: {name: entry.dataset for name, entry in named.items()} for stage, named in self.entries.items()}

    @property
    def fewshot(self) -> Study | None:
        """The few-shot phase, with its `manifest` and `references`."""
        return self._phase.study

    def trained_categories(self) -> list[str]:
        """The categories of which training can show an annotation."""
        return self._phase.trained_categories()

    def names(self, stage: str) -> list[str]:
        """The entries of `train`, `val`, `test` or `predict`."""
        check_choice("stage", stage, STAGES)
        return list(self.entries[stage])

    def train_loader(self, accumulation: int | None = None, process: Process | None = None) -> TrainLoader:
        """This rank's batches, `accumulation` to an optimizer step. A second call gives the same loader.

        The default is the accumulation with which the stream has come to its present place, and at its start 1.
        """
        if accumulation is None:
            place = self._place["accumulation"] if self._place else 1
            accumulation = self._loader.topology.accumulation if self._loader else place
        check("accumulation", accumulation, Count)
        if self.stream is None:
            raise ConfigError("there is no train entry. Add one, as in data.train=PATH.")
        refuse_large_overlap(self.datasets)
        process = process or Process.current()
        self.show_overview(process, accumulation)
        self.write_manifest(process)
        topology = Topology(self.options.batch_size, process.rank, process.ranks, accumulation)
        if self._loader is None or self._loader.topology != topology:
            self._refuse_to_lose_the_place(topology)
            count = partial(self._counts["train"].add, folder=self._folder(process))
            prints_first_batch = process.rank == 0 and not self._counts["train"].drawn
            loader = TrainLoader(self.stream, topology, count, prints_first_batch, process.allowance)
            if self._place is not None:
                loader.load_state_dict(self._place)
            self._loader = loader
        return self._loader

    def _refuse_to_lose_the_place(self, topology: Topology) -> None:
        """A new loader would start the stream again."""
        if self._loader is not None and (drawn := self._loader.progress.batches):
            old = self._loader.topology
            raise ConfigError(
                f"{drawn} batches have been drawn with an accumulation of {old.accumulation} on {old.ranks} ranks, "
                f"so they are no whole steps for one of {topology.accumulation} on {topology.ranks}. "
                "Keep the earlier numbers, or call the pipeline's restart() to start again."
            )

    def steps(self, until: int, accumulation: int = 1) -> Iterator[Step]:
        """The optimizer steps from the stream's present place up to number `until`, across epochs.

        All ranks must iterate together. A `state_dict` that is taken during a step goes on with the next one.
        """
        check("until", until, Count)
        process = Process.current()
        if process.ranks == 1 and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise ConfigError("every process would get the same batches. Call torch.distributed.init_process_group.")
        self.show_overview(process, accumulation, max_steps=until)
        if (drawn := self.train_loader(accumulation, process).progress.batches) % accumulation:
            raise ConfigError(
                f"the {drawn} batches drawn so far are no whole steps of {accumulation}. Call restart() to start anew."
            )
        # Asked for at each step, as loading a state can replace the loader.
        while (loader := self.train_loader(accumulation, process)).progress.batches < until * accumulation:
            batches = [loader.next_batch() for _ in range(accumulation)]
            number = loader.progress.batches // accumulation
            yield Step(number, number % loader.progress.steps_per_epoch == 0, batches, loss_weights(batches))

    def eval_loaders(self, stage: str = "val", process: Process | None = None) -> dict[str, EvalLoader]:
        """This rank's share of each entry of `val`, `test` or `predict`, by name."""
        check_choice("stage", stage, ("val", "test", "predict"))
        process = process or Process.current()
        self.show_overview(process, accumulation=None)
        self.write_manifest(process)
        return {name: self._eval_loader(stage, name, process) for name in self.entries[stage]}

    def _eval_loader(self, stage: str, name: str, process: Process) -> EvalLoader:
        options, entry, allowance = self.options, self.entries[stage][name], process.allowance
        asked = process.eval_batching(stage, name) if process.eval_batching else None
        rows, row_bytes, may_sort, done = asked or Batching(options.eval_rows, may_sort=False)
        workers = allowance.workers(options)
        if row_bytes:
            workers = workers.holding(allowance.batches_ahead(rows * row_bytes))
        by_length = may_sort and bool(options.group_by_length)
        batches = EvaluationBatches(entry, Topology(rows, process.rank, process.ranks), by_length, done)
        counts = self._counts[stage]
        check_budget = None if stage == "predict" else partial(counts.check_budget, name)
        return EvalLoader(batches, workers, partial(counts.add, folder=self._folder(process)), check_budget)

    def close(self) -> None:
        """Stop the training workers. The next batch starts them again."""
        if self._loader is not None:
            self._loader.close()

    def generation_options(self, name: str, stage: str | None = None) -> GenerationOptions:
        """What `model.generate` needs beside `batch.generation_inputs()`: the limit, end tokens and `generation`."""
        entry = self.entry(name, stage)
        with located(entry.dataset.label):
            limit = entry.max_new_tokens
        stops = self.chat_format.stop_ids(entry.producer.setup.template)
        own = {"max_new_tokens": limit, "eos_token_id": stops or None, "pad_token_id": self.chat_format.pad_id}
        return cast(GenerationOptions, {**own, **entry.dataset.config.generation})

    def decode(self, batch: Batch, ids: torch.Tensor) -> list[Prediction]:
        """One prediction per target. `ids` are the generated tokens, with or without the prompt in front."""
        if not batch.targets:
            return []
        prompt = batch.prompts()[0].to(ids.device)
        if ids.shape[1] >= prompt.shape[1] and torch.equal(ids[:, : prompt.shape[1]], prompt):
            ids = ids[:, prompt.shape[1] :]
        return [self.chat_format.read(row, target) for row, target in zip(ids.tolist(), batch.targets, strict=True)]

    def metrics(self, name: str, stage: str | None = None) -> MetricCollection:
        """New metrics for an entry, to be updated with `(pipeline.decode(batch, ids), batch.targets)`."""
        entry = self.entry(name, stage)
        if not entry.dataset.config.slices:
            return entry.new_metrics()
        named = entry.new_metrics().items()
        return MetricCollection({short: OnWholeImages(short, metric) for short, metric in named}, compute_groups=False)

    def entry(self, name: str, stage: str | None = None) -> OpenEntry:
        """Without a `stage`, the first of test, val and predict that has the name."""
        stages = [stage] if stage else ["test", "val", "predict"]
        for candidate in stages:
            if name in self.names(candidate):
                return self.entries[candidate][name]
        raise unknown("entry", name, {known for candidate in stages for known in self.entries[candidate]})

    def validating_on(self, name: str) -> "Pipeline":
        """A pipeline whose only val entry has the samples of the train entry `name`, without augmentation."""
        entry = as_val_entry(
            self.entry(name, "train").dataset, self._phase, self.options, lambda: self.chat_format, self._defaults
        )
        other = copy.copy(self)
        other.entries = {**self.entries, "val": {name: entry}}
        return other

    def counts(self) -> dict[str, int]:
        """How many training samples this rank has drawn, shortened and found bad, as `train/NAME/WHAT`."""
        return self._counts["train"].totals()

    def bad_keys(self) -> set[str]:
        """The training samples that this rank has found bad, as `NAME/KEY`."""
        return set().union(*self._counts["train"].bad.values())

    def state_dict(self) -> dict[str, Any]:
        """The place in the stream and the few-shot shots, as plain values. All ranks must call this together."""
        stream = self._place if self._loader is None else self._loader.state_dict()
        family = self.chat_format.family.name if self._has_tokens else None
        shots = self.fewshot and self.fewshot.details
        kept = {
            "entry_defaults": self._defaults,
            "option_defaults": self._option_defaults | {"pad_pages": self.options.pad_pages},
            "val": self._val_fingerprints(),
            "levels": self._levels,
            "slices": self._sides,
        }
        return {"version": STATE_VERSION, "stream": stream, "fewshot": shots, "family": family or None, **kept}

    def _val_fingerprints(self) -> dict[str, str]:
        return {name: dataset.fingerprint for name, dataset in self.datasets["val"].items()}

    def changed_val_entries(self, state: State) -> list[str]:
        """Those whose scores cannot be compared with the ones from before the state."""
        then, now = checked_state(state)["val"], self._val_fingerprints()
        return [name for name in then | now if then.get(name) != now.get(name)]

    def load_state_dict(self, state: State) -> None:
        """Take the state's shots, and go on from its place in the stream: also in a loader that is in use.

        A loader that was made for other shots refuses to go on, and `train_loader` gives a new one.
        """
        self.resume(state)
        self._start = self._place

    def resume(self, state: State) -> None:
        """As `load_state_dict`, for a trainer that resumes its own run. A later run starts at the beginning."""
        in_use = self._loader
        self.follow(state, resumes=True)
        if in_use is not None and self._loader is None:
            in_use.outdated = True
        self._go_to(state["stream"])
        self._start = None
        if checked_state(state)["val"] and (changed := self.changed_val_entries(state)) and state["stream"]:
            names = ", ".join(f"val.{name}" for name in changed)
            warn(f"the samples of {names} have changed since the checkpoint, so earlier scores cannot be compared.")

    def restart(self) -> None:
        """Go back to the beginning of the stream, whatever state was loaded."""
        self._go_to(None)
        self._start = None

    def begin_run(self) -> None:
        """Go back to the loaded state, or to the beginning: a look at a batch must not cost a run that batch."""
        self.close()
        self._loader, self._place = None, self._start

    def _go_to(self, place: State | None) -> None:
        if self._loader is not None:
            self._loader.go_to(place)
        self._place = place

    def follow(self, state: State, *, resumes: bool = False) -> None:
        """Take a state's few-shot shots, its family, levels, slices and defaults, and leave its place in the stream."""
        state = checked_state(state)
        shots, choice = self._shots_to_use(state), self._family_to_use(state)
        new_shots = shots and self.fewshot and shots not in (self._phase.stored, self.fewshot.details)
        new_family = self._has_tokens and _is_another(self.chat_format.family, choice)
        if new_family:
            self._family = choice
        if new_defaults := (defaults := state["entry_defaults"]) != self._defaults:
            self._split(defaults)
            self._done.discard("entries")
        family = self.chat_format.family if self._has_tokens else None
        has_pages = any(one.producer.setup.traits.reads_pages for own in self.entries.values() for one in own.values())
        new_options = family and (family.codec != "plain" or family.video or has_pages) and self._keep_options(state)
        sides, self._sides = self._sides, self._sides_to_use(state)
        if self._take_levels(state) or new_shots or new_family or new_defaults or new_options or sides != self._sides:
            self._open(shots if new_shots else self._phase.stored)
        if not resumes:  # The loader says it in a resume.
            self._warn_of_other_splits(state)

    def _warn_of_other_splits(self, state: State | None) -> None:
        """Say so if the weights that go with a state may have trained on samples that are for evaluation now."""
        if not (state and state["stream"] and (stored := Progress.from_state(state["stream"])).is_earlier):
            return
        for dataset in (*self.datasets["val"].values(), *self.datasets["test"].values()):
            trained = self.datasets["train"].get(dataset.name) if dataset.from_train_entry else None
            if trained and stored.identity.get(trained.label) != trained.fingerprint:
                warn(f"{dataset.label}: {migrations.OTHER_SPLIT}")

    def _family_to_use(self, state: State) -> FamilyChoice | None:
        """Unless the user chooses, the weights keep the box frames and token counts that they have learnt."""
        stored = state["family"]
        return self.options.family or (stored if stored and is_registered(stored) else None)

    def _shots_to_use(self, state: State) -> State | None:
        """None where the state is of another phase, as when base weights are tested on novel shots."""
        shots = state["fewshot"]
        return shots if shots and self._fewshot and shots["settings"]["phase"] == self._fewshot.phase else None

    def show_overview(
        self, process: Process, accumulation: int | None, max_steps: int | None = None, max_epochs: int | None = None
    ) -> None:
        """Once, on rank 0: the entries, images that training shares with evaluation, and the few-shot audit.

        With an `accumulation`, also how often training will pass over each entry: in the run if its limits are given.
        """
        if self._first_time("entries", process):
            shares, samples, span = {}, 0.0, "epoch"
            if accumulation and (stream := self.stream):
                topology = Topology(self.options.batch_size, process.rank, process.ranks, accumulation)
                steps = stream.steps_per_epoch(topology)
                if limits := [limit for limit in (max_steps or 0, (max_epochs or 0) * steps) if limit > 0]:
                    steps, span = min(limits), "run"
                shares, samples = stream.mix.shares, steps * topology.global_batch * stream.samples_per_row
                if bundles := stream.entries[0].producer.bundles:
                    samples *= bundles.samples
            show_entries(self.datasets, shares, samples, span)
            show_overlap(self.datasets)
            warn_of_half_exclusions(self.datasets)
        if self.fewshot and self._first_time("audit", process):
            audit(self.fewshot).show()

    def write_manifest(self, process: Process) -> None:
        """Once, on rank 0, if there is a few-shot phase and a folder."""
        folder = self._folder(process)
        if folder and self.fewshot and self._first_time("manifest", process):
            write_manifest(folder, self.fewshot.details)

    def _folder(self, process: Process) -> Path | None:
        return Path(self.options.run_dir) if self.options.run_dir else process.folder

    def _first_time(self, what: str, process: Process) -> bool:
        first = what not in self._done
        self._done.add(what)
        return first and process.rank == 0
