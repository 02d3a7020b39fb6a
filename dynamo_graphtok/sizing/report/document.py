"""A report's blocks, and their HTML and Markdown. Blocks hold plain text, which is escaped here alone."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path

_NUMERIC = re.compile(r"[^A-Za-z]*(\d[^A-Za-z]*(x|ms|s|GiB)?)?|\d.* or more")


@dataclass(frozen=True)
class Heading:
    text: str
    level: int = 2
    basis: str = ""  # measured or extrapolated


@dataclass(frozen=True)
class Paragraph:
    text: str
    style: str = ""  # "lead" or "note"


@dataclass(frozen=True)
class Bullets:
    items: list[str]


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]
    folded: str = ""  # the title under which the page hides it


@dataclass(frozen=True)
class Figures:
    """Markup from `charts`. Markdown leaves it out, so a table must hold the same numbers."""

    markup: str


Block = Heading | Paragraph | Bullets | Table | Figures


def html(title: str, blocks: Sequence[Block]) -> str:
    style = Path(__file__).with_name("report.css").read_text()
    links = "".join(
        f'<a href="#s{index}">{escape(block.text)}</a>'
        for index, block in enumerate(blocks)
        if isinstance(block, Heading) and block.level == 2
    )
    body = "\n".join(_html(block, f"s{index}") for index, block in enumerate(blocks))
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{escape(title)}</title>\n<style>\n{style}</style></head>\n"
        f"<body><main><h1>{escape(title)}</h1>\n<nav>{links}</nav>\n{body}\n</main></body></html>\n"
    )


def _html(block: Block, anchor: str) -> str:
    match block:
        case Heading(text, level, basis):
            badge = f' <span class="badge {basis}">{basis}</span>' if basis else ""
            return f'<h{level} id="{anchor}">{escape(text)}{badge}</h{level}>'
        case Paragraph(text, style):
            return f'<p class="{style}">{escape(text)}</p>'
        case Bullets(items):
            return "<ul>" + "".join(f"<li>{escape(item)}</li>" for item in items) + "</ul>"
        case Table(header, rows, folded):
            classes = [' class="n"' if numeric else "" for numeric in _numeric_columns(block)]

            def line(tag: str, cells: list[str]) -> str:
                pairs = zip(classes, cells, strict=True)
                return (
                    "<tr>" + "".join(f"<{tag}{kind}>{escape(cell)}</{tag}>" for kind, cell in pairs) + "</tr>"
                )

            body = "\n".join(line("td", row) for row in rows)
            table = f"<table><thead>{line('th', header)}</thead><tbody>\n{body}</tbody></table>"
            table = f'<div class="scroll" tabindex="0">{table}</div>'
            return f"<details><summary>{escape(folded)}</summary>{table}</details>" if folded else table
        case Figures(markup):
            return markup


def markdown(title: str, blocks: Sequence[Block]) -> str:
    return "\n\n".join([f"# {_plain(title)}", *filter(None, map(_markdown, blocks))]) + "\n"


def _markdown(block: Block) -> str:
    match block:
        case Heading(text, level, basis):
            return f"{'#' * level} {_plain(text)}" + (f" ({basis})" if basis else "")
        case Paragraph(text, style):
            return f"**{_plain(text)}**" if style == "lead" else _plain(text)
        case Bullets(items):
            return "\n".join(f"- {_plain(item)}" for item in items)
        case Table(header, rows, folded):
            rule = ["---:" if numeric else "---" for numeric in _numeric_columns(block)]
            lines = [map(_plain, header), rule, *(map(_plain, row) for row in rows)]
            table = "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
            return f"{_plain(folded)}:\n\n{table}" if folded else table
        case Figures():
            return ""


def _numeric_columns(table: Table) -> list[bool]:
    return [all(_NUMERIC.fullmatch(row[column]) for row in table.rows) for column in range(len(table.header))]


def _plain(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&#~$])", r"\\\1", " ".join(text.split()))
