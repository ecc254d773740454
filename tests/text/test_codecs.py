import json
import random
from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lit_mm import ModelSpec
from lit_mm.families.chat_format import ChatFormat
from lit_mm.families.spec import tiny_tokenizer
from lit_mm.metrics.boxes import MeanAveragePrecision
from lit_mm.results import Target
from lit_mm.samples import Answer, Object
from lit_mm.text.codecs import CODECS as BY_NAME
from lit_mm.text.codecs import Bins, Box2d, Digits, Group, JsonThousandths, Pixels, Plain, Thousandths
from lit_mm.text.masking import Text
from lit_mm.text.templates import Said

SIZE = (200, 100)
GROUPS = [Group("cat", [(24, 30, 112, 91), (0, 0, 200, 100)]), Group("hot dog", [(100, 50, 150, 75)])]
WRITTEN = [
    (Plain(), "cat [0.120,0.300,0.560,0.910;0.000,0.000,1.000,1.000]\nhot dog [0.500,0.500,0.750,0.750]"),
    (Digits(), "cat [120,300,560,910;000,000,999,999]\nhot dog [500,500,750,750]"),
    (Thousandths(), "<ref>cat</ref><box>(120,300),(560,910)</box><box>(0,0),(1000,1000)</box><ref>hot dog</ref>"),
    (
        Thousandths(known_tokens=["<|box_start|>"]),
        "<|object_ref_start|>cat<|object_ref_end|><|box_start|>(120,300),(560,910)<|box_end|>",
    ),
    (Thousandths("internvl"), "<ref>cat</ref><box>[[120, 300, 560, 910], [0, 0, 1000, 1000]]</box>"),
    (Pixels(), '[{"bbox_2d": [24, 30, 112, 91], "label": "cat"}, {"bbox_2d": [0, 0, 200, 100], "label": "cat"}, '),
    (JsonThousandths(), '[{"bbox_2d": [120, 300, 560, 910], "label": "cat"}, {"bbox_2d": [0, 0, 1000, 1000], '),
    (Box2d(), '[{"box_2d": [300, 120, 910, 560], "label": "cat"}, {"box_2d": [0, 0, 1000, 1000], '),
    (Bins(), "<loc0307><loc0122><loc0931><loc0573> cat ; <loc0000><loc0000><loc1023><loc1023> cat ; "),
    (Bins("florence"), "cat<loc_120><loc_300><loc_560><loc_910><loc_0><loc_0><loc_999><loc_999>hot dog<loc_500>"),
]
CODECS = [codec for codec, _ in WRITTEN]


def text_of(codec, groups):
    return "".join(piece.text for piece in codec.write(groups, SIZE))


@pytest.mark.parametrize(("codec", "start"), WRITTEN)
def test_each_codec_writes_its_familys_form(codec, start):
    assert text_of(codec, GROUPS).startswith(start)


@pytest.mark.parametrize("codec", CODECS, ids=repr)
@given(
    numbers=st.sampled_from([2, 4, 8]),
    labels=st.sampled_from([[""], ["cat"], ["Größe 2", "t-shirt (red)"]]),
    data=st.data(),
)
def test_boxes_points_and_oriented_boxes_come_back(codec, numbers, labels, data):
    shapes = st.lists(st.tuples(*[st.floats(0, 100)] * numbers), min_size=1, max_size=3)
    groups = [Group(label, data.draw(shapes)) for label in labels]
    found, whole = codec.parse(text_of(codec, groups), SIZE, max(numbers, 4))
    assert whole and found == [
        (label, pytest.approx(shape, abs=0.51)) for label, shapes, _ in groups for shape in shapes
    ]


@pytest.mark.parametrize("codec", CODECS, ids=repr)
def test_a_cut_off_answer_keeps_its_whole_boxes(codec):
    text = text_of(codec, GROUPS)
    markers = {Plain: "0.750", Digits: "750", Thousandths: "750", JsonThousandths: "750", Pixels: "150"}
    marker = {**markers, Box2d: "750", Bins: "<loc0768>" if "<loc0" in text else "<loc_750>"}[type(codec)]
    found, whole = codec.parse(text[: text.index(marker)], SIZE)
    assert not whole or isinstance(codec, Bins)
    assert [label for label, shape in found if len(shape) == 4] == ["cat", "cat"]


@pytest.mark.parametrize("codec", CODECS, ids=repr)
@given(
    st.lists(
        st.sampled_from(
            [
                *'[]{}(),;:."\\-\n 1',
                "0.5",
                "9" * 400,
                "<box>",
                "<ref>",
                "</box>",
                "<loc0001>",
                "<loc_5>",
                '"bbox_2d":',
                '"label":',
            ]
        )
    )
)
def test_the_parser_never_raises(codec, pieces):
    assert all(len(shape) in (2, 4, 8) for _, shape in codec.parse("".join(pieces), SIZE)[0])


def test_every_codec_is_among_those_that_are_tested():
    assert {type(codec) for codec in CODECS} == set(BY_NAME.values())


def test_gemma_4s_fenced_answer_is_read_with_y_first():
    text = '```json\n[\n  {"box_2d": [200, 100, 900, 400], "label": "dog"}\n]\n```'
    assert Box2d().parse(text, (640, 480)) == ([("dog", pytest.approx((64, 96, 256, 432)))], True)


