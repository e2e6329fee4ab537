"""A report that prints in a terminal and in a notebook."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape
from typing import NamedTuple


class Table(NamedTuple):
    """Lines above, a header, rows of text, and notes below. The first column holds names."""

    title: Sequence[str]
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()

    def text(self) -> str:
        """Aligned columns of plain text."""
        widths = [max(map(len, column)) for column in zip(self.header, *self.rows, strict=True)]
        lines = [
            "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
            for name, *cells in (self.header, *self.rows)
        ]
        parts = (self.title, lines, self.notes)
        return "\n\n".join("\n".join(part) for part in parts if part)

    def html(self) -> str:
        """The same as HTML, in which every name stays text."""

        def row(tag: str, cells: Sequence[str]) -> str:
            return "<tr>" + "".join(f"<{tag}>{_literal(c)}</{tag}>" for c in cells) + "</tr>"

        above, below = ("<br>".join(map(_literal, part)) for part in (self.title, self.notes))
        body = "".join(row("td", cells) for cells in self.rows)
        table = f"<table><thead>{row('th', self.header)}</thead><tbody>{body}</tbody></table>"
        return f"<div><p>{above}</p>{table}<p>{below}</p></div>"


def _literal(text: str) -> str:
    # A notebook typesets what stands between two dollar signs, unless an element parts them.
    return escape(text).replace("$", "<span>$</span>")
