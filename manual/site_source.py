"""Copy docs/ to build/docs/, from which the site is built: python -m manual.site_source

A file outside docs/ that the manual links to, such as an example, gets a page there. So one relative link serves both
the site and a reader of the plain Markdown.
"""

import os
import re
import shutil
from pathlib import Path

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
_LINK = re.compile(r"(?<=\]\()(?!\w+://)[^)#\s]+")
_NOT_SEARCHED = "---\nsearch: {exclude: true}\nhide: [navigation]\n---\n"


def _place(file: Path) -> Path:
    """Of the page that shows it. A name that starts with a dot would be left out of the site."""
    if file.is_relative_to(DOCS) and file.is_file():
        return file.relative_to(DOCS)
    return Path("/".join(["source", *(part.lstrip(".") for part in file.relative_to(ROOT).parts)]) + ".md")


def _markdown(file: Path) -> str:
    title = f"# {file.relative_to(ROOT).as_posix()}\n\n".replace("_", r"\_")
    if file.is_dir():
        items = sorted(item for item in file.iterdir() if not item.name.startswith((".", "__")))
        return title + "".join(f"- [`{item.name}`]({file.name}/{item.name})\n" for item in items)
    text = file.read_text(encoding="utf-8")
    return text if file.suffix == ".md" else f"{title}`````{file.suffix[1:] or 'text'}\n{text.rstrip()}\n`````\n"


def _page(file: Path) -> tuple[str, list[Path]]:
    """Its text with the links of the site, and the files that they lead to."""
    targets = []

    def on_the_site(link: re.Match[str]) -> str:
        target = Path(os.path.normpath(file.parent / link[0]))
        if not (target.exists() and target.is_relative_to(ROOT)):
            return link[0]  # The build reports it.
        targets.append(target)
        return Path(os.path.relpath(_place(target), _place(file).parent)).as_posix()

    text = _markdown(file)
    if file.is_dir() or file.suffix == ".md":
        text = _LINK.sub(on_the_site, text)
    return text if file.is_relative_to(DOCS) else _NOT_SEARCHED + text, targets


def write_site_source(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(DOCS, folder)
    waiting = list(DOCS.rglob("*.md"))
    while waiting:
        text, targets = _page(file := waiting.pop())
        (page := folder / _place(file)).parent.mkdir(parents=True, exist_ok=True)
        page.write_text(text, encoding="utf-8")
        waiting += [target for target in targets if not (folder / _place(target)).exists()]


if __name__ == "__main__":
    write_site_source(ROOT / "build" / "docs")
