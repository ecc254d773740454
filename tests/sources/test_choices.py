"""Multiple-choice records, however they are written."""

import base64
import re
import warnings
from pathlib import Path

import pytest
import yaml

from lit_mm.errors import DataError
from lit_mm.sources.opening import open_source, vouch_for
from lit_mm.sources.source import Source
from tests.sources.examples import encoded
from tests.support import picture, shard

COLOURS = ["green", "blue", "red"]
DIGITS = ["1", "2", "3"]


def read(path, chosen=False, **options):
    source = Source(path, **options)
    index = open_source(source)[2]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        vouch_for(source, index, chosen=chosen)
    return list(index)


@pytest.fixture
def written(tmp_path):
    def write(*rows, name="rows.jsonl"):
        picture(tmp_path / "a.png")
        content = rows[0] if name.endswith("sv") else [{"image": "a.png", "question": "Which?", **row} for row in rows]
        (tmp_path / name).write_bytes(encoded(name, content))
        return tmp_path / name

    return write


def advice(path):
    """The settings that the refusal of a file offers."""
    with pytest.raises(DataError) as refusal:
        read(path)
    return [yaml.safe_load(text) for text in re.findall(r"`((?:columns|ignore): [^`]*)`", str(refusal.value))]


@pytest.mark.parametrize(
    "options",
    [
        *({name: COLOURS} for name in ("choices", "options", "candidates", "endings")),
        {"options": str(COLOURS)},
        {"options": ["A. green", "B. blue", "C. red"]},
        {"options": ["(A) green", "(B) blue", "(C) red"]},
        {"options": "A) green\nB) blue\nC) red"},
        {"options": {"B": "blue", "A": "green", "C": "red", "D": None}},
        {"choices": {"text": COLOURS, "label": ["A", "B", "C"]}},
        {"choices": [{"label": letter, "text": text} for letter, text in zip("ABC", COLOURS, strict=True)]},
        *(
            dict(zip(names.split(), [*COLOURS, ""], strict=False))
            for names in ("A B C D", "option_a option_b option_c", "opa opb opc", "option1 option2 option3", "a0 a1 a2")
        ),
    ],
    ids=str,
)
def test_each_way_to_write_options_gives_the_same_sample(written, options):
    (sample,) = read(written({**options, "answer": "B"}))
    assert (list(sample.options), sample.correct, sample.answers[0].text) == (COLOURS, (1,), "B")


@pytest.mark.parametrize(
    ("answer", "correct"),
    [
        *(({"answer": value}, (1,)) for value in (1, "b", "(B)", "B.", "B. blue", "Blue", ["B"], [0, 1, 0])),
        *(({name: 1}, (1,)) for name in ("answer_idx", "correct_choice_idx", "label")),
        *(({"answer": value}, (0, 2)) for value in ("AC", "A, C", "A and C", [0, 2], ["green", "red"])),
        *(({"answer": value}, (2, 0, 1)) for value in ("C, A, B", "CAB", [2, 0, 1], ["red", "green", "blue"])),
        *(({"answer": value}, ()) for value in (None, "?", -1)),
        ({"answer": "blue", "answer_idx": 2}, (1,)),
        ({"answer": "B", "label": "colours"}, (1,)),
    ],
    ids=str,
)
def test_each_way_to_write_an_answer_is_understood(written, answer, correct):
    assert read(written({"choices": COLOURS, **answer}))[0].correct == correct


@pytest.mark.parametrize(
    ("options", "answers", "correct"),
    [
        ([COLOURS] * 2, [1, 0], [1, 0]),
        ([COLOURS] * 2, [1, 3], [0, 2]),
        ([COLOURS] * 2, ["1", "0"], [1, 0]),
        ([DIGITS], [2], [2]),
        ([DIGITS], ["2"], [1]),
        ([DIGITS, COLOURS], ["2", "0"], [2, 0]),
        ([[3, 1, 2], [7, 8, 9]], [1, 8], [1, 1]),
        ([["B", "A"], COLOURS], ["A", "C"], [0, 2]),
        ([["B", "A"], COLOURS], ["A", "red"], [1, 2]),
    ],
    ids=str,
)
def test_the_type_or_the_whole_file_says_what_an_answer_means(written, options, answers, correct):
    rows = [{"choices": texts, "answer": answer} for texts, answer in zip(options, answers, strict=True)]
    assert [sample.correct for sample in read(written(*rows))] == [(index,) for index in correct]


