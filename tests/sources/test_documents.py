"""PDFs and TIFFs give all their pages, or those that the record names. Each page has a grey that tells its number."""

import base64
import io
import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image
from PIL.TiffImagePlugin import AppendingTiffWriter

from lit_mm.errors import BadSample, ConfigError, DataError, LitMMError
from lit_mm.samples import ImageRef
from lit_mm.sources.headers import pages_of
from lit_mm.vision.decoding import decode
from lit_mm.vision.geometry import View
from lit_mm.vision.image_cache import cached_crop
from tests.sources.examples import encoded
from tests.sources.loopback import files_of, serving
from tests.support import answers, batches, chat, dump, module, picture, planned, refusal, shard, write_json

pytestmark = pytest.mark.usefixtures("own_cache")
ASKED = {"question": "What is the total?", "answer": "4.50"}


def pdf_of(contents, page="/MediaBox[0 0 200 100]", catalog="", trailer="", objects=()):
    """The further `objects` are numbered from 3."""
    first = 3 + len(objects)
    kids = " ".join(f"{first + 2 * n} 0 R" for n in range(len(contents)))
    bodies = [
        f"<</Type/Catalog/Pages 2 0 R{catalog}>>",
        f"<</Type/Pages/Count {len(contents)}/Kids[{kids}]>>",
        *objects,
    ]
    for n, content in enumerate(contents):
        bodies += [f"<</Type/Page/Parent 2 0 R{page}/Contents {first + 2 * n + 1} 0 R>>", stream(content)]
    text, table = "%PDF-1.7\n", f"xref\n0 {len(bodies) + 1}\n0000000000 65535 f \n"
    for number, body in enumerate(bodies, 1):
        table += f"{len(text):010d} 00000 n \n"
        text += f"{number} 0 obj\n{body}\nendobj\n"
    table += f"trailer\n<</Size {len(bodies) + 1}/Root 1 0 R{trailer}>>\n"
    return f"{text}{table}startxref\n{len(text)}\n%%EOF\n".encode()


def stream(content, keys=""):
    return f"<</Length {len(content)}{keys}>>\nstream\n{content}\nendstream"


def document(path, count=4):
    path.parent.mkdir(parents=True, exist_ok=True)
    greys = [10 * (number % 25) for number in range(1, count + 1)]
    if path.suffix == ".pdf":
        path.write_bytes(pdf_of([f"{grey / 255:.4f} g 0 0 200 100 re f" for grey in greys]))
    else:
        first, *rest = (Image.new("L", (200, 100), grey) for grey in greys)
        first.save(path, save_all=True, append_images=rest)
    return path


def shown(path, stage="test", **keys):
    """For each sample, the numbers of the pages whose pixels reach the model."""
    entry = module(**{stage: {"a": {"path": str(path), **keys}}}, max_length=512).pipeline.entries[stage]["a"]
    samples = (entry.producer.render(planned(entry, number)) for number in range(len(entry.dataset)))
    return [[round(np.asarray(tile).min() / 10) for tile in own.tiles] for own in samples]


def rows(folder, *records, name="rows.jsonl"):
    (folder / name).write_bytes(encoded(name, list(records)))
    return folder / name


@pytest.mark.parametrize("name", ["bill.pdf", "bill.tif"])
@pytest.mark.parametrize(
    ("label", "task"),
    [
        (ASKED, None),
        ({**ASKED, "question": "<image>\nTotal?"}, None),
        (chat("<image>\nTotal?", "4.50"), None),
        (chat("Total?", "4.50"), None),
        ({"caption": "A bill."}, None),
        ({"caption": "A bill."}, "pretrain"),
        ({"transcript": "TOTAL 4.50"}, None),
        ({"total": "4.50"}, "extract"),
    ],
)
def test_every_task_gets_all_pages_or_those_that_are_named(tmp_path, name, label, task):
    document(tmp_path / name)
    named = [{}, {"page": 3}, {"pages": "2-4"}, {"pages": [4, 1]}, {"image": f"{name}#page=2"}, {"page": "1, 3-4"}]
    path = rows(tmp_path, *({"image": name, **label, **pages} for pages in named))
    assert shown(path, task=task) == [[1, 2, 3, 4], [3], [2, 3, 4], [4, 1], [2], [1, 3, 4]]
    assert len({sample["key"] for sample in dump(path, *["--format", "fields"] * (task == "extract"))}) == len(named)


