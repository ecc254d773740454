"""Tables read alike as CSV and as workbooks. XlsxWriter writes them, as it shares no code with the reader."""

import csv
import datetime
import random
import zipfile

import openpyxl
import pytest
import xlsxwriter

from lit_mm import Entry
from lit_mm.errors import LitMMError, LitMMWarning
from lit_mm.pipeline.datasets import open_dataset
from lit_mm.pipeline.splitting import open_datasets
from lit_mm.sources.parsing import workbooks
from tests.support import coco, dump, picture, refusal

TABLES = {
    "captions": [["image", "caption"], ["a.png", 'A "red" café,\nin two lines'], ["a.png", "007"], ["b.png", "=1+1"]],
    "questions": [["id", "image", "question", "answer"], [1, "a.png", "How many?", 3], [2, "b.png", "How wide?", 2.5]],
    "boxes": [
        ["image", "xmin", "ymin", "xmax", "ymax", "class"],
        ["a.png", 2.5, 3, 20.125, 21, "red cell"],
        ["b.png", 1, 1.5, 30, 12.75, "white cell"],
    ],
}


@pytest.fixture
def folder(tmp_path):
    for seed, name in enumerate(("a.png", "b.png", "c.png")):
        picture(tmp_path / name, seed=seed)
    return tmp_path


def workbook(path, *, start=(0, 0), **sheets):
    """A cell is a value, or a value with its number format."""
    with xlsxwriter.Workbook(path, {"strings_to_formulas": False}) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for row, cells in enumerate(rows, start[0]):
                for column, cell in enumerate(cells, start[1]):
                    value, shown = cell if isinstance(cell, tuple) else (cell, "General")
                    sheet.write(row, column, value, book.add_format({"num_format": shown}))
    return path


def text_table(path, rows, delimiter=","):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows(rows)
    return path


def boxes_of(path):
    return [item["box"] for sample in dump(path) for item in sample["objects"]]


@pytest.mark.parametrize("kind", TABLES)
@pytest.mark.parametrize("saved", ["plain", "title", "offset", "cover", "legend", "gaps"])
def test_a_workbook_reads_as_its_csv_does(folder, kind, saved):
    header, *body = rows = TABLES[kind]
    sheets = {
        "title": {"data": [["Labels, March"], [], *rows]},
        "cover": {"about": [["Made in March"], ["image", "the photo"]], "data": rows},
        "legend": {"data": rows, "legend": [["key", "label", "description", "title", "comment"], [1, 2, 3, 4, 5]]},
        "gaps": {"data": [[name.upper() for name in header], [], body[0], [" "], *body[1:]]},
    }.get(saved, {"data": rows})
    book = workbook(folder / "labels.xlsx", start=(3, 2) if saved == "offset" else (0, 0), **sheets)
    in_folder = dump(folder)
    assert dump(book) == in_folder == dump(text_table(folder / "labels.csv", rows)) != []


@pytest.mark.parametrize(
    ("value", "number_format", "text"),
    [
        (0.5, "0%", "50%"),
        (0.125, "0.00%", "12.50%"),
        (7, "000", "007"),
        (4.5, "0.00", "4.50"),
        (1234.5, '"$"#,##0.00_);[Red]\\("$"#,##0.00\\)', "$1,234.50"),
        (4.5, "#,##0.00\\ [$€-407]", "4.50 €"),
        (-2.5, "0", "-3"),
        (12, '0" %"', "12 %"),
        (0.1 + 0.2, "General", "0.3"),
        (0.00001, "General", "0.00001"),
        (12345, "#,###", "12,345"),
        ("two\vlines", "General", "two\nlines"),
        (123456789012, "General", "123456789012"),
        (True, "General", "TRUE"),
        (datetime.date(2024, 3, 1), "dd/mm/yyyy", "2024-03-01"),
        (datetime.time(10, 30), "h:mm", "10:30"),
    ],
)
def test_an_answer_is_what_the_sheet_shows(folder, value, number_format, text):
    rows = [["image", "question", "answer"], ["a.png", "What is it?", (value, number_format)]]
    assert dump(workbook(folder / "q.xlsx", data=rows))[0]["answers"][0]["text"] == text


