"""The manual's pages, and their code blocks, links and headings."""

import re
from dataclasses import dataclass
from pathlib import Path

from tests.support import ROOT

PAGES = sorted([*ROOT.glob("README.md"), *ROOT.glob("CONTRIBUTING.md"), *(ROOT / "docs").rglob("*.md")])
NOT_RUN = "*Not run in the tests:"
_FENCE = re.compile(r"^(?P<indent> *)```(?P<info>.*)\n(?P<text>(?:.*\n)*?)(?P=indent)```$", re.MULTILINE)


@dataclass(frozen=True)
class Block:
    language: str
    text: str
    file: str | None
    """Where the reader is to save it: the fence's `title`."""
    before: str
    """The prose since the last block."""
    line: int

    @property
    def is_marked_not_run(self):
        return self.before.strip().rpartition("\n\n")[2].lstrip().startswith(NOT_RUN)

    def commands(self):
        lines = re.sub(r"\\\n\s*", "", self.text).splitlines()
        commands = [line.strip() for line in lines if line.strip() and not line.lstrip().startswith("#")]
        for line in commands:
            unquoted = re.sub(r"'[^']*'|\"[^\"]*\"| #.*", "", line)
            assert not re.search(r"&&|\|\||;", unquoted), "give each command a line of its own, or it is not tested"
        return commands


def name_of(page: Path):
    return page.relative_to(ROOT).as_posix().removeprefix("docs/")


def blocks_of(text):
    blocks, end = [], 0
    for fence in _FENCE.finditer(text):
        title = re.search(r'title="([^"]+)"', fence["info"])
        content = re.sub(f"(?m)^{fence['indent']}", "", fence["text"])
        line = text.count("\n", 0, fence.start()) + 1
        blocks.append(
            Block(fence["info"].partition(" ")[0], content, title and title[1], text[end : fence.start()], line)
        )
        end = fence.end()
    assert not re.search(r"(?m)^[ >]*(```|~~~)", prose_of(text)), "a block that the test cannot read"
    return blocks


def prose_of(text):
    return _FENCE.sub("", text)


def links_of(text):
    prose = re.sub(r"`[^`\n]*`", "`", prose_of(text))
    return [*re.findall(r"\]\(([^)\s]+)", prose), *re.findall(r'<(?:img|a) [^>]*?(?:src|href)="([^"]+)"', prose)]


def anchors_of(text):
    """As GitHub makes them of the headings. The site is set to make the same."""
    anchors = set()
    for heading in re.findall(r"^#+ (.*)", prose_of(text), re.MULTILINE):
        anchor = re.sub(r"[^\w\- ]", "", re.sub(r"\]\([^)]*\)", "", heading).strip().lower()).replace(" ", "-")
        anchors.add(anchor)
    return anchors


def broken_links(page: Path):
    def leads_somewhere(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists():
            return False
        return not anchor or (target.suffix == ".md" and anchor in anchors_of(target.read_text(encoding="utf-8")))

    links = links_of(page.read_text(encoding="utf-8"))
    return [link for link in links if "://" not in link and not leads_somewhere(link)]