def test_markers_take_a_document_each_or_a_page_each(tmp_path):
    document(tmp_path / "a.pdf", 2), document(tmp_path / "b.tif", 3)
    records = [
        chat("<image> or <image>?", "a", images=["a.pdf", "b.tif#page=2-3"]),
        chat("<image> or <image>?", "a", image="a.pdf"),
    ]
    data = module(test={"a": rows(tmp_path, *records)})
    prompts = {prompt.count("<image>"): prompt for _, prompt, _ in answers(data, data.test_dataloader()[0])}
    assert [prompt.partition(" or ")[0].count("<image>") / count for count, prompt in prompts.items()] == [0.5, 0.5]


def test_tables_zips_shards_servers_and_embedded_files_give_the_same_pages(tmp_path):
    folder = tmp_path / "bills"
    content = document(folder / "a.pdf").read_bytes()
    (folder / "rows.csv").write_text("pdf,pages,question,answer\na.pdf,2-3,Total?,4.50\n")
    record = {"pages": "2-3", **ASKED}
    assert shown(folder) == shown(shutil.make_archive(tmp_path / "bills", "zip", folder)) == [[2, 3]]
    assert shown(rows(tmp_path, {"pdf": {"bytes": content}, **record}, name="a.parquet")) == [[2, 3]]
    assert shown(rows(tmp_path, {"image": base64.b64encode(content).decode(), **record})) == [[2, 3]]
    shard(tmp_path / "a.tar", {"a.pdf": content, "a.json": json.dumps(record).encode()})
    assert shown(tmp_path / "a.tar") == [[2, 3]]
    with serving(files_of(folder)) as url:
        assert shown(rows(tmp_path, {"image": f"{url}/a.pdf#page=2-3", **ASKED}), images=url) == [[2, 3]]


def test_pdfs_alone_are_a_predict_entry_and_pair_with_their_labels(tmp_path):
    document(tmp_path / "a.pdf", 2), document(tmp_path / "b.pdf", 1), document(tmp_path / "c.tif", 3)
    assert shown(tmp_path, "predict", task="extract") == [[1, 2], [1], [1, 2, 3]]
    assert shown(tmp_path / "*.pdf", "predict") == [[1, 2], [1]]
    assert shown(tmp_path / "a.pdf", "predict", prompt="Total?") == [[1, 2]]
    for name in "abc":
        write_json(tmp_path / f"{name}.json", {"total": "4.50"})
    assert shown(tmp_path) == [[1, 2], [1], [1, 2, 3]]


def test_a_paper_that_came_with_the_images_is_no_sample(tmp_path):
    picture(tmp_path / "cat/a.png"), picture(tmp_path / "dog/b.png")
    for name in ("paper.pdf", "cat/README.pdf", "dog/b.pdf", "bill/c.pdf", "bill/d.pdf"):
        document(tmp_path / name, 1)
    assert [sample["key"] for sample in dump(tmp_path)] == ["bill/c", "bill/d", "cat/a", "dog/b"]


def test_beside_a_scan_of_one_page_the_field_changes_nothing(tmp_path):
    document(tmp_path / "a.tif", 1), picture(tmp_path / "b.png")
    records = [{"image": name, **ASKED} for name in ("a.tif", "b.png")]
    plain, paged = (dump(rows(tmp_path, *(own | more for own in records))) for more in ({}, {"page": 7}))
    assert [(own["key"], own["images"]) for own in paged] == [(own["key"], own["images"]) for own in plain]


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"page": 0}, "counted from 1"),
        ({"pages": "3-2"}, "counted from 1"),
        ({"page": "last"}, "counted from 1"),
        ({"page": 5}, "no page 5, as it has 4"),
        ({"pages": "1-999999999"}, "over 1,000 pages"),
        ({"pages": 4}, "number of pages"),
        ({"image": ["a.pdf", "a.pdf"], "pages": [1, 2]}, "a.pdf#page=3"),
    ],
)
def test_pages_that_are_wrong_or_unclear_are_refused(tmp_path, record, words):
    document(tmp_path / "a.pdf")
    with pytest.raises(LitMMError, match=words):
        shown(rows(tmp_path, {"image": "a.pdf", **ASKED, **record}))