def test_an_answer_in_doubt_is_refused_and_each_advice_gives_its_reading(written):
    path = written("image,question,A,B,C,answer\na.png,Which?,2,3,1,2\n", name="rows.csv")
    assert [read(path, **setting)[0].correct for setting in advice(path)] == [(2,), (1,), (0,)]
    path = written({"choices": ["B", "A"], "answer": "A"})
    assert [read(path, **setting)[0].correct for setting in advice(path)] == [(0,), (1,)]
    path = written(*[{"choices": COLOURS, "answer": 1}] * 30, name="many.jsonl")
    assert [read(path, **setting)[0].correct for setting in advice(path)] == [(1,), (0,)]


def test_a_few_indexes_count_from_0_with_a_warning_whose_advice_works(written):
    source = Source(path := written({"choices": COLOURS, "answer": 1}))
    with pytest.warns(match="count from 0.*`columns: {index_from_1: answer}`"):
        vouch_for(source, open_source(source)[2])
    assert read(path, columns={"index_from_1": "answer"})[0].correct == (0,)


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([{"answer": 0}, {"answer": 3}], "line 2.*past the last option"),
        ([{"answer": "red", "answer_idx": 0}], "different options"),
        ([{"answer": "D"}], "not a letter, an index or the text"),
        ([{"answer": ["C", "C", "B"]}], "not a letter, an index or the text"),
        ([{"answer": "A", "choices": ["x", "", "z"]}], "option 2 is empty"),
        ([{"answer": "A", "image": None, "image_1": None, "image_2": "a.png"}], "image_1 is empty"),
    ],
)
def test_a_record_at_odds_with_itself_or_its_file_is_refused(written, rows, cause):
    with pytest.raises(DataError, match=cause):
        read(written(*({"choices": COLOURS, **row} for row in rows)))


@pytest.mark.parametrize("options", [{"choices": COLOURS}, {"choices": "x|y"}, {"A": "x", "B": "y"}], ids=str)
def test_ignoring_the_options_as_advised_gives_an_open_question(written, options):
    (setting,) = advice(path := written({**options, "answer": "pink"}))
    (sample,) = read(path, **setting)
    assert (sample.options, sample.answers[0].text) == ((), "pink")


def test_an_image_or_video_that_is_not_read_does_not_make_a_text_question(written):
    row = {"image": None, "choices": COLOURS, "answer": "A"}
    path = written({**row, "figure": "a.png"})
    assert [len(read(path, **setting)[0].images) for setting in advice(path)] == [1, 0]
    path = written({**row, "video": "a.mp4"}, name="video.jsonl")
    assert [len(read(path, **setting)[0].images) for setting in advice(path)] == [0]


def test_a_table_may_hold_open_questions_text_questions_and_base64_images(written, tmp_path):
    image = picture(tmp_path / "b.png").read_bytes()
    text = f"question\tA\tB\tanswer\timage\nWhich?\tx\ty\tB\t\nWhat?\t\t\tB\t{base64.b64encode(image).decode()}\n"
    choice, opened = read(written(text, name="rows.tsv"))
    assert (choice.images, choice.correct) == ((), (1,))
    assert (opened.options, opened.answers[0].text, opened.image.span[1]) == ((), "B", len(image))


def test_a_shard_holds_choices_too(tmp_path):
    record = '{"question": "Which?", "choices": ["x", "y"], "answer": "y"}'
    path = shard(tmp_path / "a.tar", {"0.png": picture(tmp_path / "a.png").read_bytes(), "0.json": record})
    assert read(path)[0].correct == (1,)


def test_columns_name_the_options_and_the_hint(written):
    path = written({"picks": COLOURS, "clue": "Sky.", "right": "B"})
    (sample,) = read(path, columns={"options": "picks", "hint": "clue", "answer": "right"})
    assert (list(sample.options), sample.hint, sample.correct) == (COLOURS, "Sky.", (1,))


