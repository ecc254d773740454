import json

import pytest
from PIL import Image

from tests.support import assert_same_batches, captions, chat, dump, jsonl, module, picture, refusal, shard


def evaluated(entry):
    return list(module(test={"e": entry}).test_dataloader()[0])


@pytest.mark.parametrize("suffix", ["tar", "tar.gz"])
def test_shards_give_the_batches_of_loose_files(tmp_path, suffix):
    entry = captions(tmp_path, 6)
    for number in range(2):
        members = {}
        for record in jsonl(entry["path"])[3 * number : 3 * number + 3]:
            members |= {
                f"{record['id']}.png": (tmp_path / "captions" / record["image"]).read_bytes(),
                f"{record['id']}.txt": record["caption"],
            }
        shard(tmp_path / f"shards/s{number:02}.{suffix}", members)
    for path in (tmp_path / "shards", f"{tmp_path}/shards/s{{00..01}}.{suffix}", f"{tmp_path}/shards/*.{suffix}"):
        assert_same_batches(evaluated({"path": path}), evaluated(entry))


def test_a_json_member_may_be_a_chat_or_a_question_and_no_name_escapes(tmp_path):
    wide, tall = (picture(tmp_path / "a.png", size).read_bytes() for size in ((9, 3), (3, 9)))
    members = {
        "../../a.1.png": tall,
        "../../a.0.png": wide,
        "../../a.json": json.dumps(chat("<image><image>Q", "A")),
        "b.JPG": wide,
        "b.json": json.dumps({"question": "Q", "answers": ["x"], "image": "gone.jpg"}),
        "._b.json": "\0",
    }
    first, second = dump(shard(tmp_path / "in/side/s.tar.gz", members))
    assert ([image["width"] for image in first["images"]], first["turns"][1]["text"]) == ([9, 3], "A")
    assert (second["key"], second["question"], second["images"][0]["width"]) == ("b", "Q", 9)
    assert not list(tmp_path.rglob("a.json"))


@pytest.mark.parametrize("keep", [700, 1024, 2048])
def test_a_half_downloaded_shard_is_refused(tmp_path, capsys, keep):
    path = shard(tmp_path / "s.tar", {"a.txt": "x", "b.txt": "y", "c.txt": "z"})
    path.write_bytes(path.read_bytes()[:keep])
    assert "s.tar is not a whole tar file" in refusal(capsys, "dump", path)


@pytest.mark.parametrize("form", ["object", "parquet", "arrow"])
def test_a_hugging_face_dataset_gives_the_batches_of_loose_files(tmp_path, form):
    import datasets

    entry = captions(tmp_path, 5)
    records = [
        {**record, "image": Image.open(tmp_path / "captions" / record["image"]).copy()}
        for record in jsonl(entry["path"])
    ]
    dataset = datasets.Dataset.from_list([records[0], *records]).select(range(1, 6))
    dataset.to_parquet(tmp_path / "parquet/train-0.parquet")
    datasets.DatasetDict(train=dataset, test=dataset.select([0])).save_to_disk(tmp_path / "arrow")
    assert_same_batches(
        evaluated({"path": dataset if form == "object" else tmp_path / form, "split": "train"}), evaluated(entry)
    )


def test_class_labels_get_their_names(tmp_path):
    import datasets

    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=["cat", "dog"]))
    datasets.Dataset.from_dict({"image": [Image.new("RGB", (4, 4))], "label": [1]}, features).to_parquet(
        tmp_path / "a.parquet"
    )
    assert dump(tmp_path)[0]["objects"] == [{"category": "dog", "box": [0, 0, 4, 4]}]