def test_a_box_keeps_the_digits_that_its_format_hides(folder):
    row = ["a.png", (2.25, "0"), (3, '0" px"'), (20.5, "#,##0"), 21, "cell"]
    assert boxes_of(workbook(folder / "b.xlsx", data=[TABLES["boxes"][0], row])) == [[2.25, 3, 20.5, 21]]


def test_merged_cells_formulas_and_hidden_sheets(folder):
    with xlsxwriter.Workbook(folder / "c.xlsx") as book:
        sheet, old = book.add_worksheet(), book.add_worksheet()
        sheet.merge_range("A1:B1", "Captions")
        sheet.write_row("A2", ["image", "caption"])
        sheet.merge_range("A3:A5", "a.png")
        sheet.write("B3", "one")
        sheet.write_formula("B4", '=LOWER("TWO")', None, "two")
        sheet.write_row("A6", ["b.png", "three"])
        old.write_row("A1", ["image", "caption"])
        old.write_row("A2", ["c.png", "outdated"])
        old.hide()
    assert [sample["captions"] for sample in dump(folder / "c.xlsx")] == [["one", "two"], ["three"]]


def test_a_failed_formula_reads_as_an_empty_cell(folder):
    rows = [["image", "question", "answer"], ["a.png", "What is it?", "a cat"], ["b.png", "And this?", "#N/A"]]
    empty = dump(text_table(folder / "empty.csv", [*rows[:2], ["b.png", "And this?", ""]]))
    assert dump(workbook(folder / "q.xlsx", data=rows)) == dump(text_table(folder / "q.csv", rows)) == empty


def test_a_formula_that_no_spreadsheet_has_calculated_is_refused(folder, capsys):
    rows = [["image", "question", "answer"], ["a.png", "How many?", "=1+2"]]
    without_result = openpyxl.Workbook()
    for row in rows:
        without_result.active.append(row)
    without_result.save(folder / "empty.xlsx")
    with xlsxwriter.Workbook(folder / "zero.xlsx") as book, xlsxwriter.Workbook(folder / "beside.xlsx") as beside:
        for sheet, answer in ((book.add_worksheet(), "=1+2"), (beside.add_worksheet(), 0)):
            sheet.write_row("A1", rows[0])
            sheet.write_row("A2", ["a.png", "How many?", answer])
        beside.add_worksheet("summary").write_row("A1", ["rows", "=COUNTA(Sheet1!A:A)"])
    for name in ("empty.xlsx", "zero.xlsx"):
        assert "cell C2: its formula has no result" in refusal(capsys, "dump", folder / name)
    assert dump(folder / "beside.xlsx")[0]["answers"][0]["text"] == "0"


def test_sheets_named_for_splits_are_the_splits(folder):
    sheets = {
        "Train": [["image", "caption"], ["a.png", "one"]],
        "Validation": [["Checked twice"], ["caption", "image"], ["two", "b.png"]],
        "notes": [["to do"], ["more photos"]],
    }
    entry = Entry(workbook(folder / "c.xlsx", **sheets))
    with pytest.warns(LitMMWarning, match="the sheet 'notes' is not read"):
        opened = open_datasets({"train": {"c": entry}}, ["val"])
    assert [[sample.captions for sample in opened[stage]["c"].index] for stage in ("train", "val")] == [
        [("one",)],
        [("two",)],
    ]


def test_other_sheets_of_the_same_columns_are_all_read_and_named(folder):
    header = ["image", "question", "answer"]
    book = workbook(folder / "q.xlsx", May=[header, ["a.png", "Who?", "I"]], June=[header, ["b.png", "Who?", "you"]])
    assert [sample.fields["_sheet"] for sample in open_dataset("q", "train", Entry(book)).index] == ["May", "June"]
    assert [sample.image.name for sample in open_dataset("q", "train", Entry(book, where={"sheet": "June"})).index] == [
        "b.png"
    ]


def test_a_sheets_name_is_no_field_to_extract(folder):
    book = workbook(folder / "f.xlsx", May=[["image", "total"], ["a.png", 4]], June=[["image", "total"], ["b.png", 5]])
    samples = open_dataset("f", "train", Entry(book, task="extract")).index
    assert [sample.document for sample in samples] == ['{"total": "4"}', '{"total": "5"}']