def test_numbered_columns_of_images_follow_their_tags_into_the_options(tmp_path):
    images = [picture(tmp_path / f"{n}.png", (40 + 9 * n, 30), n).read_bytes() for n in range(3)]
    columns = {f"image_{n}": {"bytes": image, "path": None} for n, image in enumerate(images, 1)}
    row = {"question": "Which is <image 3>?", "options": "['<image 1>', '<image 2>']", "answer": "B", "image_4": None}
    (tmp_path / "rows.parquet").write_bytes(encoded("rows.parquet", [{**row, **columns}]))
    (sample,) = read(tmp_path / "rows.parquet")
    assert (sample.question, sample.options, sample.correct) == ("Which is <image>?", ("<image>", "<image>"), (1,))
    assert [image.span[1] for image in sample.images] == [len(images[n]) for n in (2, 0, 1)]


def read_as_named(path, warning):
    """The samples of an entry that names its format or task."""
    source = Source(path)
    index = open_source(source, "vqa")[2]
    with pytest.warns() as caught:
        vouch_for(source, index, chosen=True)
    assert any(warning in str(item.message) for item in caught)
    return list(index)


def labels(sample):
    return list(sample.options), [answer.text for answer in sample.answers]


@pytest.mark.parametrize(
    "text",
    [
        '{"image": "a.png", "question": "What?", "answer": "dog"}\n{"question": "What?", "answer": "cat"}\n',
        '{"image": "a.png", "question": "What?", "answer": "dog"}\n{"image": null, "question": "So?", "answer": "a"}\n',
        '{"image_1": "a.png", "question": "What?", "answer": "b"}\n{"image_1": "", "question": "So?", "answer": "a"}\n',
        "image,question,answer\na.png,What?,dog\n,What is shown?,cat\n",
    ],
)
def test_a_plain_question_that_lacks_its_image_is_refused(tmp_path, text):
    picture(tmp_path / "a.png")
    (path := tmp_path / ("rows.jsonl" if text[0] == "{" else "rows.csv")).write_text(text)
    with pytest.raises(DataError, match=r"(line|row) [23]: the question has no image"):
        read(path, chosen=True)


def test_an_open_question_without_an_image_among_choices_is_counted(written):
    path = written({"choices": COLOURS, "answer": "A"}, {"image": None, "answer": "pink"})
    assert [len(sample.images) for sample in read_as_named(path, "open questions without an image")] == [1, 0]


@pytest.mark.parametrize("field", [{"img_id": "b"}, {"imageID2": None, "photo": "b"}, {"picture_id": 7}], ids=str)
def test_an_image_is_told_by_its_fields_name_and_the_advice_reads_it(written, tmp_path, field):
    picture(tmp_path / "b.jpg"), picture(tmp_path / "000000000007.jpg")
    path = written({"image": None, "choices": COLOURS, "answer": "A", "num_images": 1, "image_width": 4, **field})
    found = [[Path(image.path).exists() for image in read(path, **setting)[0].images] for setting in advice(path)]
    assert found == [[True], []]


def test_an_address_without_an_ending_is_not_passed_over(written):
    path = written({"image": None, "choices": COLOURS, "answer": "A", "image_url": "http://127.0.0.1/x?id=3"})
    assert advice(path) == [{"columns": {"image": "image_url"}}, {"ignore": ["image_url"]}]


@pytest.mark.parametrize("answer", ["B", "(B)", 1])
@pytest.mark.parametrize("options", [COLOURS, str(COLOURS), dict(zip("ABC", COLOURS, strict=True))], ids=str)
def test_a_letter_or_index_beside_an_unknown_list_is_refused_and_each_advice_works(written, options, answer):
    path = written({"alternatives": options, "answer": answer})
    opened = ([], [str(answer)])
    assert [labels(read(path, **setting)[0]) for setting in advice(path)] == [(COLOURS, ["B"]), opened]
    assert labels(read_as_named(path, "without alternatives")[0]) == opened


@pytest.mark.parametrize(
    ("row", "answers"),
    [
        ({"alt_1": "x", "alt_2": "y", "answer": "B"}, ["B"]),
        ({"answers": [{"text": "x", "correct": False}, {"text": "y", "correct": True}]}, ["x", "y"]),
    ],
)
def test_options_in_a_form_that_is_not_read_are_refused_until_ignored(written, row, answers):
    (setting,) = advice(path := written(row))
    assert labels(read(path, **setting)[0]) == ([], answers)


