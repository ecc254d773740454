"""The batches that our own module asks for, against plain batches in order. Only the GPU's free bytes are made up."""

from pathlib import Path

import pytest
import torch
from lightning import Callback, LightningModule, Trainer
from transformers import Qwen3VLConfig, Qwen3VLForConditionalGeneration

from lit_mm import MultimodalDataModule, Pipeline
from lit_mm.errors import LitMMWarning
from lit_mm.models.recipes import Tiny
from lit_mm.models.tuning import Tuning
from lit_mm.pipeline.allowance import Allowance
from lit_mm.pipeline.pipeline import Process
from lit_mm.pipeline.worker_batches import Batching
from lit_mm.pipeline.workers import Workers
from lit_mm.training.evaluation import batch_size
from lit_mm.training.evaluation.batch_size import Row
from lit_mm.training.module import VisionLanguageModule
from tests.support import QUIET, captions, chat, jsonl, keys_of, on_ranks, train, write_json
from tests.training.pairs import pair_file

pytestmark = pytest.mark.filterwarnings("ignore::lit_mm.errors.LitMMWarning")
GB = 10**9
KEYS = [f"e/{number}" for number in range(21)]
OPTIONS = {"processor": "tiny", "num_workers": 0, "max_tiles": 1, "batch_size": 2, "error_budget": 0.1}


@pytest.fixture(scope="module")
def entry(tmp_path_factory):
    """Sample 5 fails when its pixels are read, and sample 9 when it is planned."""
    entry = captions(tmp_path_factory.mktemp("rows"), len(KEYS))
    cut, empty = (Path(entry["path"]).with_name(f"captions{number}.png") for number in (5, 9))
    cut.write_bytes(cut.read_bytes()[:100])
    empty.write_bytes(b"")
    return {**entry, "max_new_tokens": 3}


@pytest.fixture
def roomy(monkeypatch):
    monkeypatch.setattr(batch_size, "free_bytes", lambda *_: 80 * GB)


class Seen(Callback):
    def __init__(self):
        self.batches = []

    def on_test_batch_start(self, trainer, module, batch, *_):
        self.batches.append(batch)

    on_validation_batch_start = on_predict_batch_start = on_test_batch_start


def tiny():
    torch.manual_seed(0)
    return Tiny(language_layers=1).build()


def scored(folder, entry, model=None, stage="test", limits=None, tuning=None, **options):
    """The batches, and the lines of the prediction file."""
    data, seen = MultimodalDataModule(**{stage: {"e": entry}}, **OPTIONS | options), Seen()
    trainer = Trainer(**QUIET, **limits or {}, default_root_dir=folder, callbacks=[seen])
    getattr(trainer, "validate" if stage == "val" else stage)(
        VisionLanguageModule(model or tiny(), tuning), datamodule=data
    )
    return seen.batches, jsonl(folder / "predictions" / ("val/e.jsonl" if stage == "val" else "e.jsonl"))


@pytest.fixture(scope="module")
def alone(entry, tmp_path_factory):
    """Each sample in a batch of its own."""
    return scored(tmp_path_factory.mktemp("alone"), entry, eval_batch_size=1)[1]


def assert_same_lines(found, expected):
    assert [line["key"] for line in found] == KEYS
    assert [number for number, line in enumerate(found) if "error" in line] == [5, 9]
    for ours, theirs in zip(found, expected, strict=True):
        assert ours | {"loss": 0} == theirs | {"loss": 0}
        assert ours.get("loss", 0) == pytest.approx(theirs.get("loss", 0), rel=1e-4)


def sizes(batches):
    return [len(batch.keys) + len(batch.skipped) for batch in batches if batch.weight]


def test_on_a_cpu_batches_keep_their_size_and_have_less_padding(entry, alone, tmp_path):
    grouped, lines = scored(tmp_path, entry)
    plain, _ = scored(tmp_path, entry, group_by_length=False)
    assert_same_lines(lines, alone)
    assert sizes(grouped) == sizes(plain) == [2] * 10 + [1] and keys_of(plain) == sorted(keys_of(plain), key=KEYS.index)
    assert sum(batch.input_ids.numel() for batch in grouped) < sum(batch.input_ids.numel() for batch in plain)


def test_a_device_with_room_takes_the_entry_at_once_unless_the_user_sets_the_rows(entry, alone, roomy, tmp_path):
    for options, expected in (({}, [21]), ({"eval_batch_size": 8}, [8, 8, 5])):
        batches, lines = scored(tmp_path, entry, **options)
        assert sizes(batches) == expected
        assert_same_lines(lines, alone)
    assert sizes(scored(tmp_path, entry, stage="predict")[0]) == [21]


