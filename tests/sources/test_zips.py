import os
import pickle
import shutil
import struct
import zipfile
import zlib

import numpy as np
import pytest

from lit_mm.errors import BadSample, DataError, LitMMWarning
from lit_mm.sources import storage
from lit_mm.sources.headers import measure
from lit_mm.sources.opening import open_source
from lit_mm.sources.source import Source
from tests.sources.examples import all_examples
from tests.sources.loopback import files_of, serving
from tests.support import assert_same_batches, batches, captions, coco, dump, module, picture, refusal, shard
from tests.warm import warm_starts


def packed(folder, path, top="", method=zipfile.ZIP_DEFLATED, slash="/"):
    with zipfile.ZipFile(path, "w", method) as archive:
        for file in sorted(filter(os.path.isfile, folder.rglob("*"))):
            name = top + file.relative_to(folder).as_posix()
            archive.writestr(name.replace("/", slash), file.read_bytes())
            archive.writestr(f"__MACOSX/{name}", b"litter")
    return path


def read(path, **options):
    """The format, the fingerprint, and each sample's key with the bytes of its images."""
    format, _, index = open_source(Source(str(path), **options))
    samples = [(s.key, [storage.read_bytes(image.path, image.span) for image in s.images]) for s in index]
    assert samples and not index.summary.problems
    return format, index.summary.fingerprint, samples


@pytest.fixture
def pets(tmp_path):
    for seed, name in enumerate(["train/cat/1.png", "train/dög/2.png", "val/cat/3.png"]):
        picture(tmp_path / "pets" / name, seed=seed)
    return tmp_path / "pets"


@pytest.mark.parametrize("top", ["", "pets/"])
@pytest.mark.parametrize("slash", ["/", "\\"])
@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_zip_and_its_parts_read_as_the_unpacked_folder(pets, tmp_path, top, slash, method):
    archive = packed(pets, tmp_path / "x.ZIP", top, method, slash)
    assert read(archive) == read(pets)
    assert read(archive, split="val") == read(pets, split="val")
    assert read(archive / "train") == read(archive / top / "train") == read(pets / "train")
    assert read(archive / "**/cat/*.png") == read(pets / "**/cat/*.png")


@pytest.mark.parametrize("example", all_examples(), ids=str)
def test_every_format_reads_from_a_zip_as_from_its_folder(example, tmp_path):
    folder = example.write(tmp_path / "plain/set")
    archive = packed(folder, tmp_path / "x.zip", "set/")
    assert read(archive, **example.options) == read(folder, **example.options)


def test_the_top_folder_is_no_label(tmp_path):
    picture(tmp_path / "photos/1.png")
    (sample,) = dump(packed(tmp_path / "photos", tmp_path / "x.zip", "photos/"))
    assert sample["key"] == "1" and "captions" not in sample


def test_coco_takes_its_annotations_from_one_zip_and_its_images_from_another(tmp_path):
    entry = coco(tmp_path / "plain", {key: [("cat", [0, 0, 9, 9])] for key in range(3)})
    (tmp_path / "images").mkdir()
    for image in list((tmp_path / "plain").rglob("*.png")):
        shutil.move(image, tmp_path / "images")
    notes = packed(tmp_path / "plain", tmp_path / "notes.zip", "annotations/")
    images = packed(tmp_path / "images", tmp_path / "val2017.zip", "val2017/")
    found = read(notes / "annotations" / os.path.basename(entry["path"]), images=str(images))
    assert found == read(entry["path"], images=str(tmp_path / "images"))


