import base64
import io
import json
import re

import pytest
from lightning import Callback
from PIL import Image

from tests.support import captions, command, jsonl, keys_of, picture, terminal, train, write_json

ATTACK = "<script>document.title='run'</script><img src=x onerror=\"document.title='run'\">"


@pytest.mark.filterwarnings("ignore::lit_mm.errors.LitMMWarning")
def test_a_real_mix_shows_its_boxes_crops_and_audit_and_filters_in_a_browser(data, tmp_path, browser):
    from selenium.webdriver.support.select import Select

    picture(tmp_path / "a.png")
    paths = {"cells": data / "bccd", "shots": data / "bccd", "chats": data / "llamafactory/mllm_demo.json"}
    paths["odd"] = write_json(tmp_path / "c.jsonl", [{"id": ATTACK, "image": "a.png", "caption": ATTACK}])
    entries = [f"+data.train.{name}.{pair}" for name, path in paths.items() for pair in (f"path={path}", "weight=1")]
    options = (
        "+data.train.shots.task=fewshot_detection",
        "+data.train.cells.augment=true",
        "+data.fewshot.novel=[Platelets]",
        "data.max_tiles=4",
    )
    command(
        "preview",
        "data=custom",
        *entries,
        *options,
        "model.image_size=192",
        "steps=1",
        "data.group_by_length=false",
        f"out={tmp_path / 'p.html'}",
    )
    browser.get((tmp_path / "p.html").as_uri())
    browser.save_screenshot(tmp_path / "preview.png")

    def shown(selector="article"):
        return [element for element in browser.find_elements("css selector", selector) if element.is_displayed()]

    assert len(shown()) == 16 and "Platelets novel" in shown("#audit")[0].text
    header, *rows = (
        [cell.text for cell in row.find_elements("css selector", "th, td")] for row in shown("p + table tr")
    )
    shares = [float(row[header.index("share of all supervised tokens")].strip("%")) for row in rows]
    assert len(shares) == 4 and sum(shares) == pytest.approx(100, abs=0.3)
    Select(browser.find_element("name", "entry")).select_by_value("odd")
    assert [mark.text for mark in shown("article mark")] == [
        ATTACK + "<|im_end|>"
    ] * 4 and browser.title == "lit_mm preview"
    Select(browser.find_element("name", "entry")).select_by_value("")
    Select(browser.find_element("name", "task")).select_by_value("fewshot_detection")
    assert len(shown()) == len(shown("svg.reference")) == 4
    written = sum(len(re.findall(r"[\[;]\d\.\d{3},", mark.text)) for mark in shown("article mark"))
    assert len(shown("polygon")) == written > 0


def test_a_receipt_enlarges_to_all_the_pixels_that_the_model_gets(data, tmp_path, browser):
    receipt = {"image": str(data / "sroie/img/030.jpg"), "caption": "A receipt."}
    entry = f"+data.train.r.path={write_json(tmp_path / 'c.jsonl', [receipt])}"
    sizes = ("model.image_size=512", "data.max_tiles=6", "data.max_length=8000", "data.batch_size=1")
    command("preview", "data=custom", entry, *sizes, "steps=1", f"out={tmp_path / 'p.html'}")
    browser.get((tmp_path / "p.html").as_uri())
    browser.find_element("css selector", "button.enlarge").click()
    browser.find_element("css selector", "#enlarged [value='+']").click()
    browser.find_element("css selector", "#enlarged [value='+']").click()
    assert browser.find_element("css selector", "#enlarged svg").rect["height"] > 1536
    source = browser.find_element("css selector", "#enlarged image").get_dom_attribute("href")
    assert Image.open(io.BytesIO(base64.b64decode(source.partition(",")[2]))).size == (1024, 1536)


class Recorder(Callback):
    def __init__(self, path):
        self.path = path

    def on_train_batch_start(self, trainer, module, batch, number):
        with open(self.path, "a") as file:
            file.write(json.dumps([trainer.global_step, keys_of([batch])]) + "\n")


@pytest.mark.slow
@pytest.mark.parametrize("packing", ["false", "true"])
def test_step_n_shows_the_keys_that_training_used(tmp_path, packing):
    run = [
        "data=custom",
        f"+data.train.c.path={captions(tmp_path, 21)['path']}",
        "data.batch_size=2",
        "trainer.accumulate_grad_batches=2",
        f"data.packing={packing}",
        "data.max_length=96",
    ]
    train(
        tmp_path / "run",
        *run,
        "trainer.max_steps=9",
        f"+trainer.callbacks=[{{_target_:{__name__}.Recorder,path:{tmp_path / 'seen.jsonl'}}}]",
    )
    with terminal() as screen:
        command("preview", *run, "step=7", f"out={tmp_path / 'p.html'}")
    assert bool(re.search("Packing the earlier steps.*100%", screen.getvalue())) == (packing == "true")
    used = [key for step, keys in jsonl(tmp_path / "seen.jsonl") if step == 7 for key in keys]
    assert re.findall(r"<h3>(.*)</h3>", (tmp_path / "p.html").read_text()) == used and len(used) >= 4
