"""A page whose marked blocks are rewritten, and whose other text is kept as it is."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from tilewright.commands import terminal
from tilewright.commands.cli import arguments
from tilewright.commands.cli.arguments import CommandError
from tilewright.commands.table import Cells, Table, escaped, markdown_rows
from tilewright.runtime.timeline import CHART
from tilewright.storage.files import put_in_place, write_whole

_MARK = re.compile(r"^<!-- (figures: .+|end) -->$", re.MULTILINE)
_BEGIN, _END = "figures: ", "end"


class Page:
    """Nothing is written before `save`. Whatever is meant for a block that the page lacks is passed over."""

    def __init__(self, path: Path) -> None:
        self.path, self.named = path, f"--update {str(path)!r}"
        self.rewritten: dict[str, str] = {}
        self._pictures: dict[Path, Callable[[Path], None]] = {}
        try:
            self._text = path.read_text(encoding="utf-8")
        except (OSError, UnicodeError) as error:
            reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
            raise CommandError(f"{self.named} cannot be read ({reason}); name docs/performance.md") from None
        self._spans = self._find_blocks()
        arguments.check_writable("--update", path, None)

    def rows(self, block: str) -> list[Cells]:
        return markdown_rows(self.rewritten.get(block) or self._text[self._spans.get(block, slice(0))])

    def put(self, block: str, *paragraphs: str | Table[Cells]) -> None:
        if block in self._spans:
            self.rewritten[block] = "\n\n".join(
                each if isinstance(each, str) else each.markdown() for each in paragraphs
            )

    def put_row(self, block: str, row: Cells, order: Sequence[str]) -> None:
        """A row is known by its first cell. Those in `order` come first, and all but this one are kept."""
        key = next(iter(row))
        blank = dict.fromkeys(row, "")
        by_key: Mapping[str, Cells] = {each.get(key, ""): {**blank, **each} for each in (*self.rows(block), row)}
        self.put(block, Table.of_rows([by_key[name] for name in dict.fromkeys([*order, *by_key]) if name in by_key]))

    def put_picture(self, block: str, file_name: str, description: str, draw: Callable[[Path], None]) -> None:
        if block in self._spans:
            path = self.path.with_name(file_name)
            is_shown = f"]({file_name})" in self._text[self._spans[block]]  # then it is ours, even if recompressed
            arguments.check_plot(path, f"{self.named}: its chart", None if is_shown else CHART)
            self._pictures[path] = draw
            self.put(block, f"![{description}]({file_name})")

    def save(self) -> None:
        text = self._text
        for block, span in reversed(self._spans.items()):
            if block in self.rewritten:
                text = f"{text[: span.start]}\n\n{self.rewritten[block]}\n\n{text[span.stop :]}"
        # Every picture is drawn before any file is replaced.
        with tempfile.TemporaryDirectory(dir=self.path.parent) as drafts:
            for path, draw in self._pictures.items():
                draw(Path(drafts, path.name))
            write_whole(self.path, text)
            for path in self._pictures:
                put_in_place(Path(drafts, path.name), path)

    def _find_blocks(self) -> dict[str, slice]:
        marks, spans = _MARK.finditer(self._text), {}
        for first in marks:
            block, last = first[1].removeprefix(_BEGIN), next(marks, None)
            if first[1] == _END or last is None or last[1] != _END or block in spans:
                line = self._text.count("\n", 0, first.start()) + 1
                raise CommandError(
                    f"{self.named}, line {line}: {terminal.printable(first[0])} is unpaired or repeated; put each "
                    f"block once between <!-- {_BEGIN}NAME --> and <!-- {_END} -->"
                )
            spans[block] = slice(first.end(), last.start())
        if not spans:
            raise CommandError(f"{self.named} has no line <!-- {_BEGIN}NAME -->; name docs/performance.md")
        return spans


def measured_on(card: str, versions: Mapping[str, str]) -> str:
    torch, triton = (escaped(versions[name]) for name in ("torch", "triton"))
    return f"on one {card_name(card)}, with torch {torch} and Triton {triton}"


def card_name(card: str) -> str:
    """`NVIDIA H100 80GB HBM3` is `H100`."""
    return escaped(re.sub(r"^NVIDIA | \d+GB.*", "", card))