def test_zip64_reads(pets, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(zipfile, "ZIP64_LIMIT", 10)
        archive = packed(pets, tmp_path / "x.zip")
    assert b"PK\x06\x06" in archive.read_bytes() and read(archive) == read(pets)


@pytest.mark.filterwarnings("error::lit_mm.errors.LitMMWarning")
@pytest.mark.parametrize("encoding, field", [("utf-8", False), ("cp437", False), ("latin-1", True)])
def test_names_without_the_utf8_flag_read(tmp_path, encoding, field):
    raw = "dög.txt".encode(encoding)
    member = zipfile.ZipInfo("q" * len(raw))
    if field:
        member.extra = struct.pack("<HHBI", 0x7075, 13, 1, zlib.crc32(raw)) + "dög.txt".encode()
    with zipfile.ZipFile(path := tmp_path / "x.zip", "w") as archive:
        archive.writestr(member, b"woof")
    path.write_bytes(path.read_bytes().replace(b"q" * len(raw), raw))
    if encoding == "cp437":
        with pytest.warns(LitMMWarning, match="code page 437"):
            storage.list_folder(str(path))
    assert storage.read_bytes(f"{path}/dög.txt") == b"woof"


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_large_member_seeks_as_a_file_does_and_its_checksum_holds(tmp_path, method):
    rng = np.random.default_rng(0)
    content = rng.bytes(17 << 20)
    with zipfile.ZipFile(path := tmp_path / "x.zip", "w", method, compresslevel=0) as archive:
        archive.writestr("big", content)
    with storage.open_file(f"{path}/big") as file:
        for offset, length in rng.integers(0, len(content), (6, 2)).tolist():
            file.seek(offset)
            assert file.read(length) == content[offset : offset + length]
    (tmp_path / "y.zip").write_bytes(path.read_bytes().replace(content[9000:9016], bytes(16)))
    with pytest.raises(DataError, match="damaged"), storage.open_file(f"{tmp_path}/y.zip/big") as file:
        while file.read(1 << 20):
            pass


def test_a_tar_shard_in_a_zip_reads(tmp_path):
    shard(tmp_path / "in/a.tar", {"0.png": picture(tmp_path / "0.png").read_bytes(), "0.txt": "a box"})
    assert read(packed(tmp_path / "in", tmp_path / "x.zip")) == read(tmp_path / "in")


def test_a_remote_zip_reads_as_the_folder(pets, tmp_path):
    packed(pets, tmp_path / "x.zip", "pets/")
    with serving(files_of(tmp_path)) as url:
        assert read(f"{url}/x.zip") == read(pets)
    with serving(files_of(tmp_path), ranges=False) as url, pytest.warns(LitMMWarning, match="whole file"):
        assert read(f"{url}/x.zip") == read(pets)


def test_the_directory_is_parsed_once(pets, tmp_path, monkeypatch):
    archive, parsed, real = packed(pets, tmp_path / "x.zip"), [], zipfile.ZipFile
    monkeypatch.setattr(zipfile, "ZipFile", lambda file: parsed.append(file) or real(file))
    assert read(archive) == read(archive) and len(parsed) == 1


def test_a_damaged_member_is_a_bad_sample(pets, tmp_path):
    archive = packed(pets, tmp_path / "x.zip", method=zipfile.ZIP_STORED)
    image = (pets / "val/cat/3.png").read_bytes()
    archive.write_bytes(archive.read_bytes().replace(image, image[:-1] + b"!"))
    *good, bad = pickle.loads(pickle.dumps(open_source(Source(str(archive)))[2]))
    assert [measure(sample).image.size for sample in good] == [(40, 30)] * 2
    with pytest.raises(BadSample, match=r"3\.png is damaged in its zip file"):
        measure(bad)


def test_any_damage_gives_the_same_bytes_or_a_data_error(pets, tmp_path):
    whole, rng = packed(pets, tmp_path / "x.zip").read_bytes(), np.random.default_rng(0)
    images, refused = {file.read_bytes() for file in pets.rglob("*.png")}, 0
    for number in range(400):
        damaged = bytearray(whole)
        damaged[rng.choice([*range(60), *range(-450, 0)])] = rng.integers(256)
        (path := tmp_path / f"{number}.zip").write_bytes(damaged)
        try:
            assert all(storage.read_bytes(file) in {*images, b"litter"} for file in storage.walk(str(path)))
        except DataError:
            refused += 1
    assert refused > 20


def _with_directory_field(content, offset, value):
    at = content.index(b"PK\x01\x02") + offset
    return content[:at] + value + content[at + len(value) :]


@pytest.mark.parametrize(
    "spoil, cause",
    [
        (lambda content: content[:-30], "not a whole zip file"),
        (lambda content: b"", "not a whole zip file"),
        (lambda content: _with_directory_field(content, 8, b"\x01"), "is encrypted"),
        (lambda content: _with_directory_field(content, 10, b"\x09"), "neither stored nor deflated"),
        (lambda content: _with_directory_field(content, 20, b"\0\0\0\x70"), "overlap"),
        (lambda content: _with_directory_field(content, 24, b"\0\0\0\x70"), "decompression bomb"),
        (lambda content: content.replace(b"val/cat", b"../../c"), "points outside"),
        (lambda content: content.replace("dög/2".encode(), b"cat//1"), "two members"),
    ],
)
def test_a_zip_that_cannot_be_read_is_refused_in_one_line(pets, tmp_path, capsys, spoil, cause):
    archive = packed(pets, tmp_path / "x.zip")
    archive.write_bytes(spoil(archive.read_bytes()))
    line = refusal(capsys, "dump", archive)
    assert str(archive) in line and cause in line


def test_a_zip_in_a_datasets_folder_stays_a_file(pets, capsys):
    entry = captions(pets / "set", 2)
    packed(pets / "val", os.path.dirname(entry["path"]) + "/more.zip")
    index = open_source(Source(os.path.dirname(entry["path"])))[2]
    assert len(index) == 2 and index.summary.unused_files == {"more.zip": 1}


def test_a_folder_of_zips_is_refused_with_one_to_name(pets, tmp_path, capsys):
    (tmp_path / "zips").mkdir()
    (tmp_path / "zips/README.md").write_text("Pets.")
    packed(pets / "val", tmp_path / "zips/a.zip")
    line = refusal(capsys, "dump", tmp_path / "zips")
    assert "only zip files (a.zip)" in line and len(dump(line.rpartition(" ")[2])) == 1


@pytest.mark.slow
def test_omniglot_reads_in_place(data):
    for name, size in (("images_background_small1", 2720), ("images_background_small2", 3120)):
        assert len(open_source(Source(f"{data}/omniglot/{name}.zip"))[2]) == size
    sides = [sample["episode"]["side"] for sample in dump(data / "omniglot/all_runs.zip")]
    assert (sides.count("support"), sides.count("query")) == (400, 400)
    assert len(dump(data / "omniglot/all_runs.zip", "--format", "imagefolder")) == 800


@pytest.mark.slow
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_give_the_batches_of_the_unpacked_folder(tmp_path, start):
    folder = tmp_path / "plain"
    captions(folder, 12)
    archive = packed(folder, tmp_path / "x.zip")
    data = module(train={"a": str(archive)}, num_workers=2, multiprocessing_context=start)
    with warm_starts():
        assert_same_batches(batches(data, 5), batches(module(train={"a": str(folder)}), 5))
    data.teardown()