@pytest.mark.parametrize(("limit", "samples"), [(1, 2), (0.2, 4)])
def test_a_limit_on_batches_scores_the_first_samples_whatever_the_device(entry, roomy, tmp_path, limit, samples):
    _, lines = scored(tmp_path, entry, limits={"limit_test_batches": limit})
    assert [line["key"] for line in lines] == KEYS[:samples]


def test_a_module_of_the_users_own_gets_its_batches_in_order(entry, tmp_path):
    class Own(LightningModule):
        def test_step(self, batch):
            pass

    seen = Seen()
    trainer = Trainer(**QUIET, default_root_dir=tmp_path, callbacks=[seen])
    trainer.test(Own(), MultimodalDataModule(test={"e": entry}, **OPTIONS))
    assert keys_of(seen.batches) == [key for key in KEYS if key not in ("e/5", "e/9")]


def test_grouped_batches_are_the_same_on_any_number_of_ranks_and_workers(entry):
    def dealt(ranks, **options):
        pipeline = Pipeline(test={"e": entry}, **OPTIONS | options)
        processes = [Process(rank, ranks, eval_batching=lambda *_: Batching(3)) for rank in range(ranks)]
        turns = zip(*(pipeline.eval_loaders("test", process)["e"] for process in processes), strict=True)
        return [batch for turn in turns for batch in turn if batch.weight]

    expected = dealt(1)
    for found in (dealt(3), dealt(2, num_workers=2, multiprocessing_context="fork")):
        assert [(batch.keys, batch.numbers) for batch in found] == [(batch.keys, batch.numbers) for batch in expected]
    named = [[*keys_of([batch]), *(bad.key for bad in batch.skipped)] for batch in expected]
    assert named == [[KEYS[number] for number in batch.numbers] for batch in expected]
    assert sorted(number for batch in expected[:4] for number in batch.numbers) == list(range(12))
    lengths = [length for batch in expected[:4] for (length,) in batch.lengths]
    assert lengths == sorted(lengths, reverse=True)


def with_room_for(rows):
    def check(head, arguments):
        if len(arguments[0]) > rows:
            raise torch.OutOfMemoryError("out of memory")

    model = tiny()
    model.get_output_embeddings().register_forward_pre_hook(check)
    return model


def test_a_batch_that_runs_out_of_memory_is_scored_in_halves(entry, alone, roomy, tmp_path):
    with pytest.warns(LitMMWarning, match="test.e: a batch ran out of memory"):
        _, lines = scored(tmp_path, entry, with_room_for(6))
    assert_same_lines(lines, alone)


@pytest.mark.parametrize(("room", "options"), [(6, {"eval_batch_size": 8}), (0, {})])
def test_rows_that_the_user_chose_are_not_halved(entry, roomy, tmp_path, room, options):
    with pytest.raises(torch.OutOfMemoryError):
        scored(tmp_path, entry, with_room_for(room), **options)


def test_an_entry_without_metrics_gets_its_first_eight_answers_from_one_small_batch(roomy, tmp_path):
    talk = write_json(tmp_path / "talk.json", [chat("Say" + " it" * number, "So", id=number) for number in range(40)])
    model, answering = tiny(), []
    model.register_forward_pre_hook(
        lambda _, __, named: answering.append(len(named["input_ids"])) if named["use_cache"] else None, with_kwargs=True
    )
    batches, lines = scored(tmp_path, {"path": str(talk), "max_new_tokens": 2}, model, "val")
    assert sizes(batches) == [32, 8] and answering == [8, 8]
    assert [line["prediction"] is not None for line in lines] == [True] * 8 + [False] * 32


def counting_tiles():
    model, tiles = tiny(), []
    first_layer = next(layer for layer in model.modules() if isinstance(layer, torch.nn.Conv2d))
    first_layer.register_forward_hook(lambda _, __, output: tiles.append(len(output)))
    return model, tiles


def test_the_tower_runs_once_for_the_loss_and_the_answer(entry, tmp_path):
    model, tiles = counting_tiles()
    scored(tmp_path, entry, model)
    assert sum(tiles) == len(KEYS) - 2


