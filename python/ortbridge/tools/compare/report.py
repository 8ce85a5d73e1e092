"""report.html: one file that needs no other, and starts with the conclusion."""

import base64
from html import escape
from pathlib import Path

from ortbridge.tools import whole_files
from ortbridge.tools.compare.charts import Chart, draw
from ortbridge.tools.compare.results import Results, Table, heading, shown

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c1c1c; background: white;
       max-width: 78rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word }
h1 { font-size: 1.4rem; line-height: 1.3 }
h2 { font-size: 1.1rem; margin-top: 2rem }
.scroll { overflow-x: auto }
table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .55rem; border-bottom: 1px solid #ddd; text-align: right }
th { vertical-align: bottom }
td { white-space: nowrap }
.text { text-align: left }
.status { text-align: left }
.failed .status { color: #b00020; min-width: 16rem; white-space: normal; overflow-wrap: anywhere }
.grid { display: grid; gap: 1rem 2rem; align-items: start;
        grid-template-columns: repeat(auto-fill, minmax(min(100%, var(--least)), 1fr)) }
img { width: 100% }
dl { display: grid; grid-template-columns: auto minmax(0, 1fr); gap: .1rem 1rem; margin: 0 }
dt, .method { color: #555 }
dd { margin: 0 }
"""

_METHOD = (
    "Each measurement ran in its own process. Times are medians, and the line on a bar spans the "
    "quartiles. Peak memory is the kernel's high-water mark above the level before the measured "
    "work. Errors are against eager PyTorch. What fails or answers wrongly is not ranked."
)


def _table(table: Table) -> str:
    columns = table.filled_columns()
    kinds = {c: "text" for c in columns if any(isinstance(r.get(c), str) for r in table.rows)}
    kinds["status"] = "status"

    def cells(tag: str, texts: list[str]) -> str:
        pairs = zip(columns, texts, strict=True)
        return "".join(f'<{tag} class="{kinds.get(c, "")}">{escape(t)}</{tag}>' for c, t in pairs)

    lines = [f"<tr>{cells('th', [heading(column) for column in columns])}</tr>"]
    for row in table.rows:
        kind = "" if row["status"] == "ok" else "failed"
        lines.append(f'<tr class="{kind}">{cells("td", [shown(row.get(c)) for c in columns])}</tr>')
    return (
        f'<h2>{escape(table.title)}</h2><div class="scroll"><table>{"".join(lines)}</table></div>'
    )


def _facts(group: str, facts: dict[str, object]) -> str:
    items = "".join(f"<dt>{escape(k)}</dt><dd>{escape(shown(v))}</dd>" for k, v in facts.items())
    return f"<section><h2>{escape(group.capitalize())}</h2><dl>{items}</dl></section>"


def _image(chart: Chart, path: Path) -> str:
    data = base64.b64encode(path.read_bytes()).decode()
    return f'<img alt="{escape(chart.title)}" src="data:image/png;base64,{data}">'


def write_report(results: Results, charts: list[Chart], folder: Path) -> None:
    """Writes the plots, and the report that holds them."""
    images = [_image(chart, path) for chart in charts if (path := draw(chart, folder))]
    first, *rest = (escape(shown(sentence)) for sentence in results.conclusion)
    page = [
        '<!doctype html><html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>ortbridge {escape(results.command)}</title><style>{_STYLE}</style></head><body>",
        f"<h1>{first}</h1>",
        *(f"<p>{sentence}</p>" for sentence in rest),
        _table(results.contenders),
        f'<p class="method">{_METHOD}</p>',
        f'<div class="grid" style="--least: 30rem">{"".join(images)}</div>',
        *(_table(table) for table in list(results.tables.values())[1:] if table.rows),
        '<div class="grid" style="--least: 17rem">',
        *(_facts(group, facts) for group, facts in results.facts.items()),
        "</div></body></html>\n",
    ]
    whole_files.write_text(folder / "report.html", "\n".join(page))
