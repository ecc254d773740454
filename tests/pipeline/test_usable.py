"""The samples that a user's task can use."""

from lit_mm import Pipeline
from lit_mm.tasks.vqa import Vqa
from tests.support import picture, write_json


class Picky(Vqa):
    def usable(self, sample):
        return True


def test_a_corrected_usable_is_asked_again_though_the_entry_is_large(tmp_path, monkeypatch):
    picture(tmp_path / "a.png")
    records = [{"id": n, "image": "a.png", "question": f"Is it {n}?", "answer": "yes"} for n in range(2400)]
    entry = {"path": write_json(tmp_path / "a.jsonl", records), "task": Picky()}
    for step in (2, 3):
        monkeypatch.setattr(Picky, "usable", lambda self, sample, step=step: int(sample.key) % step == 0)
        assert len(Pipeline(processor="tiny", num_workers=0, train={"e": entry}).datasets["train"]["e"]) == 2400 // step