@pytest.mark.parametrize("shape", [(24, 30, 112, 91), (24, 30), (24, 30, 112, 30, 112, 91, 24, 91)])
def test_an_answer_in_another_codecs_form_is_read_right_or_is_unparsed(shape):
    for writer, reader in permutations(CODECS, 2):
        if (type(writer), type(reader)) == (Pixels, JsonThousandths):
            continue  # Nothing tells small pixels from thousandths.
        found, parsed = reader.parse(text_of(writer, [Group("cat", [shape])]), SIZE, max(len(shape), 4))
        assert (found, parsed) in (([], False), ([("cat", pytest.approx(shape, abs=0.51))], True)), (writer, reader)


@pytest.mark.parametrize("codec", [Pixels(), JsonThousandths(), Box2d()], ids=repr)
def test_fractions_are_not_taken_for_whole_numbers(codec):
    fractions = text_of(codec, [Group("cat", [(0, 0, 0, 0)])]).replace("0, 0, 0, 0", "0.1, 0.2, 0.5, 0.9")
    assert codec.parse(fractions, SIZE) == ([], False)


NAMES = [
    *("Acer sp.", "Acer sp", "pepper [red]", "pepper", "a;b", "a ; b", "a;", ";", '"big"', '5" nail', "it's", "7"),
    *("[1,2]", "size [2]", "[0.1,0.2,0.3,0.4]", "]x[", "<5 mm", "<ref>", "</ref><box>", "<|box_end|>", "<loc0001>"),
    *("<loc_7>", "a</think>b", "<|im_end|>", "<image>", "two\nlines", " padded ", "猫", "кот", "قط", "back\\slash"),
    *('{"bbox_2d": [1, 2, 3, 4]}', "box_2d:", "label: 'x'", "There is none.", "1,5", "...", "\\u003c"),
]


def read_back(chat_format, pieces, **truth):
    """What is read from the very tokens that would be trained on."""
    tokens = chat_format.encoder()([Said("user", [Text("Find them.")]), Said("assistant", pieces)])
    target = Target("", to_original=tuple(map(tuple, np.eye(3))), input_size=SIZE, **truth)
    return chat_format.read(tokens.ids[tokens.answer_start :].tolist(), target), target


def format_with(codec):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens([*codec.tokens(), "<ref>", "</ref>", "<box>", "</box>"], special_tokens=True)
    return ChatFormat(ModelSpec(tokenizer, "chatml"), codec=codec)


@pytest.mark.parametrize("codec", CODECS, ids=repr)
def test_a_perfect_detector_scores_1_whatever_the_categories_are_called(codec):
    chat_format, metric = format_with(codec), MeanAveragePrecision()
    objects = tuple(Object(name, (number, 10, number + 100, 90)) for number, name in enumerate(NAMES))
    pieces = codec.write([Group(item.category, [item.box]) for item in objects], SIZE)
    said, target = read_back(chat_format, pieces, objects=objects, categories=tuple(NAMES), answers=(Answer("?"),))
    assert said.parsed and [item.category for item in said.objects] == NAMES
    metric.update([said], [target])
    assert float(metric.compute()["map"]) == pytest.approx(1)


@pytest.mark.parametrize("codec", CODECS, ids=repr)
def test_any_name_comes_back_from_any_place_in_an_answer(codec):
    rng, atoms = random.Random(0), [*NAMES, *"[]{}()<>;:,.\"'\\ \n\r\t01-"]
    for _ in range(500):
        names = ["".join(rng.choices(atoms, k=rng.randint(1, 4))) for _ in range(rng.randint(1, 3))]
        found, parsed = codec.parse(text_of(codec, [Group(name, GROUPS[0].shapes) for name in names]), SIZE)
        assert parsed and [label for label, _ in found] == [name for name in names for _ in range(2)]


def test_a_name_is_quoted_only_where_it_would_be_misread():
    for name in ("Acer sp.", "pepper [red]", "a;b", "<5 mm", "猫"):
        assert text_of(Plain(), [Group(name, [(0, 0)])]) == f"{name} [0.000,0.000]"
        assert text_of(Bins(), [Group(name, [(0, 0)])]) == f"<loc0000><loc0000> {name}"
    assert [item["label"] for item in json.loads(text_of(Box2d(), [Group(name, [(0, 0)]) for name in NAMES]))] == NAMES


def test_a_label_names_its_category_whatever_case_and_punctuation_the_model_gives_it():
    text = "Cat: [0.1,0.1,0.5,0.5]\nacer  sp [0.1,0.1,0.5,0.5]\nbird [0.1,0.1,0.5,0.5]"
    said, _ = read_back(format_with(Plain()), [Text(text)], categories=("cat", "Acer sp."))
    assert [item.category for item in said.objects] == ["cat", "Acer sp.", "bird"]


@pytest.mark.parametrize("codec", CODECS, ids=repr)
def test_an_answer_without_a_box_is_unparsed_unless_it_says_that_there_is_none(codec):
    chat_format = format_with(codec)

    def parsed(text, truth, objects=()):
        return read_back(chat_format, [Text(text)], answers=(Answer(truth),), objects=objects)[0].parsed

    cat = (Object("cat", (24, 30, 112, 91)),)
    assert not parsed("I see a cat.", text_of(codec, GROUPS), cat)
    assert not parsed("I see a cat.", "There is none.")
    assert all(parsed(text, text_of(codec, GROUPS), cat) for text in ("There is none.", "```json\n[]\n```"))
    assert parsed("I see a cat.", "A cat on a mat.")


def test_a_key_that_only_ends_in_label_is_not_the_label():
    text = '[{"bbox_2d": [1, 2, 3, 4], "sub_label": "helmet", "label": "rider"}]'
    assert Pixels().parse(text, SIZE) == ([("rider", (1, 2, 3, 4))], True)
