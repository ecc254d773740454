"""What a dataset can make us read. Every server is the test's own, on loopback, and no name is really resolved."""

import ipaddress
import json
import socket
import zipfile
from contextlib import ExitStack
from urllib.parse import urlsplit

import numpy as np
import pytest

from lit_mm.errors import BadSample, DataError
from lit_mm.pipeline.workers import Workers
from lit_mm.runtime.cache import cache_folder
from lit_mm.sources.headers import measure
from lit_mm.sources.opening import open_source, vouch_for
from lit_mm.sources.source import Source
from lit_mm.sources.storage import reach
from tests.sources.loopback import files_of, serving
from tests.support import picture, write_json

CHAT = [{"role": "user", "content": "What is it?"}, {"role": "assistant", "content": "A secret."}]
RECORDS = {
    "image": lambda name: {"image": name, "messages": CHAT},
    "video": lambda name: {"video": name, "messages": CHAT},
    "part": lambda name: {"messages": [{"role": "user", "content": [{"type": "image", "url": name}]}, CHAT[1]]},
    "parallel": lambda name: {
        "image": "a.png",
        "parallels": [name],
        "caption": name,
        "boxes": [[1, 1, 9, 9]],
        "labels": ["cat"],
    },
}
SPELLINGS = [
    "{}/a.png",
    "{}/../private/a.png",
    "file://{}/a.png",
    "local://{}/a.png",
    "simplecache::{}/a.png",
    "simplecache::file://{}/a.png",
    "zip://a.png::{}/a.zip",
    "{}/a.zip/a.png",
]


def samples(path, **options):
    source = Source(str(path), **options)
    index = open_source(source)[2]
    vouch_for(source, index)
    return list(index)


def zipped(path, members):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def only_loopback(host, *arguments, resolve=socket.getaddrinfo, **options):
    """`NAME.test` is this machine, and no other name exists."""
    if host != "127.0.0.1" and not host.endswith(".test"):
        raise socket.gaierror(socket.EAI_NONAME, "no such name")
    return resolve("127.0.0.1", *arguments, **options)