def test_pairs_get_large_batches_and_one_tower_pass_unless_their_reference_is_stored(roomy, tmp_path):
    pairs = {"path": str(pair_file(tmp_path, 5)), "task": "preference", "metrics": ["rouge_l"], "max_new_tokens": 2}
    model, tiles = counting_tiles()
    batches, lines = scored(tmp_path, pairs, model, tuning=Tuning(lora_rank=2, freeze=("vision", "projector")))
    assert sizes(batches) == tiles == [5]
    plain_batches, expected = scored(tmp_path, pairs)
    assert sizes(plain_batches) == [2, 2, 1] and keys_of(plain_batches) == KEYS[:5]
    for ours, theirs in zip(lines, expected, strict=True):
        assert (ours["key"], ours["prediction"]) == (theirs["key"], theirs["prediction"])
        assert ours["scores"] == pytest.approx(theirs["scores"], rel=1e-4)


@pytest.mark.slow
def test_sharded_ranks_whose_rows_end_at_different_times_answer_as_one_process_does(tmp_path):
    records = [chat("abc"[number % 3], "so" + " red box" * (number % 3), id=number) for number in range(11)]
    talk = write_json(tmp_path / "talk.json", records)
    common = "data=custom", f"+data.train.t.path={talk}", f"+data.val.t.path={talk}", "data.batch_size=3"
    common += "model.width=32", "model.lr=0.01", "data.steps_per_epoch=50", "+data.val.t.max_new_tokens=12"
    common += ("+data.val.t.overlap=keep",)
    train(tmp_path / "one", *common, "trainer.max_steps=50")
    sharded = "trainer=fsdp", "trainer.devices=2", "trainer.accelerator=cpu", "data.num_workers=0"
    on_ranks(*sharded, "mode=validate", f"ckpt={tmp_path}/one/checkpoints/last.ckpt", f"run_dir={tmp_path}/two")
    one, two = (
        [line["prediction"] for line in jsonl(tmp_path / run / "predictions/val/t.jsonl")] for run in ("one", "two")
    )
    assert one == two and len({len(answer) for answer in one[:8]}) > 1


def test_the_probe_finds_the_tokens_and_pixels_of_the_largest_sample(entry):
    pipeline = Pipeline(test={"e": entry}, **OPTIONS | {"batch_size": 1})
    batches = [batch for batch in pipeline.eval_loaders("test")["e"] if batch.weight]
    tokens, pixels = max(batch.lengths[0][0] for batch in batches), max(batch.images.numel() for batch in batches) // 3
    assert Row.of(pipeline.entry("e"), generates=True) == Row(tokens, pixels, 3)


@pytest.fixture(scope="module")
def qwen_2b():
    text = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28, "head_dim": 128}
    text |= {"num_attention_heads": 16, "num_key_value_heads": 8}
    with torch.device("meta"):
        return Qwen3VLForConditionalGeneration(Qwen3VLConfig(text_config=text, vision_config={"depth": 1})).bfloat16()


@pytest.mark.parametrize(
    ("row", "free", "samples", "rows"),
    [
        (Row(470, 640 * 480, 64), 75 * GB, 512, 256),
        (Row(470, 640 * 480, 64), 20 * GB, 512, 64),
        (Row(470, 640 * 480, 64), 0, 512, 4),
        (Row(470, 640 * 480, 64), 75 * GB, 70, 70),
        (Row(470, 640 * 480, 64), 75 * GB, 1, 4),
        (Row(470, 640 * 480, 64, beams=4), 75 * GB, 512, 64),
        (Row(470, 640 * 480, 4000), 75 * GB, 512, 64),
        (Row(470, 640 * 480, 0), 75 * GB, 512, 32),
        (Row(470, 17 * 512 * 512, 64), 900 * GB, 512, 32),
    ],
)
def test_rows_follow_the_free_memory_the_answers_and_the_pixels(qwen_2b, row, free, samples, rows):
    assert row.batching(qwen_2b, free, 4, samples).rows == rows


def test_new_tokens_are_given_the_bytes_that_the_models_cache_takes():
    model = tiny()
    cache = model.generate(torch.full((1, 7), 50), max_new_tokens=1, return_dict_in_generate=True)
    cache = next(value for value in cache.values() if hasattr(value, "layers"))
    held = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
    assert Row(5, 0, 8).device_bytes(model) - Row(5, 0, 1).device_bytes(model) == held


@pytest.mark.parametrize(
    ("shared", "megabytes", "expected"), [(64, 10, (8, 2)), (64, 500, (4, 1)), (0.06, 500, (2, 1))]
)
def test_workers_make_fewer_batches_ahead_when_they_are_large(shared, megabytes, expected):
    workers = Workers(8, 2).holding(Allowance(16, None, shared * GB).batches_ahead(megabytes * 10**6))
    assert (workers.count, workers.prefetch) == expected