def test_the_advice_on_a_number_of_pages_works(tmp_path):
    path = rows(tmp_path, {"image": document(tmp_path / "a.pdf").name, "pages": 4, **ASKED})
    assert (shown(path, ignore=["pages"]), shown(path, columns={"page": "pages"})) == ([[1, 2, 3, 4]], [[4]])


def test_thumbnails_and_masks_are_no_pages_and_each_page_has_its_own_size_and_turn(tmp_path):
    frames = [(99, (20, 10), {254: 1}), (10, (200, 100), {}), (99, (200, 100), {254: 4}), (20, (60, 30), {274: 6})]
    with AppendingTiffWriter(tmp_path / "a.tif", new=True) as file:
        for grey, size, tags in frames:
            Image.new("L", size, grey).save(file, "TIFF", tiffinfo=tags)
            file.newFrame()
    pages = pages_of(ImageRef(str(tmp_path / "a.tif")))
    found = [(page.size, decode(page).pixels.shape, decode(page).pixels.max()) for page in pages]
    assert found == [((200, 100), (100, 200, 3), 10), ((30, 60), (60, 30, 3), 20)]


def test_boxes_need_their_page_and_in_a_pdf_their_unit(tmp_path):
    document(tmp_path / "a.tif"), document(tmp_path / "a.pdf")

    def table(*lines):
        (tmp_path / "boxes.csv").write_text("\n".join(lines))
        return tmp_path / "boxes.csv"

    with pytest.raises(BadSample, match="for one page"):
        shown(table("image,label,xmin,ymin,xmax,ymax", "a.tif,stamp,20,10,60,50"))
    with pytest.raises(BadSample, match="for one page"):
        shown(tmp_path / "a.pdf", "predict", task="detection", categories=["stamp"])
    header = "image,page,label,xmin,ymin,xmax,ymax"
    assert shown(table(header, "a.tif,2,stamp,20,10,60,50", "a.tif,3,seal,20,10,60,50")) == [[2], [3]]
    with pytest.raises(BadSample, match="no unit"):
        shown(table(header, "a.pdf,2,stamp,20,10,60,50"))
    for lines in ((f"{header},width,height", "a.pdf,2,s,60,30,180,150,600,300"), (header, "a.pdf,2,s,.1,.1,.3,.5")):
        sample = module(test={"a": table(*lines)}).pipeline.datasets["test"]["a"][0]
        assert np.divide(sample.objects[0].box, sample.image.size * 2) == pytest.approx([0.1, 0.1, 0.3, 0.5])
        assert decode(sample.image).pixels.shape[1::-1] == sample.image.size


def test_a_page_is_drawn_upright_at_the_size_needed_and_with_its_form_filled_in(tmp_path):
    field = "<</Type/Annot/Subtype/Widget/FT/Tx/T(a)/V(MMMM)/F 4/Rect[100 0 200 50]/DA(/Helv 30 Tf 0 0 1 rg)>>"
    form = "/AcroForm<</Fields[3 0 R]/NeedAppearances true>>"
    content = pdf_of(["1 0 0 rg 0 50 100 50 re f"], "/MediaBox[0 0 200 100]/Rotate 90/Annots[3 0 R]", form, "", [field])
    (tmp_path / "a.pdf").write_bytes(content)
    (page,) = pages_of(ImageRef(str(tmp_path / "a.pdf")))
    assert page.size == (200, 400) and decode(page, 0.25).pixels.shape == (100, 50, 3)
    pixels = decode(page, 2).pixels
    assert pixels.shape == (800, 400, 3) and (pixels[5:395, 205:] == (255, 0, 0)).all()
    assert (pixels[400:, :200] == (0, 0, 255)).all(axis=2).sum() > 1000 and (pixels[:395, :195] == 255).all()


