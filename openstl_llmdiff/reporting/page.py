"""A report's folder: report.md, the tables and figures that it links, and nobody else's files."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from openstl_llmdiff.core.errors import ConfigError
from openstl_llmdiff.core.files import file_hash, refuse_foreign, replacing
from openstl_llmdiff.reporting.formats import Table, markdown_text

PAGE_NAME = "report.md"

# A page ends in a comment that lists its files with their hashes. By it, the next report knows them.
_LIST_START = "<!-- Written by llmdiff report:"
_LISTED_FILE = re.compile(r"^([0-9a-f]{64})  (\w+\.\w+)$", re.MULTILINE)
# A page of 0.2.0 has no list. Its files are those of these names that it links, each table with a .md.
_UNLISTED_START = "# Test report\n\nScored on "
_UNLISTED_LINK = re.compile(
    r"\]\(((?:table[23]|(?:source_)?differences|products|ensembles|detection|thresholds|sources|runs)"
    r"\.(?:csv|tex)|(?:figure[67]|leads|reliability|ranks|spectrum)\.png)\)"
)


class Page:
    """A report that is being written, in a folder of drafts. `writing_page` makes one."""

    def __init__(self, drafts: Path, heading: str, scope: str) -> None:
        self._drafts = drafts
        self._scope = scope
        self._paragraphs = [f"# {heading}", markdown_text(scope)]

    def add_text(self, text: str) -> None:
        """Add a paragraph of plain text."""
        self._paragraphs.append(markdown_text(text))

    def add_table(self, stem: str, table: Table) -> None:
        """Add a table, which also becomes the files `stem` .md, .csv and .tex."""
        on_its_own = replace(table, caption=f"{table.caption} {self._scope}")
        for suffix, text in {"md": table.markdown(), "csv": table.csv(), "tex": on_its_own.latex()}.items():
            (self._drafts / f"{stem}.{suffix}").write_text(text, encoding="utf-8")
        caption = f"{markdown_text(table.caption)} ([CSV]({stem}.csv), [LaTeX]({stem}.tex))"
        self._paragraphs += [f"## {table.title}", caption, table.markdown().rstrip()]

    def add_figure(self, stem: str, title: str, caption: str) -> Path:
        """Add a figure, and return the path at which to draw it."""
        self._paragraphs += [f"## {title}", markdown_text(caption), f"![{title}]({stem}.png)"]
        return self._drafts / f"{stem}.png"

    def markdown(self) -> str:
        """Return the page's text."""
        listed = [f"{file_hash(draft)}  {draft.name}" for draft in sorted(self._drafts.iterdir())]
        comment = "\n".join([_LIST_START, *listed, "-->"])
        return "\n\n".join([*self._paragraphs, comment]) + "\n"


@contextmanager
def writing_page(folder: Path, heading: str, scope: str) -> Iterator[Page]:
    """Yield a page to fill. Once it is complete, it takes the place of any earlier report in `folder`.

    Args:
        folder: Where the page and its files go.
        heading: The page's title.
        scope: What was scored. It opens the page, and ends each LaTeX caption.

    Raises:
        ConfigError: `folder` is a file, or has a file by one of the report's names that no report wrote or
            that was changed since. Nothing is written then.
    """
    if folder.exists() and not folder.is_dir():
        raise ConfigError(f"{folder} is a file; name a folder for the report.")
    with TemporaryDirectory() as scratch:
        drafts = Path(scratch)
        page = Page(drafts, heading, scope)
        yield page
        (drafts / PAGE_NAME).write_text(page.markdown(), encoding="utf-8")
        _publish(drafts, folder)


def _publish(drafts: Path, folder: Path) -> None:
    earlier = _earlier_files(folder)
    targets = {folder / draft.name: draft for draft in sorted(drafts.iterdir())}
    for target in targets:
        refuse_foreign(target, earlier.__contains__)
    # In this order, the page that is in the folder lists its files wherever an interruption falls.
    page = folder / PAGE_NAME
    for old_file in earlier - {page}:
        old_file.unlink()
    for target in sorted(targets, key=lambda target: target != page):
        with replacing(target) as draft:
            shutil.copyfile(targets[target], draft)


def _earlier_files(folder: Path) -> set[Path]:
    """The page of the report that is in `folder`, if any, and those of its files that are unchanged."""
    page = folder / PAGE_NAME
    text = page.read_text(encoding="utf-8", errors="replace") if page.is_file() else ""
    if _LIST_START in text:
        hashes = {folder / name: digest for digest, name in _LISTED_FILE.findall(text)}
        return {page, *(path for path in hashes if path.is_file() and file_hash(path) == hashes[path])}
    if text.startswith(_UNLISTED_START):
        linked = {folder / name for name in _UNLISTED_LINK.findall(text)}
        as_markdown = {path.with_suffix(".md") for path in linked if path.suffix == ".csv"}
        return {page, *filter(Path.is_file, linked | as_markdown)}
    return set()