@pytest.mark.parametrize(
    ("kind", "shared"), [("boxes", ["image", "class"]), ("questions", ["id", "image", "question"])]
)
def test_a_sheet_that_shares_only_some_columns_gives_no_samples(folder, kind, shared):
    beside = [[*shared, "licence"], ["c.png"] * (len(shared) + 1)]
    with pytest.warns(LitMMWarning, match="the sheet 'sources' is not read"):
        opened = open_dataset("e", "train", Entry(workbook(folder / "t.xlsx", data=TABLES[kind], sources=beside)))
    assert [sample.image.name for sample in opened.index] == ["a.png", "b.png"]


def test_unknown_headers_under_a_title_get_their_columns(folder, capsys):
    book = workbook(folder / "c.xlsx", data=[["Fotos vom Mai"], ["Foto", "Beschreibung"], ["a.png", "Ein Hund"]])
    message = refusal(capsys, "dump", book)
    assert "Beschreibung='Ein Hund'" in message and "`columns: {image: Foto" in message


def test_an_error_names_the_sheet_and_the_row(folder, capsys):
    book = workbook(folder / "b.xlsx", cells=[*TABLES["boxes"], [], ["b.png", "left", 1, 2, 3, "cell"]])
    assert "b.xlsx, sheet 'cells', row 5: xmin must be a number" in refusal(capsys, "dump", book)


@pytest.mark.parametrize("damage", ["cut", "locked", "bad sheet", "empty"])
def test_a_workbook_that_cannot_be_opened_gives_one_line(folder, capsys, damage):
    book = workbook(folder / "c.xlsx", data=TABLES["captions"])
    if damage == "bad sheet":
        rewrite(book, "xl/worksheets/sheet1.xml", lambda xml: xml.replace(b"</row>", b"", 1))
    else:
        compound_file = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(4000)  # Excel wraps what it encrypts in one.
        book.write_bytes({"cut": book.read_bytes()[:2000], "locked": compound_file, "empty": b""}[damage])
    for path in (book, folder):
        message = refusal(capsys, "dump", path)
        assert "c.xlsx is damaged, locked with a password" in message and message.strip().count("\n") == 0