def test_a_long_pdf_is_read_only_where_it_is_used(tmp_path, monkeypatch):
    (tmp_path / "a.pdf").write_bytes(
        pdf_of([f"{n / 25.5:.4f} g 0 0 200 100 re f" + " " * 20_000 for n in range(1, 301)])
    )
    path, read = rows(tmp_path, {"image": "a.pdf", "page": 7, **ASKED}), []

    class Counting(io.FileIO):
        def read(self, size=-1):
            read.append(len(data := super().read(size)))
            return data

        def readinto(self, buffer):
            read.append(count := super().readinto(buffer))
            return count

    monkeypatch.setattr("lit_mm.sources.storage._open_local", Counting)
    assert shown(path) == [[7]] and 0 < sum(read) < (tmp_path / "a.pdf").stat().st_size / 8


def test_threads_and_forked_workers_draw_the_right_pages(tmp_path):
    pages = pages_of(ImageRef(str(document(tmp_path / "a.pdf", 20)))) * 5
    path = rows(tmp_path, *({"id": n, "image": "a.pdf", "page": n, **ASKED} for n in range(1, 9)))
    with ThreadPoolExecutor(4) as threads:
        drawn = threads.map(decode, pages)
        found = batches(module(train={"a": path}, num_workers=2, batch_size=1), 8)
    assert [own.pixels.max() for own in drawn] == [10 * page.page for page in pages]
    assert all(batch.keys[0][0] == f"a/{int(batch.images.min()) // 10}" for batch in found)


def test_pages_are_apart_in_the_cache_the_holdout_and_the_overlap(tmp_path):
    first, second, *_ = pages_of(ImageRef(str(document(tmp_path / "a.pdf", 20))))
    view = View.of(first.size, (8, 8)).resized(8, 8)
    assert [cached_crop(page, view, (), (0, 0, 0)).max() for page in (first, second)] == [10, 20]
    path = rows(tmp_path, *({"image": "a.pdf", "page": n, **ASKED} for n in range(1, 21)))
    datasets = module(train={"a": {"path": path, "holdout": 3}}).pipeline.datasets
    assert (len(datasets["train"]["a"]), len(datasets["val"]["a"])) == (17, 3)
    shutil.copy(tmp_path / "a.pdf", tmp_path / "b.pdf")
    for image, left in (("a.pdf#page=2-3", 18), ("b.pdf#page=2", 19)):
        val = rows(tmp_path, {"image": image, **ASKED}, name="other.jsonl")
        assert len(module(train={"a": path}, val={"b": val}).pipeline.datasets["train"]["a"]) == left
    with pytest.raises(ConfigError, match="20 samples"):
        module(
            train={"a": path},
            val={"b": tmp_path / "other.jsonl", "c": rows(tmp_path, {"image": "a.pdf", **ASKED}, name="whole.jsonl")},
        ).train_dataloader()


