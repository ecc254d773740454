"""The review page in a real browser."""

import base64
import io
import json
import math
import os
import random
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from PIL import Image
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.select import Select

from lit_mm import Pipeline
from lit_mm.batches.cards import Card, Figure
from lit_mm.errors import ConfigError
from lit_mm.results import Skipped
from lit_mm.samples import ImageRef
from lit_mm.tools.review.page import _encoded, review_page
from lit_mm.tools.review.records import (
    Curve,
    Exclusions,
    Review,
    ReviewedEntry,
    ReviewedSample,
    ScoredAnswer,
    ShownBox,
    Spike,
    SpikeSample,
    Token,
)
from tests.support import batches, captions, keys_of, module, picture, wait_for, write_json

MARKUP = "</script><!--<script><img src=x onerror=\"document.title='ran'\">{{ 7*7 }}&amp;"
ODD, ODD_AS_SHOWN = f"{MARKUP}\u202e\ud800\0é😀", f"{MARKUP}⟨U+202E⟩⟨U+D800⟩⟨U+0000⟩é😀"


class Page:
    def __init__(self, browser, path):
        self.browser, self.path = browser, path
        browser.get_log("browser")
        self.load()

    def load(self, fragment=""):
        self.browser.get("about:blank")
        self.browser.get(self.path.as_uri() + fragment)
        wait_for(lambda: self.texts("#count") != [""], 20)

    def one(self, selector):
        return self.browser.find_element("css selector", selector)

    def each(self, selector, expression):
        script = f"return [...document.querySelectorAll(arguments[0])].map((element) => {expression})"
        return self.browser.execute_script(script, selector)

    def texts(self, selector):
        return self.each(selector, "element.textContent")

    def keys(self):
        return self.texts("main h3")

    def click(self, selector):
        self.each(selector, "element.scrollIntoView({block: 'center'})")
        self.one(selector).click()

    def pick(self, name, text):
        Select(self.one(f"[name={name}]")).select_by_visible_text(text)

    def search(self, text):
        self.one("[name=search]").send_keys(Keys.CONTROL, "a", Keys.NULL, Keys.BACKSPACE, text)

    @contextmanager
    def on_a_phone(self):
        size = {"width": 360, "height": 700, "deviceScaleFactor": 1, "mobile": False}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        try:
            yield
        finally:
            self.browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})

    def beyond_a_phone(self):
        """The texts that stand beyond the edge of a narrow screen."""
        is_beyond = "element.getBoundingClientRect().right > 360 && element.textContent"
        with self.on_a_phone():
            return list(filter(None, self.each("body *:not(svg *, #entries *)", is_beyond)))

    def saved_list(self, folder, name):
        self.browser.execute_cdp_cmd("Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(folder)})
        self.browser.find_element("xpath", f"//*[@id='lists']/div[contains(., '{name}')]/button").click()
        wait_for(lambda: (folder / name).exists() and (folder / name).stat().st_size, 20)
        return json.loads((folder / name).read_text(encoding="utf-8"))


@pytest.fixture
def show(browser, tmp_path):
    def opened(review):
        (tmp_path / "review.html").write_text(review_page(review), encoding="utf-8")
        return Page(browser, tmp_path / "review.html")

    yield opened
    # Script errors and requests that the page's policy refused both end in the console.
    assert browser.get_log("browser") == []
    assert browser.execute_script("localStorage.clear(); return performance.getEntriesByType('resource')") == []


def entry(name, samples, stage="train", **options):
    options = {"exclude_setting": f"data.train.{name}.exclude", **options}
    return ReviewedEntry(stage, name, "task", tuple(samples), "loss", **options)


def review(*entries, **options):
    exclusions = {entry.exclude_setting: Exclusions(already=entry.excluded) for entry in entries}
    return Review("run", "last.ckpt", 100, entries, **{"exclusions": exclusions, **options})


def scored(*tokens, role=""):
    return ScoredAnswer("", tuple(Token(*token) for token in tokens), role)


def pets(count=50):
    kinds = [("cat",), ("dog",), ("cat", "dog"), (), ("",)]
    return [
        ReviewedSample(f"pets/{n}", -n, truths=(f"answer {n}.",), categories=kinds[n % 5], group="ab"[n % 2])
        for n in range(count)
    ]


def test_filters_by_entry_category_group_and_text_keep_the_worst_first(show):
    signs = [ReviewedSample(f"signs/{n}", -n, categories=("stop",)) for n in range(2)]
    page = show(review(entry("pets", pets()), entry("signs", signs, "val")))
    assert page.keys()[:5] == ["pets/0", "signs/0", "pets/1", "signs/1", "pets/2"]
    page.pick("entry", "val.signs (2)")
    assert page.keys() == ["signs/0", "signs/1"] and page.texts("[name=category] option") == ["all", "stop (2)"]
    assert not page.one("[name=group]").is_displayed()
    page.pick("entry", "train.pets (50)")
    page.pick("category", "dog (20)")
    assert page.keys() == [f"pets/{n}" for n in range(50) if n % 5 in (1, 2)]
    page.pick("group", "b (25)")
    assert page.keys() == [f"pets/{n}" for n in range(50) if n % 5 in (1, 2) and n % 2]
    page.search("ANSWER 4")
    assert page.keys() == ["pets/41", "pets/47"] and page.texts("main .rank") == ["#42", "#48"]
    page.search("no such text")
    assert page.keys() == [] and page.texts("#count") == ["Nothing matches"]
    page.search("")
    Select(page.one("[name=category]")).select_by_index(1)
    assert page.keys() == [f"pets/{n}" for n in range(9, 50, 10)]


def test_scrolling_reaches_every_sample(show):
    page = show(review(entry("pets", pets(70))))
    assert len(page.keys()) < 70
    wait_for(lambda: page.browser.execute_script("scrollTo(0, 1e6)") or len(page.keys()) >= 70, 20)
    assert page.keys() == [f"pets/{n}" for n in range(70)] and not page.one("#more").is_displayed()


def test_the_saved_list_holds_the_choice_and_what_was_excluded_before(show, tmp_path):
    held_out = entry("pets", [ReviewedSample("pets/held/out", 1.0)], "val", excluded=("old",))
    spike = Spike(7, 9.0, 1.0, (SpikeSample("pets/30", 9.0, 4), SpikeSample("pets/old", 8.0, 4)))
    page = show(review(entry("pets", pets(), excluded=("old",)), held_out, spikes=(spike,)))
    assert not page.one("#lists").is_displayed()
    for card in (1, 2, 3, 4, 3):
        page.click(f"main article:nth-child({card}) input")
    page.click("#spikes button")
    page.click("#spike input")
    assert page.texts("#spike .choice") == [" Exclude", "already excluded"]
    page.load()
    page.click("[name=chosen]")
    assert page.keys() == ["pets/0", "pets/held/out", "pets/2", "pets/30"]
    assert page.texts("#lists code") == ["data.train.pets.exclude=train.pets-exclude-5.json"]
    saved = page.saved_list(tmp_path, name := "train.pets-exclude-5.json")
    assert saved["keys"] == ["old", "0", "2", "30", "held/out"]
    ids = (*saved["keys"], "1", "3")
    records = [{"id": key, "image": f"{n}.png", "caption": "A pet."} for n, key in enumerate(ids)]
    for record in records:
        picture(tmp_path / record["image"])
    mended = {"path": str(write_json(tmp_path / "pets.jsonl", records)), "exclude": str(tmp_path / name)}
    assert set(keys_of(batches(module(train={"pets": mended}), 8))) == {"pets/1", "pets/3"}


def test_ticks_in_two_tabs_all_stay_and_show_in_both(show, browser):
    page, first = show(review(entry("pets", pets(5)))), browser.current_window_handle
    browser.switch_to.new_window("tab")
    second = browser.current_window_handle
    try:
        page.load()
        for ticks, (tab, card) in enumerate([(first, 1), (second, 2), (first, 3), (second, 1)]):
            browser.switch_to.window(tab)
            wait_for(lambda ticks=ticks: len(page.texts("main input:checked")) == ticks, 20)
            page.click(f"main article:nth-child({card}) input")
    finally:
        browser.switch_to.window(second)
        browser.close()
        browser.switch_to.window(first)
    wait_for(lambda: page.each("main input", "element.checked") == [False, True, True, False, False], 20)
    page.load()
    assert page.each("main input", "element.checked") == [False, True, True, False, False]


def test_the_lists_of_train_val_and_test_have_their_own_files_and_serve_no_other_entry(show, tmp_path):
    stages = ("train", "val", "test")
    own = (
        entry("vqa", [ReviewedSample("vqa/1", 1)], stage, exclude_setting=f"data.{stage}.vqa.exclude")
        for stage in stages
    )
    page = show(review(*own))
    page.each("main input", "element.click()")
    for stage in stages:
        page.saved_list(tmp_path, f"{stage}.vqa-exclude.json")
    val = {"vqa": {**captions(tmp_path, 3), "exclude": tmp_path / "val.vqa-exclude.json"}}
    assert len(Pipeline(val=val, processor="tiny").datasets["val"]["vqa"]) == 2
    with pytest.raises(ConfigError, match=r"saved for val\.vqa.*data\.val\.vqa\.exclude"):
        Pipeline(train=val, processor="tiny").datasets  # noqa: B018


def test_the_scores_are_shown_and_the_filter_of_wrong_answers_lasts_over_a_reload(show):
    samples = [replace(one, verdict=("right", "wrong", "wrong")[n % 3]) for n, one in enumerate(pets())]
    page = show(review(entry("signs", []), entry("pets", samples, "test", scores={"accuracy": 0.34})))
    assert page.one("#scores").text.split() == ["test.pets", "accuracy", "0.34"]
    for name, text in (
        ("entry", "test.pets (50)"),
        ("verdict", "wrong (33)"),
        ("category", "dog (20)"),
        ("group", "b (25)"),
    ):
        page.pick(name, text)
    page.search("r 1")
    assert page.keys() == ["pets/1", "pets/11", "pets/17"]
    page.load("#" + page.browser.current_url.partition("#")[2])
    assert page.keys() == ["pets/1", "pets/11", "pets/17"] and page.one("[name=search]").get_property("value") == "r 1"
    page.click("main input")
    assert page.beyond_a_phone() == []
    page.load("#entry=gone&verdict=right&boxes")
    assert page.texts("#count") == ["17 samples, worst first"]


def test_a_card_names_the_box_that_ranked_it_and_a_model_that_cannot_judge_marks_none(show, tmp_path):
    boxes = tuple(ShownBox(name, (1, 1, 9, 9), suspicion=at, number=at) for at, name in enumerate(["cat", "dog"]))
    shown = {"true_boxes": boxes, "images": (ImageRef(str(picture(tmp_path / "a.png"))),)}
    samples = [ReviewedSample("c/end", 5, **shown), ReviewedSample("c/dog", 1, **shown)]
    page = show(review(entry("c", samples)))
    assert page.texts("main .facts bdi") == [
        "no single box, but perhaps a missing one: suspicion",
        "object 2 (dog): suspicion",
    ]
    assert page.texts(".named text") == ["object 2 (dog)"] and page.texts(".shape.suspect")
    page = show(review(entry("c", samples, can_judge=False)))
    assert page.texts(".shape.suspect, .named, main .facts b") == [] and len(page.texts(".shape.true")) == 4


def test_any_step_opens_by_a_click_on_the_curve_or_by_its_number(show):
    steps = tuple(Spike(n, n / 100, None, (SpikeSample(f"a/{n}", 9.0, 3),), more=2) for n in range(1, 102))
    curve = Curve("train/loss", tuple(range(1, 102, 10)), tuple(n / 100 for n in range(1, 102, 10)))
    page = show(review(curves=(curve,), steps=steps))
    wait_for(lambda: page.texts("#curves circle"), 20)
    ActionChains(page.browser).click(page.one("#curves circle:nth-of-type(4)")).perform()
    wait_for(lambda: page.texts("#spike h3") == ["a/31"], 20)
    page.one("#step").send_keys(Keys.CONTROL, "a", Keys.NULL, "10", Keys.ENTER)
    wait_for(lambda: page.texts("#spike h3") == ["a/10"], 20)
    assert "Step 10 had a loss of 0.1." in page.one("#spike").text and page.texts("#spike code") == ["--step 10"]


def test_on_a_phone_an_opened_step_comes_into_view_and_the_lists_leave_room_for_the_cards(show):
    curves = tuple(Curve(name, (1,), (1.0,)) for name in ("train/loss", "val/loss", "val/a/looped", "val/a/map"))
    steps = (Spike(1, 1.0, None, (SpikeSample("a/1", 1.0, 3),)),)
    page = show(review(*(entry(name, pets(1)) for name in "abc"), curves=curves, steps=steps))
    assert page.texts("#curves figure:not([hidden]) h2") == ["train loss", "val loss", "val map"]
    with page.on_a_phone():
        page.each("main input", "element.click()")
        wait_for(lambda: page.texts("#curves circle"), 20)
        page.click("#curves svg")
        wait_for(lambda: page.texts("#spike h3") == ["a/1"], 20)
        step, lists = page.each("#spike h3, #lists", "element.getBoundingClientRect().top")
        assert 0 < step < 350 and lists > 550


def test_users_text_stays_text_everywhere_and_is_saved_unchanged(show, tmp_path):
    box = ShownBox(ODD, (1, 1, 20, 20), suspicion=1.0)
    images = (ImageRef(str(picture(tmp_path / "a.png")), ODD), ImageRef(str(tmp_path / "<img src=x>.png")))
    texts = {"prompt": ODD, "truths": (ODD,), "prediction": ODD, "categories": (ODD,), "group": ODD, "scores": {ODD: 1}}
    shapes = {"images": images, "true_boxes": (box,), "predicted_boxes": (box,)}
    sample = ReviewedSample(f"odd/{ODD}\n", 1.0, **texts, **shapes, answers=(scored((ODD, 1.0)),))
    odd = replace(entry("odd", [sample], skipped=(Skipped(ODD, ODD),)), task=ODD, ranked_by=ODD)
    spike = Spike(1, 9.0, 1.0, (SpikeSample(ODD, 9.0, 1, Card(ODD, ODD, spans=[(ODD, True)])),))
    curves = (Curve(ODD, (0, 1), (1.0, 2.0)), Curve("__proto__", (0,), (1.0,)))
    page = show(
        Review(MARKUP + "\ud800", MARKUP, 1, (odd,), curves, (spike,), (MARKUP,), {odd.exclude_setting: Exclusions()})
    )
    page.click("#spikes button")
    for selector in (
        ".prompt",
        ".truth .text",
        ".prediction .text",
        ".token",
        ".tag",
        ".predicted text",
        "#spike mark",
    ):
        assert set(page.texts(selector)) == {ODD_AS_SHOWN}, selector
    assert page.texts("[name=category] option")[1] == page.texts("[name=group] option")[1] == f"{ODD_AS_SHOWN} (1)"
    assert page.texts("h1") == [MARKUP + "\\ud800"] and page.texts("#notes li") == [MARKUP]
    page.click("main input")
    assert page.saved_list(tmp_path, "train.odd-exclude.json")["keys"] == [f"{ODD}\n"]
    page.click("main .enlarge")
    assert page.texts("#enlarged bdi")[0].endswith(ODD_AS_SHOWN)
    assert page.texts("img") == [] and page.browser.title.startswith(MARKUP)


def test_a_diff_marks_the_characters_and_tokens_are_shaded_by_loss(show):
    answer = scored(("TOTAL", 0.0), (" 😀", 1.0), ("18.50", 6.0), ("</s>", math.nan))
    read = ReviewedSample(
        "r/1", 1.0, truths=("far off", "TOTAL 😀18.50"), prediction="TOTL 😀13.50!", answers=(answer,)
    )
    sides = (scored(("a cat", 1.0), role="chosen"), scored(("a hat", 2.0), role="rejected"))
    pair = ReviewedSample("p/1", 1.0, truths=("a cat",), rejected="a hat", answers=sides)
    page = show(review(entry("r", [read], compares_characters=True), entry("p", [pair])))
    assert (page.texts("main del"), page.texts("main ins")) == (["A", "8"], ["3", "!"])
    assert page.texts(".truth .text, .prediction .text") == ["TOTAL 😀18.50", "TOTL 😀13.50!"]
    colours = page.each(".losses .token", "getComputedStyle(element).backgroundColor.match(/[\\d.]+/g)")
    opacities = [float([*colour, 1][3]) for colour in colours]
    assert 0 == opacities[0] < opacities[1] < opacities[2] < opacities[3]
    chosen, rejected = page.one(".chosen .token"), page.one(".rejected .token")
    assert (chosen.text, rejected.text) == ("a cat", "a hat")
    assert chosen.rect["y"] == rejected.rect["y"] and chosen.rect["x"] < rejected.rect["x"]


def test_boxes_lie_on_their_objects_and_suspect_ones_are_marked_and_ranked(show, tmp_path):
    image = Image.new("RGB", (3000, 1500), "white")
    image.paste("black", (2100, 300, 2700, 900))
    image.save(tmp_path / "a.png")
    boxes = [ShownBox("fine", (n * 90, 1200, n * 90 + 60, 1400), suspicion=n / 10, number=n) for n in range(9)]
    square = ShownBox("square", (2100, 300, 2700, 900), suspicion=5.0, number=9)
    shown = {"images": (ImageRef(str(tmp_path / "a.png")),), "predicted_boxes": (ShownBox("guess", (9, 9, 99, 99)),)}
    samples = [
        ReviewedSample("c/a", 2, true_boxes=tuple(boxes), **shown),
        ReviewedSample("c/b", 1, true_boxes=(square,), **shown),
    ]
    page = show(review(entry("c", samples)))
    assert page.texts(".shape.suspect text") == ["square"] and page.texts(".shape.predicted text") == ["guess"] * 2
    page.pick("unit", "single boxes")
    assert page.keys() == ["c/b"] + ["c/a"] * 9 and page.texts(".facts bdi")[1].startswith("object 9 (fine)")
    page.click("main .enlarge")
    frame = page.each("#enlarged .suspect polygon", "element.getBoundingClientRect().toJSON()")[0]
    page.one("#enlarged [value=b]").click()
    screen = np.asarray(Image.open(io.BytesIO(page.browser.get_screenshot_as_png())).convert("L"))
    ys, xs = np.nonzero(screen < 5)
    assert np.allclose(
        [xs.min(), ys.min(), xs.max(), ys.max()], [frame[side] for side in ("left", "top", "right", "bottom")], atol=4
    )


def test_a_receipt_enlarges_to_its_own_pixels_zooms_moves_and_closes(show, data):
    receipt = data / "sroie/img/030.jpg"
    page = show(review(entry("r", [ReviewedSample("r/030", 1.0, truths=("CASH",), images=(ImageRef(str(receipt)),))])))
    small = page.one("main svg").rect["height"]
    page.click("main .enlarge")
    assert page.one("#enlarged svg").rect["height"] > 3 * small and page.one("#enlarged .truth .text").text == "CASH"
    ActionChains(page.browser).send_keys("++").perform()
    assert page.one("#enlarged svg").rect["height"] > 1527
    [before] = page.each("#enlarged .stage", "element.scrollTop")
    ActionChains(page.browser).move_to_element(page.one(".stage")).click_and_hold().move_by_offset(
        0, 100
    ).release().perform()
    assert page.each("#enlarged .stage", "element.scrollTop") == [pytest.approx(before - 100, abs=2)]
    source = page.one("#enlarged image").get_dom_attribute("href")
    shown = np.asarray(Image.open(io.BytesIO(base64.b64decode(source.partition(",")[2]))).convert("L"), float)
    original = np.asarray(Image.open(receipt).convert("L"), float)
    assert np.abs(shown - original)[original < 128].mean() < 10
    ActionChains(page.browser).send_keys(Keys.ESCAPE).perform()
    assert not page.one("#enlarged").is_displayed()


def test_a_spike_is_marked_on_the_loss_and_opens_its_samples(show):
    losses = [1.0] * 5000
    losses[3210], losses[4000] = 9.0, math.nan
    figure = Figure.of(np.zeros((30, 40, 3), np.uint8))
    figure.shapes.append(("cat", (1, 1, 9, 1, 9, 9, 1, 9)))
    card = Card("a/junk", "caption", [figure], [("Describe.", False), ("zxqv", True)])
    spike = Spike(3210, 9.0, 1.0, (SpikeSample("a/junk", 12.0, 3, card), SpikeSample("a/fine", 1.0, 3)))
    curves = [Curve("train/loss", tuple(range(5000)), tuple(losses))]
    curves += [Curve(f"val/{name}/{score}", (99,), (0.5,)) for name in "ab" for score in ("f1", "map", "loss")]
    page = show(review(curves=tuple(curves), spikes=(spike,), exclusions={"data.train.a.exclude": Exclusions()}))
    wait_for(lambda: page.texts("circle.spike"), 20)
    mark, line = page.one("circle.spike").rect, page.one("#curves path").rect
    assert mark["x"] + mark["width"] / 2 == pytest.approx(line["x"] + line["width"] * 3210 / 4999, abs=2)
    assert mark["y"] + mark["height"] / 2 == pytest.approx(line["y"], abs=2) and len(page.texts(".broken")) == 1
    page.click("circle.spike")
    assert page.texts("#spike h3") == ["a/junk", "a/fine"] and page.texts("#spike mark") == ["zxqv"]
    assert page.one("#spike polygon").is_displayed() and len(page.texts("#spike input")) == 2
    page.click("#all-curves")
    titles = [title.text for title in page.browser.find_elements("css selector", "#curves h2")]
    assert titles == ["train loss", "val loss", "val f1", "val map"]


def test_broken_images_and_numbers_leave_the_rest_of_a_card(show, tmp_path):
    (tmp_path / "cut.png").write_bytes(picture(tmp_path / "whole.png").read_bytes()[:200])
    files = {name: (ImageRef(str(tmp_path / f"{name}.png")),) for name in ("missing", "cut", "whole")}
    box = ShownBox("cat", (math.nan, 0, math.inf, 5), confidence=math.nan, suspicion=math.nan)
    numbers = {"loss": math.nan, "scores": {"margin": -math.inf}, "true_boxes": (box,), "predicted_boxes": (box,)}
    samples = [
        ReviewedSample(f"a/{name}", math.inf, truths=(name,), prediction="", images=images, **numbers)
        for name, images in (files | {"text": (), "many": files["whole"] * 20}).items()
    ]
    curves = (Curve("train/loss", (0, 1), (math.nan, math.inf)), Curve("val/loss", (), ()))
    page = show(
        review(entry("a", samples), entry("empty", []), curves=curves, spikes=(Spike(0, math.nan, math.nan, ()),))
    )
    assert page.texts(".truth .text") == ["missing", "cut", "whole", "text", "many"]
    assert page.each("main article", "element.querySelectorAll('image').length") == [0, 0, 1, 0, 8]
    missing, cut, many = page.texts("main .absent")
    assert "missing.png is missing" in missing and "cut.png is damaged" in cut and many == "8 of its 20 images"
    assert page.texts(".facts b")[:3] == ["Infinity", "NaN", "-Infinity"]


def test_20_000_samples_stay_under_20_mb_with_pictures_of_the_worst(show, tmp_path, monkeypatch):
    """Noise, in pictures and in text, is what compresses worst. All files hold the same, so it is encoded once."""
    encode = cache(lambda size, pixels, most_bytes: _encoded(Image.frombytes("RGB", size, pixels), most_bytes))
    monkeypatch.setattr(
        "lit_mm.tools.review.page._encoded", lambda image, most: encode(image.size, image.tobytes(), most)
    )
    rng, samples = random.Random(0), []
    Image.frombytes("RGB", (256, 256), rng.randbytes(256 * 256 * 3)).save(tmp_path / "noise.bmp")
    for rank in range(20_000):
        path = tmp_path / f"{min(rank, 1500)}.bmp"
        if rank <= 1500:
            os.link(tmp_path / "noise.bmp", path)
        text = base64.b64encode(rng.randbytes(900)).decode()
        categories = ("rare",) if rank == 1200 else ("common",)
        samples.append(
            ReviewedSample(f"a/{rank:020}", -rank, truths=(text,), categories=categories, images=(ImageRef(str(path)),))
        )
    page = show(review(entry("a", samples)))
    assert 19e6 < page.path.stat().st_size < 20e6 and page.texts("#count") == ["20,000 samples, worst first"]
    for rank, pictures, texts in ((0, 1, 1), (299, 1, 1), (1200, 1, 1), (1201, 0, 1), (19_999, 0, 0)):
        page.each("[name=search]", f"(element.value = 'a/{rank:020}', element.dispatchEvent(new Event('input')))")
        assert (len(page.keys()), len(page.texts("main image")), len(page.texts(".truth"))) == (1, pictures, texts)