@pytest.fixture(autouse=True)
def made_up_names(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    for name in ("http_proxy", "https_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    monkeypatch.setenv("LIT_MM_RETRY_SECONDS", "0.1")
    reach.named_servers.clear()


@pytest.fixture
def private(tmp_path):
    """A folder of the user's, whose image alone is 12 pixels wide."""
    image = picture(tmp_path / "private/a.png", (12, 12))
    zipped(tmp_path / "private/a.zip", {"a.png": image.read_bytes()})
    return image.parent


@pytest.fixture
def serve():
    """Starts a server, and gives its URL and the paths that it is asked for."""
    with ExitStack() as running:

        def start(answer):
            asked = []
            return running.enter_context(
                serving(lambda method, path: asked.append(path) or answer(method, path))
            ), asked

        yield start


@pytest.fixture(params=["hub", "server"])
def published(request, tmp_path, serve):
    """Gives the path of a stranger's dataset with these files and an a.png: from the Hub, or in a served zip."""

    def publish(files):
        files = {"a.png": picture(tmp_path / "a.png").read_bytes(), **files}
        if request.param == "server":
            zipped(tmp_path / "data.zip", files)
            return f"{serve(files_of(tmp_path))[0]}/data.zip"
        folder = cache_folder("hub") / tmp_path.name
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return folder

    return publish


@pytest.mark.parametrize("kind", RECORDS)
def test_a_strangers_record_cannot_name_a_local_file(published, private, kind):
    picture(private / "b.png")
    names = [spelling.format(private).replace("/a.png", "/b.png") for spelling in SPELLINGS]
    lines = [json.dumps(RECORDS[kind](name)) for name in ["a.png", *names]]
    source = Source(f"{published({'data.jsonl': chr(10).join(lines)})}/data.jsonl")
    index = open_source(source)[2]
    assert len(index) == 1 and len(index.summary.problems) == len(names)
    with pytest.raises(DataError, match=r"sample 2.*private/b\.png is a local file outside.*set `images`"):
        vouch_for(source, index)


def test_a_hub_record_cannot_climb_out_of_its_dataset(private, tmp_path):
    folder = cache_folder("hub") / tmp_path.name
    picture(folder.with_name(f"{folder.name}-other") / "a.png")
    for name in ("../" * 30 + f"{private}/a.png", f"../{folder.name}-other/a.png"):
        with pytest.raises(DataError, match="local file outside"):
            samples(write_json(folder / "data.jsonl", [RECORDS["image"](name)]))


def test_images_opens_its_own_folder_and_no_other(published, private, tmp_path):
    picture(tmp_path / "private-too/b.png")
    (private / "link").symlink_to(picture(tmp_path / "private-too/inner/c.png").parent)
    inside = [f"{private}/a.png", f"file://{private}/a.png", "a.png"]
    outside = [f"{private}-too/b.png", "../private-too/b.png"]
    lines = [json.dumps(RECORDS["image"](name)) for name in [*inside, *outside, f"{private}/link/../b.png"]]
    index = open_source(Source(f"{published({'data.jsonl': chr(10).join(lines)})}/data.jsonl", str(private)))[2]
    assert [measure(index[row]).image.width for row in range(3)] == [12] * 3
    assert len(index.summary.problems) == len(outside)
    with pytest.raises(BadSample, match="missing"):
        measure(index[3])


def test_a_path_from_the_authors_machine_finds_the_datasets_own_file(published, private):
    (sample,) = samples(published({"data.jsonl": json.dumps(RECORDS["image"](f"{private}/a.png"))}))
    assert measure(sample).image.width == 40


def test_a_local_dataset_may_name_any_local_file(private, tmp_path):
    names = [f"{private}/a.png", "../private/a.png", f"file://{private}/a.png", f"{private}/a.zip/a.png"]
    found = samples(write_json(tmp_path / "set/data.jsonl", list(map(RECORDS["image"], names))))
    assert [measure(sample).image.width for sample in found] == [12] * 4


@pytest.mark.parametrize("settings", ["train: {}/images", "path: {}\ntrain: images", "train: list.txt"])
def test_a_strangers_yolo_settings_cannot_name_local_images_and_labels(published, private, settings):
    picture(private / "images/b.png")
    (private / "images/b.txt").write_text("0 0.5 0.5 0.2 0.2")
    files = {"data.yaml": f"names: [cat]\n{settings.format(private)}", "list.txt": f"{private}/images/b.png"}
    path = f"{published(files)}/data.yaml"
    with pytest.raises(DataError, match="local file outside"):
        samples(path)
    assert [item.category for item in samples(path, images=str(private))[0].objects] == ["cat"]


@pytest.mark.parametrize("place", ["gone", "list.txt"])
def test_a_yolo_folder_that_is_within_reach_and_missing_is_named(published, place):
    path = published({"data.yaml": f"names: [cat]\ntrain: {place}", "list.txt": "gone"})
    with pytest.raises(DataError, match="gone does not exist"):
        samples(f"{path}/data.yaml")


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "127.1", "2130706433", "0x7f000001", "a:b@127.0.0.1"])
@pytest.mark.parametrize("form", ["http://{}/a.png", "http://{}/a.zip/a.png", "simplecache::http://{}/a.png"])
def test_no_record_can_spell_a_private_address(serve, private, tmp_path, host, form):
    url, asked = serve(files_of(private))
    path = write_json(tmp_path / "data.jsonl", [RECORDS["image"](form.format(f"{host}:{urlsplit(url).port}"))])
    for _ in ("indexed", "from the cache"):
        with pytest.raises(DataError, match="is not read") as refusal:
            samples(path)
    assert not asked and "a:b@" not in str(refusal.value)


@pytest.mark.parametrize("settings", ["train: {}/a.png", "path: {}\ntrain: images", "train: list.txt"])
def test_yolo_settings_cannot_name_a_private_address(serve, private, tmp_path, settings):
    url, asked = serve(files_of(private))
    (tmp_path / "list.txt").write_text(f"{url}/a.png")
    (tmp_path / "data.yaml").write_text(f"names: [cat]\n{settings.format(url)}")
    with pytest.raises(DataError, match="private address"):
        samples(tmp_path / "data.yaml")
    assert not asked


@pytest.mark.parametrize("host", ["127.0.0.1", "images.test"])
def test_the_entrys_own_server_is_read_by_that_entry(serve, private, tmp_path, host):
    files = files_of(private)
    url, _ = serve(lambda method, path: (403, b"", {}) if path == "/" else files(method, path))
    url = url.replace("127.0.0.1", host)
    records = [RECORDS["image"](f"{url}/a.png")]
    write_json(private / "data.jsonl", records)
    local = write_json(tmp_path / "data.jsonl", records)
    for (sample,) in (samples(local, images=url), samples(f"{url}/data.jsonl")):
        assert measure(sample).image.width == 12
    if host == "127.0.0.1":
        with pytest.raises(DataError, match="private address"):
            samples(local)