LOCK = f"<</Filter/Standard/V 1/R 2/P -4/O<{'ab' * 32}>/U<{'cd' * 32}>>>"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (pdf_of(["", ""])[:-150], "is damaged"),
        (b"%PDF-1.7\nnothing\n%%EOF", "is damaged"),
        (pdf_of([]), "no pages"),
        (pdf_of([""], trailer="/Encrypt 3 0 R/ID[<00><00>]", objects=[LOCK]), "is locked"),
        (pdf_of([""], catalog="/NeedsRendering true/AcroForm<</XFA 3 0 R>>", objects=[stream("")]), "XFA"),
        (pdf_of([""] * 1001), "over 1,000 pages"),
        (pdf_of([""], "/MediaBox[0 0 14400 14400]"), "too large"),
        (None, "over 256 MB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_pdf_that_cannot_be_used_gives_one_line(tmp_path, content, words):
    with open(tmp_path / "a.pdf", "wb") as file:
        file.write(content) if content else file.truncate(300 << 20)
    with pytest.raises(BadSample, match=rf"^[^\n]*a\.pdf [^\n]*{words}[^\n]*$"):
        shown(rows(tmp_path, {"image": "a.pdf", **ASKED}))


@pytest.mark.parametrize("name", ["a.pdf", "a.tif"])
def test_any_damage_gives_pixels_or_a_bad_sample_and_a_cut_loses_no_page_in_silence(tmp_path, name):
    whole, rng = document(tmp_path / name, 3).read_bytes(), np.random.default_rng(0)
    for trial in range(100):
        at = rng.integers(len(whole))
        (tmp_path / name).write_bytes(whole[:at] + (rng.bytes(4) + whole[at + 4 :]) * (is_whole := trial % 2))
        try:
            greys = [decode(page, 0.1).pixels[-1, -1, 0] for page in pages_of(ImageRef(str(tmp_path / name)))]
        except BadSample:
            continue
        assert is_whole or greys == [10, 20, 30]


def test_without_the_extra_one_line_names_it(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "pypdfium2", None)
    path = rows(tmp_path, {"image": document(tmp_path / "a.pdf").name, **ASKED})
    assert '".[pdf]"' in refusal(capsys, "dump", path)


def extracted(path, **keys):
    data = module(test={"a": {"path": str(path), "task": "extract", **keys}})
    return [json.loads(sample.document) for sample in data.pipeline.datasets["test"]["a"].index]


RECEIPTS = [
    {"company": "Café Ünal", "number": "007", "description": "[1]", "total": "4.50"},
    {"company": "Bakery", "number": "1e3", "total": "12"},
]


@pytest.mark.parametrize("name", ["rows.csv", "rows.json", "rows.jsonl", "rows.parquet"])
def test_flat_rows_are_the_fields_to_extract(tmp_path, name):
    records = [{"id": n, "image": picture(tmp_path / f"{n}.png").name, **own} for n, own in enumerate(RECEIPTS)]
    table = "\n".join(",".join(str(row.get(key, "")) for key in records[0]) for row in records)
    path = tmp_path / name
    path.write_bytes(encoded(name, f"{','.join(records[0])}\n{table}" if name == "rows.csv" else records))
    assert extracted(path) == extracted(tmp_path) == RECEIPTS
    assert extracted(path, ignore=["description", "number", "total"]) == [
        {"company": "Café Ünal"},
        {"company": "Bakery"},
    ]


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.parquet"])
def test_without_the_task_the_refusal_names_it(tmp_path, name):
    path = rows(tmp_path, {"image": picture(tmp_path / "a.png").name, **RECEIPTS[1]}, name=name)
    for given in (path, tmp_path):
        with pytest.raises(LitMMError, match="task: extract"):
            module(train={"a": given})


ITEMS = [{"name": "tea", "price": "2.00"}, {"name": "bun", "price": "2.50"}]


@pytest.mark.parametrize("field", ["images", "pages"])
def test_a_record_has_several_scans_and_a_list_of_line_items(tmp_path, field):
    for number in (1, 2):
        Image.new("L", (200, 100), 10 * number).save(tmp_path / f"{number}.png")
    path = rows(tmp_path, {field: ["1.png", "2.png"], "total": "4.50", "items": ITEMS})
    assert (extracted(path), shown(path, task="extract")) == ([{"total": "4.50", "items": ITEMS}], [[1, 2]])
    assert extracted(path, ignore=["items.price"])[0]["items"] == [{"name": "tea"}, {"name": "bun"}]


def test_donuts_records_may_have_several_scans(tmp_path):
    names = [document(tmp_path / "a.tif", 1).name, document(tmp_path / "b.pdf", 2).name]
    assert shown(rows(tmp_path, {"images": names, "ground_truth": '{"gt_parse": {"total": "5"}}'})) == [[1, 1, 2]]


def test_a_row_for_each_line_item_is_refused_with_the_setting_that_reads_it(tmp_path):
    picture(tmp_path / "a.png"), picture(tmp_path / "b.png")
    path = tmp_path / "rows.csv"
    path.write_text("image,total,name,price\na.png,4.50,tea,2.00\nb.png,2.00,tea,2.00\na.png,,bun,2.50\n")
    with pytest.raises(DataError, match=r"line_items: \['name', 'price'\]"):
        extracted(path)
    found = extracted(path, format={"name": "fields", "line_items": ["name", "price"]})
    assert found == [{"total": "4.50", "items": ITEMS}, {"total": "2.00", "items": ITEMS[:1]}]
