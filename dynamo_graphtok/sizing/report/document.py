"""Render a report's blocks as HTML and Markdown. Blocks hold plain text, which is escaped only here."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path

_NUMERIC = re.compile(r"[^A-Za-z]*(\d[^A-Za-z]*(x|ms|s|GiB)?)?|\d.* or more|tie")


@dataclass(frozen=True)
class Heading:
    text: str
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


@dataclass(frozen=True)
class Figures:
    """Markup from `charts`. Markdown leaves it out, so a table must hold the same numbers."""

    markup: str


@dataclass(frozen=True)
class Facts:
    """Labelled sentences, beside the chart that shows them."""

    items: dict[str, str]
    chart: Figures


@dataclass(frozen=True)
class Fold:
    """Blocks that the page hides under a title until it is clicked."""

    title: str
    blocks: "list[Block]"


Block = Heading | Paragraph | Bullets | Table | Figures | Facts | Fold


def stylesheet() -> str:
    return Path(__file__).with_name("report.css").read_text()


def html(title: str, blocks: Sequence[Block]) -> str:
    body = "\n".join(map(_html, blocks))
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{escape(title)}</title>\n<style>\n{stylesheet()}</style></head>\n"
        f"<body><main><h1>{escape(title)}</h1>\n{body}\n</main></body></html>\n"
    )


def _html(block: Block) -> str:
    match block:
        case Heading(text, basis):
            badge = f' <span class="badge {basis}">{basis}</span>' if basis else ""
            return f"<h2>{escape(text)}{badge}</h2>"
        case Paragraph(text, style):
            return f'<p class="{style}">{escape(text)}</p>'
        case Bullets(items):
            return "<ul>" + "".join(f"<li>{escape(item)}</li>" for item in items) + "</ul>"
        case Table(header, rows):
            classes = [' class="n"' if numeric else "" for numeric in _numeric_columns(block)]

            def line(tag: str, cells: list[str]) -> str:
                pairs = zip(classes, cells, strict=True)
                return (
                    "<tr>" + "".join(f"<{tag}{kind}>{escape(cell)}</{tag}>" for kind, cell in pairs) + "</tr>"
                )

            body = "\n".join(line("td", row) for row in rows)
            table = f"<table><thead>{line('th', header)}</thead><tbody>\n{body}</tbody></table>"
            return f'<div class="scroll" tabindex="0">{table}</div>'
        case Facts(facts, chart):
            listed = "".join(
                f"<dt>{escape(name)}</dt><dd>{escape(text)}</dd>" for name, text in facts.items()
            )
            return f'<div class="answer">{chart.markup}<dl>{listed}</dl></div>'
        case Fold(title, blocks):
            inside = "\n".join(map(_html, blocks))
            return inside and f"<details><summary>{escape(title)}</summary>\n{inside}</details>"
        case Figures(markup):
            return markup


def markdown(title: str, blocks: Sequence[Block]) -> str:
    return "\n\n".join([f"# {_plain(title)}", *filter(None, map(_markdown, blocks))]) + "\n"


def _markdown(block: Block) -> str:
    match block:
        case Heading(text, basis):
            return f"## {_plain(text)}" + (f" ({basis})" if basis else "")
        case Paragraph(text, style):
            return f"**{_plain(text)}**" if style == "lead" else _plain(text)
        case Bullets(items):
            return "\n".join(f"- {_plain(item)}" for item in items)
        case Table(header, rows):
            rule = ["---:" if numeric else "---" for numeric in _numeric_columns(block)]
            lines = [map(_plain, header), rule, *(map(_plain, row) for row in rows)]
            return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
        case Facts(facts):
            return "\n".join(f"- **{_plain(name)}.** {_plain(text)}" for name, text in facts.items())
        case Fold(title, blocks):
            inside = "\n\n".join(filter(None, map(_markdown, blocks)))
            return inside and f"### {_plain(title)}\n\n{inside}"
        case Figures():
            return ""


def _numeric_columns(table: Table) -> list[bool]:
    return [all(_NUMERIC.fullmatch(row[column]) for row in table.rows) for column in range(len(table.header))]


def _plain(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&#~$])", r"\\\1", " ".join(text.split()))
