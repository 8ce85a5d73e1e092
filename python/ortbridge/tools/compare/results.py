"""The results of a comparison, and the files that hold their data."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas

from ortbridge.tools import whole_files
from ortbridge.tools.messages import printable

# Raised when a column is renamed or removed, or changes its meaning. New columns do not raise it.
FORMAT_VERSION = 1

Row = dict[str, Any]

HEADINGS = {
    "name": "contender",
    "rank": "rank",
    "export_s": "export (s)",
    "export_peak_mb": "export peak (MB)",
    "export_gpu_peak_mb": "export GPU peak (MB)",
    "file_mb": "file (MB)",
    "nodes_run": "nodes run",
    "load_s": "load (s)",
    "first_run_ms": "first run (ms)",
    "run_ms": "run (ms)",
    "run_p25_ms": "lower quartile",
    "run_p75_ms": "upper quartile",
    "run_peak_mb": "run peak (MB)",
    "run_gpu_peak_mb": "run GPU peak (MB)",
    "compile_s": "compile (s)",
    "compile_peak_mb": "compile peak (MB)",
    "compile_gpu_peak_mb": "compile GPU peak (MB)",
    "step_ms": "step (ms)",
    "step_p25_ms": "lower quartile",
    "step_p75_ms": "upper quartile",
    "step_peak_mb": "step peak (MB)",
    "step_gpu_peak_mb": "step GPU peak (MB)",
    "max_abs_error": "max error",
    "max_grad_error": "max gradient error",
}


def heading(column: str) -> str:
    return HEADINGS.get(column, column)


def shown(value: Any) -> str:
    """A cell for people to read: three significant digits."""
    if value is None:
        return ""
    if not isinstance(value, float):
        return printable(str(value))
    if value == 0 or not math.isfinite(value):
        return f"{value:g}"
    if not 1e-3 <= abs(value) < 1e7:
        return f"{value:.1e}"
    return f"{value:.{max(0, 2 - math.floor(math.log10(abs(value))))}f}"


@dataclass
class Table:
    title: str
    columns: list[str]
    rows: list[Row] = field(default_factory=list)

    def filled_columns(self) -> list[str]:
        return [c for c in self.columns if any(row.get(c) is not None for row in self.rows)]


@dataclass
class Results:
    command: str
    # "results" has a row a contender, and comes first.
    tables: dict[str, Table]
    facts: dict[str, dict[str, Any]] = field(default_factory=dict)
    conclusion: list[str] = field(default_factory=list)

    @property
    def contenders(self) -> Table:
        return self.tables["results"]


def rank(rows: list[Row], column: str) -> list[Row]:
    """Numbers the rows that gave the right answer, and returns them, fastest first."""
    ranked = sorted((row for row in rows if row["status"] == "ok"), key=lambda row: row[column])
    for place, row in enumerate(ranked, start=1):
        row["rank"] = place
    return ranked


def _frame(table: Table) -> pandas.DataFrame:
    cells = [[row.get(column) for column in table.columns] for row in table.rows]
    frame = pandas.DataFrame(cells, columns=table.columns, dtype=object)
    return frame.apply(lambda column: pandas.Series(map(_cell, column), dtype=object))


def _cell(value: Any) -> Any:
    if isinstance(value, float):
        return float(f"{value:.6g}")
    if not isinstance(value, str):
        return value
    text = printable(value)
    # A spreadsheet would read this as a formula.
    return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text


def _strict_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _strict_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_strict_json(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def write_text_data(results: Results, folder: Path) -> None:
    """results.json and a CSV file a table: quick enough to write after each contender."""
    document = {
        "format_version": FORMAT_VERSION,
        "command": results.command,
        "conclusion": results.conclusion,
        **results.facts,
    }
    for name, table in results.tables.items():
        whole_files.write_text(folder / f"{name}.csv", _frame(table).to_csv(index=False))
        document[name] = [{c: row.get(c) for c in table.columns} for row in table.rows]
    whole_files.write_text(
        folder / "results.json", json.dumps(_strict_json(document), indent=1) + "\n"
    )


def write_workbook(results: Results, folder: Path) -> None:
    about = Table(
        "", ["group", "name", "value"], [{"name": "format_version", "value": FORMAT_VERSION}]
    )
    for group, facts in results.facts.items():
        about.rows += [{"group": group, "name": k, "value": v} for k, v in facts.items()]
    with (
        whole_files.replacing(folder / "results.xlsx") as draft,
        pandas.ExcelWriter(draft, engine="openpyxl") as workbook,
    ):
        for name, table in (results.tables | {"about": about}).items():
            _frame(table).to_excel(workbook, sheet_name=name, index=False, freeze_panes=(1, 1))
            for cells in workbook.sheets[name].columns:
                for cell in cells:
                    # openpyxl takes text such as "#N/A" for an error.
                    cell.data_type = "s" if cell.data_type == "e" else cell.data_type
                width = max(len(shown(cell.value)) for cell in cells)
                workbook.sheets[name].column_dimensions[cells[0].column_letter].width = min(
                    60, width + 3
                )