@pytest.mark.parametrize("picker", [{"correct_answer": "blue"}, {"label": 1}, {"answer": "B"}], ids=str)
def test_answers_of_which_a_field_picks_one_are_refused_and_each_advice_works(written, picker):
    path = written({"answers": COLOURS, **picker})
    assert [labels(read(path, **setting)[0]) for setting in advice(path)] == [(COLOURS, ["B"]), ([], COLOURS)]
    assert labels(read_as_named(path, "may say which is right")[0]) == ([], COLOURS)


def test_the_best_of_several_right_answers_does_not_make_them_options(written):
    assert labels(read(written({"answers": ["red", "crimson"], "answer": "red"}))[0]) == ([], ["red", "crimson"])


@pytest.mark.parametrize(
    "rows",
    [
        [{"question": "How many?", "answer": "2", "things": ["cat", "dog"]}],
        [{"question": "Which? A. x B. y", "answer": "B", "tags": ["cat", "dog"]}],
        [{"answer": "1", "size": [40, 30]}],
        [{"answer": answer, "tokens": ["exit", "gate"]} for answer in ("B", "exit", "north")],
    ],
)
def test_a_short_answer_beside_a_list_of_something_else_stays_as_it_is(written, rows):
    assert [labels(sample) for sample in read(written(*rows))] == [([], [row["answer"]]) for row in rows]


@pytest.mark.parametrize(
    "rows",
    [
        [{"candidates": ["cat", "cow"], "answer": "dog"}],
        [{"options": {"temperature": 0}, "answer": "dog"}],
        [{"a": 2, "b": 3, "answer": "2"}],
        [{"a": a, "b": 7, "answer": str(a + 7)} for a in (0, 4, 5)],
    ],
)
def test_naming_the_format_or_task_lifts_the_refusal_of_fields_taken_for_options(written, rows):
    with pytest.raises(DataError):
        read(path := written(*rows))
    samples = read_as_named(path, "questions are read without")
    assert [labels(sample) for sample in samples] == [([], [row["answer"]]) for row in rows]


def test_a_bad_answer_stays_refused_where_the_options_are_no_guess(written):
    good, bad = {"choices": COLOURS, "answer": "A"}, {"choices": COLOURS, "answer": "D"}
    with pytest.raises(DataError, match="not a letter"):
        read(written(bad), chosen=True, columns={"options": "choices"})
    with pytest.raises(DataError, match=r"line 201.*not a letter"):
        read(written(*[good] * 200, bad, name="many.jsonl"))


def test_peoples_votes_beside_choices_stay_weighted_answers(written):
    votes = (["red", "red", "blue"], ["red", "blue"], ["red", "red"])
    path = written(*({"choices": COLOURS, "answers": answers} for answers in votes))
    for samples in (read(path), read(path, ignore=["choices"]), read_as_named(path, "`ignore: [choices]`")):
        assert not any(sample.options for sample in samples)
        weights = [{answer.text: answer.weight for answer in sample.answers} for sample in samples]
        assert weights == [{"red": 2 / 3, "blue": 1 / 3}, {"red": 0.5, "blue": 0.5}, {"red": 1}]


def test_options_that_name_image_files_are_those_images(written, tmp_path):
    picture(tmp_path / "b.png")
    (sample,) = read(written({"choices": ["a.png", "b.png", "neither"], "answer": "b.png"}))
    assert (sample.question, sample.options) == ("<image>Which?", ("<image>", "<image>", "neither"))
    assert ([Path(image.path).name for image in sample.images], sample.correct) == (["a.png", "a.png", "b.png"], (1,))


def test_file_names_that_are_not_found_are_refused_and_keep_their_letters(written, tmp_path):
    path = written({"choices": ["a.png", "b.png"], "answer": "B"})
    with pytest.raises(DataError, match=r"'b.png' is not found. Set `images`.*`task: vqa`"):
        read(path)
    assert read_as_named(path, "read as text")[0].options == ("a.png", "b.png")
    picture(tmp_path / "other/a.png"), picture(tmp_path / "other/b.png")
    assert len(read(path, images=tmp_path / "other")[0].images) == 3
    assert read(written({"choices": ["a.txt", "b.txt"], "answer": "B"}, name="t.jsonl"))[0].options[0] == "a.txt"


def test_a_gap_that_pandas_wrote_as_nan_is_no_option_and_no_hint(written):
    (sample,) = read(written("image,question,hint,A,B,C,D,answer\na.png,Q,nan,x,NaN,nan,nan,B\n", name="rows.csv"))
    assert (sample.options, sample.hint) == (("x", "NaN"), "")