def rewrite(path, name, change):
    with zipfile.ZipFile(path) as archive:
        parts = {member: archive.read(member) for member in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for member, data in parts.items():
            archive.writestr(member, change(data) if member == name else data)


def test_a_workbook_past_the_limit_is_refused(folder):
    book = workbook(folder / "c.xlsx", data=TABLES["captions"])
    rewrite(book, "xl/sharedStrings.xml", lambda xml: xml + b" " * workbooks.MAX_BYTES)
    with pytest.raises(LitMMError, match="unpacks to over 200 MB"):
        open_dataset("c", "train", Entry(book))


def test_a_sheet_of_too_many_rows_is_refused_before_they_are_parsed(folder):
    book, row = workbook(folder / "c.xlsx", data=TABLES["captions"]), b"<row><c><v>1</v></c></row>"
    rows = row * 10_000 + b"<<what no parser gets past>>" + row * 2**20
    rewrite(book, "xl/worksheets/sheet1.xml", lambda xml: xml.replace(b"</sheetData>", rows + b"</sheetData>"))
    with pytest.raises(LitMMError, match="over 1,048,576 rows"):
        open_dataset("c", "train", Entry(book))


def test_a_wrong_stated_size_loses_no_row(folder):
    book = workbook(folder / "c.xlsx", data=TABLES["captions"])
    whole = dump(book)
    rewrite(book, "xl/worksheets/sheet1.xml", lambda xml: xml.replace(b'ref="A1:B4"', b'ref="A1:A2"'))
    assert dump(book) == whole


@pytest.mark.parametrize("seed", range(8))
def test_numbers_read_alike_in_every_locale(tmp_path, seed):
    rng = random.Random(seed)
    picture(tmp_path / "a.png", size=(3000, 8))
    boxes = [[left := round(rng.uniform(2, 2500), n % 4), 1, left + 100, 5.5] for n in range(12)]
    thousands, mark = [("", ","), (".", ","), ("\u202f", ","), (",", "."), ("'", ".")][seed % 5]

    def spelled(number):
        return f"{number:,.10g}".translate({ord(","): thousands, ord("."): mark})

    rows = [TABLES["boxes"][0], *(["a.png", *map(spelled, box), "cell"] for box in boxes)]
    for path in (text_table(tmp_path / "b.csv", rows, rng.choice(",;\t")), workbook(tmp_path / "b.xlsx", data=rows)):
        assert boxes_of(path) == [pytest.approx(box) for box in boxes]


@pytest.mark.parametrize(("delimiter", "thousands"), [(";", "."), ("\t", "."), (",", ","), ("\t", ",")])
def test_whole_numbers_with_thousands_are_no_decimals(tmp_path, delimiter, thousands):
    picture(tmp_path / "a.png", size=(3000, 8))
    boxes = [[1002, 1, 1020, 5], [7, 2, 2031, 6]]
    rows = [TABLES["boxes"][0], *(["a.png", *(f"{n:,}".replace(",", thousands) for n in box), "cell"] for box in boxes)]
    assert boxes_of(text_table(tmp_path / "b.csv", rows, delimiter)) == boxes


@pytest.mark.parametrize(("delimiter", "last"), [(";", "4.000"), (",", "4")])
def test_three_fixed_decimals_are_no_thousands(folder, delimiter, last):
    rows = [TABLES["boxes"][0], *(["a.png", left, "2.500", "20.120", "21.000", "cell"] for left in ("3.250", last))]
    assert boxes_of(text_table(folder / "b.csv", rows, delimiter)) == [[3.25, 2.5, 20.12, 21], [4, 2.5, 20.12, 21]]


def test_rows_without_a_header_read_alike(folder):
    rows = TABLES["boxes"][1:]
    with_commas = [
        [str(cell).replace(".", ",") if n in range(1, 5) else cell for n, cell in enumerate(r)] for r in rows
    ]
    expected = [row[1:5] for row in rows]
    assert boxes_of(workbook(folder / "b.xlsx", data=rows)) == expected
    assert boxes_of(text_table(folder / "b.csv", with_commas, ";")) == expected


@pytest.mark.parametrize("kind", ["boxes", "labels", "coco"])
def test_names_that_look_alike_are_one_category(folder, kind):
    names = ["red café", "red\xa0café", "red  cafe\u0301\u200b"]
    rows = {
        "boxes": [TABLES["boxes"][0], *([f"{n}.png", 2, 2, 9, 9, name] for n, name in zip("abc", names, strict=True))],
        "labels": [["image", "label"], *([f"{n}.png", name] for n, name in zip("abc", names, strict=True))],
    }
    scenes = {number: [(name, [2, 2, 9, 9])] for number, name in enumerate(names)}
    path = text_table(folder / "t.csv", rows[kind]) if kind in rows else coco(folder, scenes)["path"]
    assert open_dataset("e", "train", Entry(path)).categories == ("red café",)


def test_yolos_class_names_may_lie_beside_the_labels(tmp_path, capsys):
    picture(tmp_path / "images/train/a.png")
    (labels := tmp_path / "labels/train").mkdir(parents=True)
    (labels / "a.txt").write_text("1 0.5 0.5 0.2 0.2\n")
    (labels / "classes.txt").write_text("cat\nred\xa0dog\n")
    assert dump(tmp_path)[0]["objects"][0]["category"] == "red dog"
    (tmp_path / "classes.txt").write_text("red dog\ncat\n")
    assert "list other classes" in refusal(capsys, "dump", tmp_path)


def test_a_code_fence_around_a_table_is_no_row(folder):
    plain = text_table(folder / "plain.csv", TABLES["boxes"])
    (folder / "fenced.csv").write_text(f"```csv\n{plain.read_text()}```\n")
    assert dump(folder / "fenced.csv") == dump(plain)


def test_a_number_that_reads_two_ways_is_refused(folder, capsys):
    rows = [TABLES["boxes"][0], ["a.png", "1,125", 1, 30, 20, "cell"]]
    assert "line 2: 1,125 could be 1125 or 1.125" in refusal(capsys, "dump", text_table(folder / "b.csv", rows))
    assert boxes_of(text_table(folder / "b.csv", rows, ";")) == [[1.125, 1, 30, 20]]