class Widths(list):
    """Of these samples' images, as a worker finds them."""

    def __getitem__(self, number):
        socket.getaddrinfo = only_loopback
        return measure(super().__getitem__(number)).image.width


@pytest.mark.slow
def test_a_spawned_worker_knows_the_entrys_own_server(serve, private, tmp_path):
    url = serve(files_of(private))[0].replace("127.0.0.1", "images.test")
    found = samples(write_json(tmp_path / "data.jsonl", [RECORDS["image"](f"{url}/a.png")]), images=url)
    assert list(Workers(1, start_method="spawn").run(Widths(found))) == [12]


def test_a_name_that_resolves_to_a_private_address_is_not_fetched(serve, private, tmp_path):
    url, asked = serve(files_of(private))
    name = f"{url}/a.png".replace("127.0.0.1", "images.test")
    (sample,) = samples(write_json(tmp_path / "data.jsonl", [RECORDS["image"](name)]))
    with pytest.raises(BadSample, match=r"leads to images\.test:\d+, a private address"):
        measure(sample)
    assert not asked


@pytest.mark.parametrize("host", ["127.0.0.1", "2130706433", "images.test"])
def test_a_redirect_may_not_leave_for_a_private_address(serve, private, tmp_path, host):
    hidden, asked = serve(files_of(private))
    moves = {"/away.png": f"{hidden}/a.png".replace("127.0.0.1", host), "/near.png": "/a.png"}
    picture(tmp_path / "a.png")
    own = files_of(tmp_path)
    url, _ = serve(lambda method, path: (302, b"", {"Location": moves[path]}) if path in moves else own(method, path))
    write_json(tmp_path / "data.jsonl", [RECORDS["image"](url + path) for path in moves])
    away, near = samples(f"{url}/data.jsonl")
    with pytest.raises(BadSample, match="a private address"):
        measure(away)
    assert measure(near).image.width == 40 and not asked


def test_the_users_proxy_is_used_for_public_hosts_alone(serve, private, tmp_path, monkeypatch):
    files = files_of(private)
    moved = 302, b"", {"Location": "http://images.test/hidden.png"}
    proxy, asked = serve(lambda method, path: moved if path == "/away.png" else files(method, path))
    monkeypatch.setenv("http_proxy", proxy.replace("127.0.0.1", "proxy.test"))
    names = "http://photos.example/a.png", "http://photos.example/away.png", "http://images.test/hidden.png"
    public, *others = samples(write_json(tmp_path / "data.jsonl", list(map(RECORDS["image"], names))))
    assert measure(public).image.width == 12
    for sample in others:
        with pytest.raises(BadSample, match="a private address"):
            measure(sample)
    assert set(asked) == {"/a.png", "/away.png"}


PRIVATE = """10.1.2.3 172.16.0.1 192.168.1.1 127.0.0.2 169.254.1.1 100.64.0.1 0.0.0.0 0 224.0.0.1 0300.0250.1.1 10.1
localhost LOCALHOST. a.localhost :: ::1 fe80::1 fe80::1%eth0 fd00::1 fec0::1 ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::a00:1
2002:a00:1::"""
PUBLIC = "8.8.8.8 172.32.0.1 134744072 example.org 10.example.org localhost.org 2606:4700::1 64:ff9b::808:808"


def test_addresses_are_classed_by_their_spelling():
    assert [host for host in PRIVATE.split() if not reach.is_private(host)] == []
    assert [host for host in PUBLIC.split() if reach.is_private(host)] == []


def test_every_spelling_of_an_address_is_classed_alike():
    rng = np.random.default_rng(0)
    for first, is_private in {10: True, 127: True, 8: False, 151: False}.items():
        for rest in rng.integers(2**24, size=50).tolist():
            number = first << 24 | rest
            dotted = str(ipaddress.IPv4Address(number))
            octal = ".".join(f"0{int(part):o}" for part in dotted.split("."))
            spellings = dotted, f"{dotted}.", octal, str(number), hex(number), f"{first}.{rest}", f"::ffff:{dotted}"
            assert {reach.is_private(host) for host in spellings} == {is_private}, dotted
