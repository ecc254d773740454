from collections import Counter
from contextlib import nullcontext

import lightning as L
import pytest
import torch

from lit_mm import MultimodalDataModule
from lit_mm.errors import ConfigError, LitMMWarning
from lit_mm.models.recipes import Tiny
from tests.support import QUIET, assert_same_batches, batches, captions, keys_of, module, picture, write_json
from tests.warm import warm_starts


@pytest.mark.parametrize(
    ("method", "packing"),
    [
        ("fork", False),
        pytest.param("fork", True, marks=pytest.mark.slow),
        pytest.param("spawn", False, marks=pytest.mark.slow),
    ],
)
def test_workers_do_not_change_the_batches(tmp_path, method, packing):
    train = {"a": {**captions(tmp_path, 13), "augment": True}, "b": captions(tmp_path, 5, "b")}
    options = {
        "train": train,
        "val": {"v": captions(tmp_path, 9, "v")},
        "packing": packing,
        "max_length": 128,
        "batch_size": 2,
    }
    alone, helped = module(**options), module(**options, num_workers=2, multiprocessing_context=method)
    with warm_starts() if method == "spawn" else nullcontext():
        assert_same_batches(batches(alone, 25), batches(helped, 25))
        assert_same_batches(list(alone.val_dataloader()[0]), list(helped.val_dataloader()[0]))


def test_an_epoch_holds_every_sample_once_and_the_next_is_in_another_order(tmp_path):
    data = module(train={"a": captions(tmp_path, 30), "b": {**captions(tmp_path, 5, "b"), "repeat": 2}})
    first, second = keys_of(data.train_dataloader()), keys_of(data.train_dataloader())
    assert Counter(first) == Counter(second) == {**{f"a/{n}": 1 for n in range(30)}, **{f"b/{n}": 2 for n in range(5)}}
    assert first != second


@pytest.mark.parametrize(
    ("options", "weights", "share"), [({}, (1, 3), 0.25), ({"temperature": 2}, (None, None), 0.75)]
)
def test_entries_get_their_shares(tmp_path, options, weights, share):
    train = {
        "a": {**captions(tmp_path, 36), "weight": weights[0]},
        "b": {**captions(tmp_path, 4, "b"), "weight": weights[1]},
    }
    keys = keys_of(batches(module(train=train, **options), 20))
    assert sum(key.startswith("a/") for key in keys) == 80 * share


def test_holdout_keeps_an_image_on_one_side_across_entries_and_seeds(tmp_path):
    for number in range(40):
        picture(tmp_path / f"{number}.png", seed=number)
    questions = [
        {"qid": f"{n}-{q}", "image": f"{n}.png", "question": "?", "answer": "a"} for n in range(40) for q in "xy"
    ]
    texts = [{"id": f"{n}-c", "image": f"{n}.png", "caption": "a"} for n in reversed(range(40))]
    train = {
        name: {"path": write_json(tmp_path / f"{name}.json", records), "holdout": 0.25}
        for name, records in (("q", questions), ("c", texts))
    }

    def images(keys):
        return {key[2:].split("-")[0] for key in keys}

    held = [images(keys_of(loader)) for seed in (0, 1) for loader in module(train=train, seed=seed).val_dataloader()]
    assert held[0] == held[1] == held[2] == held[3] and 4 <= len(held[0]) <= 16
    assert images(keys_of(module(train=train).train_dataloader())) == set(map(str, range(40))) - held[0]


def test_holdout_by_count_and_field_comes_before_limit(tmp_path):
    picture(tmp_path / "a.png")
    records = [{"qid": n, "image": "a.png", "question": "?", "answer": "a", "patient": n // 3} for n in range(30)]
    entry = {"path": write_json(tmp_path / "q.json", records), "holdout": 5, "group_by": "patient", "limit": 8}
    with pytest.warns(LitMMWarning, match="train.q: 8 samples.*also in val.q.*are kept"):
        data = module(train={"q": entry | {"overlap": "keep"}})
    held, trained = (
        [int(key[2:]) // 3 for key in keys_of(loader)] for loader in (data.val_dataloader()[0], data.train_dataloader())
    )
    assert (len(held), len(set(held)), len(trained)) == (6, 2, 8) and not set(held) & set(trained)


def test_validation_is_the_same_at_every_pass_and_never_augmented(tmp_path):
    entry = captions(tmp_path, 9)
    loader = module(val={"v": {**entry, "augment": True}}).val_dataloader()[0]
    assert_same_batches(list(loader), list(loader))
    assert_same_batches(list(loader), list(module(val={"v": entry}, seed=5).val_dataloader()[0]))


def test_set_up_and_the_first_batch_are_shown_once(tmp_path, capsys):
    batches(module(train={"mine": captions(tmp_path, 8)}), 3)
    shown = capsys.readouterr().out
    assert shown.count("First training batch") == shown.count("train.mine") == 1
    assert "<image>..x4" in shown and "100.0%" in shown


def test_no_processor_means_the_tiny_models_with_a_warning(tmp_path):
    with pytest.warns(LitMMWarning, match="tiny model"):
        MultimodalDataModule(train={"a": captions(tmp_path, 1)}).prepare_data()


def test_an_unknown_argument_is_refused_with_the_near_one():
    with pytest.raises(ConfigError, match="Did you mean 'batch_size'"):
        MultimodalDataModule(batchsize=2)


class Plain(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.seen = Tiny().build(), []

    def training_step(self, batch):
        self.seen.append(batch)
        return self.model(**batch.model_inputs()).loss

    def validation_step(self, batch):
        self.log("loss", self.model(**batch.model_inputs()).loss)

    def predict_step(self, batch):
        data = self.trainer.datamodule
        ids = self.model.generate(**batch.generation_inputs(), **{**data.generation_options("p"), "max_new_tokens": 2})
        return [
            (target.prompt, target.answers, type(found.text))
            for target, found in zip(batch.targets, data.decode(batch, ids), strict=True)
        ]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.parametrize(("precision", "holdout"), [("32-true", 3), ("bf16-true", None), ("bf16-mixed", None)])
def test_a_stock_trainer_runs_a_users_module_and_a_peek_costs_no_batch(tmp_path, precision, holdout):
    entry = captions(tmp_path, 11)
    options = {
        "train": {"a": {**entry, "holdout": holdout}},
        "predict": {"p": {"path": tmp_path / "captions", "format": "imagefolder", "prompt": "Eh?"}},
    }
    data, model = module(**options), Plain()
    next(iter(data.train_dataloader()))
    trainer = L.Trainer(max_epochs=2, precision=precision, **QUIET)
    trainer.fit(model, data)
    assert_same_batches(model.seen, batches(module(**options), 4 if holdout else 6))
    assert ("loss" in trainer.callback_metrics) == bool(holdout)
    assert [item for batch in trainer.predict(model, data) for item in batch] == [("Eh?", (), str)] * 11
