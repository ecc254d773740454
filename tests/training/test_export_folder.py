"""An export appears whole or not at all, replaces nothing, and is compared with its run."""

import os
import signal
import stat

import pytest
from safetensors.torch import load_file, save_file

from lit_mm.errors import ConfigError, LitMMWarning
from lit_mm.tools.chat import ChatSession
from lit_mm.training.export.exporting import export
from lit_mm.training.export.folder import new_folder
from tests.support import command, jsonl, module, picture, train, warm_python, write_json

pytestmark = pytest.mark.slow

INTERRUPTED = """
import os, resource, signal, sys
from lit_mm.cli import main

event, ending, number = sys.argv[1:4]
del sys.argv[1:4]

def interrupt(name, arguments):
    if name == event and any(str(one).endswith(ending) and ".partial" in str(one) for one in arguments):
        os.kill(os.getpid(), int(number))

if event == "full":
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(number), int(number)))
else:
    sys.addaudithook(interrupt)
main()
"""
LONG = "a red box " * 100


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Of two entries, of which `own` has its own template, tiles and a long answer."""
    folder = tmp_path_factory.mktemp("exported")
    for name, caption in (("plain", "a box"), ("own", LONG), ("held", "a cat")):
        images = [picture(folder / f"{name}{n}.jpg", (150, 70), [n, len(name), ord(name[0])]) for n in range(2)]
        write_json(folder / f"{name}.jsonl", [{"image": image.name, "caption": caption} for image in images])
    entries = [f"data.train.{name}.path={folder / name}.jsonl" for name in ("plain", "own")]
    entries += [f"data.val.held.path={folder}/held.jsonl", "data.val.held.max_new_tokens=6"]
    own = "data.train.own.template=vicuna_v1.1", "data.train.own.max_tiles=2"
    train(folder / "run", *entries, *own, "trainer.max_steps=1", "data.batch_size=1")
    return folder


@pytest.fixture(scope="module")
def unbroken(run):
    with pytest.warns(LitMMWarning, match="differs from training on own"):
        export(run / "run/checkpoints/last.ckpt", run / "unbroken")
    return files_in(run / "unbroken")


def files_in(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def interrupted(run, folder, *how):
    arguments = "export", run / "run/checkpoints/last.ckpt", folder, "--replay", 0
    return warm_python("-c", INTERRUPTED, *how, *arguments, check=False)


@pytest.mark.filterwarnings("ignore:the export differs")
def test_an_export_that_is_killed_at_any_point_and_started_again_has_the_files_of_an_unbroken_one(
    run, unbroken, tmp_path
):
    points = ("os.mkdir", "files"), ("open", "tokenizer_config.json"), ("os.rename", "files"), ("shutil.rmtree", "")
    for point in points:
        assert not (tmp_path / "out").exists()
        # The first removal is that of what the last try left, so the last point starts without any.
        folder = tmp_path / ("late/out" if point == points[-1] else "out")
        assert interrupted(run, folder, *point, int(signal.SIGKILL)).returncode == -signal.SIGKILL
        assert len(list(folder.parent.glob(".out.*"))) == 1
    assert files_in(tmp_path / "late/out") == unbroken
    for folder in (tmp_path / "out", tmp_path / "late/out"):
        export(run / "run/checkpoints/last.ckpt", folder)
        assert files_in(folder) == unbroken and not list(folder.parent.glob(".*"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_export_that_is_stopped_says_one_line_and_leaves_nothing(run, tmp_path, number):
    done = interrupted(run, tmp_path / "out", "open", "tokenizer_config.json", int(number))
    assert done.returncode == 128 + number and "Traceback" not in done.stderr
    assert done.stdout.startswith("Stopped") and len(done.stdout.splitlines()) == 1 and not os.listdir(tmp_path)


@pytest.mark.parametrize("room", [100, 20_000])
def test_an_export_without_room_says_one_line_and_leaves_nothing(run, tmp_path, room):
    done = interrupted(run, tmp_path / "out", "full", "", room)
    assert done.returncode == 1 and "Traceback" not in done.stderr and not os.listdir(tmp_path)
    assert done.stderr.splitlines()[-1].startswith(f"error: cannot write {tmp_path / 'out'}")


def test_the_files_of_an_export_have_the_modes_of_any_new_ones(run, unbroken, tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "file").touch()
    assert {file.stat().st_mode for file in (run / "unbroken").iterdir()} == {(tmp_path / "file").stat().st_mode}
    assert stat.S_IMODE((run / "unbroken").stat().st_mode) == stat.S_IMODE((tmp_path / "folder").stat().st_mode)


@pytest.mark.filterwarnings("ignore::lit_mm.errors.LitMMWarning")
def test_an_export_replaces_neither_a_users_files_nor_another_export(run, unbroken, tmp_path):
    write_json(tmp_path / "mine/.notes.json", ["mine"])
    for folder in (tmp_path / "mine", tmp_path / "mine/.notes.json", run / "unbroken"):
        with pytest.raises(ConfigError, match="is not empty"):
            export(run / "run/checkpoints/last.ckpt", folder, dtype="float16")
    assert files_in(run / "unbroken") == unbroken and files_in(tmp_path) == {"mine/.notes.json": b'["mine"]'}


def test_of_two_writers_of_one_folder_the_first_to_end_keeps_it(tmp_path):
    with pytest.raises(ConfigError, match="is not empty"), new_folder(tmp_path / "out", bool) as slow:
        with new_folder(tmp_path / "out", bool) as quick:
            (quick / "a").write_text("quick")
        (slow / "a").write_text("slow")
    assert files_in(tmp_path) == {"out/a": b"quick"}


@pytest.mark.filterwarnings("ignore:the export differs from training")
def test_export_says_how_many_val_answers_are_equal_and_notices_those_that_are_not(run, tmp_path, monkeypatch):
    from transformers import pipeline

    from lit_mm.training.export import exporting

    checkpoint = run / "run/checkpoints/last.ckpt"
    assert "2 of 2 answers equal the run's" in command("export", checkpoint, tmp_path / "out")
    pipe = pipeline("image-text-to-text", str(tmp_path / "out"))
    for line in jsonl(run / "run/predictions/val/held.jsonl"):
        content = [{"type": "image", "url": line["image"]}, {"type": "text", "text": line["prompt"]}]
        (said,) = pipe([{"role": "user", "content": content}], max_new_tokens=6, return_full_text=False)
        assert said["generated_text"].strip() == line["prediction"] != ""

    file = tmp_path / "out/model.safetensors"
    save_file({name: weight.flip(0) for name, weight in load_file(file).items()}, file, {"format": "pt"})
    monkeypatch.setattr(exporting, "export", lambda *_, **__: None)
    with pytest.warns(LitMMWarning, match="differs from the run on held/"):
        assert "0 of 2 answers" in command("export", checkpoint, tmp_path / "out")
    (run / "held.jsonl").rename(run / "moved.jsonl")
    try:
        assert "It was not compared with the run: val.held" in command("export", checkpoint, tmp_path / "out")
    finally:
        (run / "moved.jsonl").rename(run / "held.jsonl")


def test_chat_has_an_entrys_own_template_tiles_and_room_for_its_answers(run, monkeypatch):
    from lit_mm.tools import chat

    entry = {"path": run / "own.jsonl", "template": "vicuna_v1.1", "max_tiles": 2}
    (batch,) = module(test={"own": entry}, pad_to=1, eval_batch_size=2).test_dataloader()[0]
    asked, generated = {}, chat.generated

    def watched(model, **given):
        asked.update(given)
        return generated(model, **given | {"max_new_tokens": 1})

    monkeypatch.setattr(chat, "generated", watched)
    target, inputs = batch.targets[0], batch.generation_inputs()
    ChatSession(run / "run/checkpoints/last.ckpt", task="own").ask(target.prompt, target.image)
    assert asked["input_ids"][0].tolist() == inputs["input_ids"][0][inputs["attention_mask"][0] == 1].tolist()
    assert len(asked["pixel_values"]) == 3 and asked["pixel_values"].equal(inputs["pixel_values"][:3])
    assert asked["max_new_tokens"] > (batch.labels[0] >= 0).sum() > 256
