"""The course of a comparison: progress, Ctrl-C, the closing table and the files."""

import contextlib
import dataclasses
import signal
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import rich.box
import rich.table
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from ortbridge.tools import machine
from ortbridge.tools.compare.charts import Chart
from ortbridge.tools.compare.isolation import JobFailed, Processes, Turn
from ortbridge.tools.compare.report import write_report
from ortbridge.tools.compare.results import (
    Results,
    Row,
    heading,
    shown,
    write_text_data,
    write_workbook,
)
from ortbridge.tools.compare.settings import Settings
from ortbridge.tools.messages import UsageError

_UNFINISHED = "interrupted"
# Building a model may download it, which no contender should pay for.
_BUILD_LIMIT_S = 3600


@contextlib.contextmanager
def _signals(handler: Any) -> Iterator[None]:
    before = {number: signal.signal(number, handler) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


def against(row: Row, other: Row, stage: str) -> str:
    """How the time of `row` compares with that of `other`, which may be within the noise."""
    low, high = f"{stage}_p25_ms", f"{stage}_p75_ms"
    if row[low] <= other[high] and other[low] <= row[high]:
        return f"level with {other['name']}"
    ratio = other[f"{stage}_ms"] / row[f"{stage}_ms"]
    if ratio >= 1:
        return f"{shown(ratio)} times as fast as {other['name']}"
    return f"{shown(1 / ratio)} times as slow as {other['name']}"


class Comparison(ABC):
    """Gives each row of the table of contenders its turn, and reports."""

    # What the fork server imports, and what the closing table shows.
    modules: list[str]
    summary_columns: list[str]

    def __init__(self, settings: Settings, results: Results, folder: Path) -> None:
        self.settings = settings
        self.results = results
        self.folder = folder.resolve()
        self.model: dict[str, Any] = {}
        for row in results.contenders.rows:
            row["status"] = _UNFINISHED

    @abstractmethod
    def measure(self, row: Row, turn: Turn) -> Row:
        """The figures and status of one contender."""

    @abstractmethod
    def conclude(self) -> list[str]:
        """Ranks the rows, and says in sentences what came out."""

    @abstractmethod
    def charts(self) -> list[Chart]: ...

    def check(self) -> None:  # noqa: B027
        """Refuses a request that the facts in `self.model` show to be a mistake."""

    def label(self, row: Row) -> str:
        return str(row["name"])

    def run(self) -> int:
        """Returns the command's exit code."""
        self._check_folder()
        interrupted = False
        hugging_face = self.settings.model.startswith(("hf:", "llama:"))
        processes = Processes(self.modules + ["transformers.modeling_utils"] * hugging_face)
        with contextlib.closing(processes), _signals(signal.default_int_handler):
            self._describe(processes)
            try:
                self._measure_all(processes)
            except KeyboardInterrupt:
                interrupted = True
        # An impatient second Ctrl-C must not cost what the first one kept.
        with _signals(signal.SIG_IGN):
            self._save_data()
            write_workbook(self.results, self.folder)
            write_report(self.results, self.charts(), self.folder)
            self._print_summary()
        if interrupted:
            return 130
        return 0 if any(row["status"] == "ok" for row in self.results.contenders.rows) else 1

    def _check_folder(self) -> None:
        nearest = next(path for path in (self.folder, *self.folder.parents) if path.exists())
        try:
            tempfile.TemporaryFile(dir=nearest).close()
        except OSError as error:
            raise UsageError(f"cannot write to {self.folder}: {error.strerror}") from None

    def _describe(self, processes: Processes) -> None:
        arguments = {"settings": self.settings}
        try:
            with Console(stderr=True).status("building the model"):
                self.model = processes.run("model_jobs:describe", arguments, None, _BUILD_LIMIT_S)
        except JobFailed as failure:
            raise UsageError(str(failure)) from None
        except TimeoutError:
            raise UsageError(f"{self.settings.model} took over an hour to build and run") from None
        self.check()
        self.folder.mkdir(parents=True, exist_ok=True)
        chosen = dataclasses.asdict(self.settings) | {"threads": self.model["threads"]}
        gpu = {"gpu": self.model["gpu"]} if self.model["gpu"] else {}
        self.results.facts = {
            "model": {
                "name": chosen.pop("model"),
                "weights_mb": self.model["weights_mb"],
                "inputs": ", ".join(self.model["inputs"]),
            },
            "settings": {k: v for k, v in chosen.items() if v is not None and v is not False},
            "machine": machine.hardware() | gpu,
            "versions": machine.versions(),
        }

    def _measure_all(self, processes: Processes) -> None:
        rows = self.results.contenders.rows
        columns = [TextColumn("{task.description}", markup=False), BarColumn()]
        columns += [MofNCompleteColumn(), TimeElapsedColumn()]
        console = Console(stderr=True)
        # Redrawing takes time from the contender, so it is rare.
        with Progress(
            *columns,
            console=console,
            transient=True,
            refresh_per_second=1,
            disable=not console.is_terminal,
        ) as progress:
            task = progress.add_task("", total=len(rows))
            for done, row in enumerate(rows):
                label = self.label(row)
                progress.update(task, description=shown(label), completed=done, refresh=True)
                log = "".join(c if c.isalnum() or c in ".-_" else "_" for c in label)
                turn = Turn(processes, self.folder / "logs" / f"{log}.log", self.settings.timeout_s)
                row |= self.measure(row, turn)
                line = f"[{done + 1}/{len(rows)}] {shown(label)}: {shown(row['status'])}"
                console.print(Text(line), soft_wrap=True)
                self._save_data()

    def _save_data(self) -> None:
        sentences = self.conclude() or ["No contender gave the right answer."]
        model, hardware = self.results.facts["model"], self.results.facts["machine"]
        sentences.append(
            f"Measured on {model['name']} with {self.model['threads']} threads of "
            f"{hardware['processor']}{' and ' + hardware['gpu'] if 'gpu' in hardware else ''}."
        )
        rows = self.results.contenders.rows
        if failed := [self.label(r) for r in rows if r["status"] not in ("ok", _UNFINISHED)]:
            sentences.append(f"Failed, and not ranked: {'; '.join(failed)}.")
        if unfinished := [self.label(row) for row in rows if row["status"] == _UNFINISHED]:
            sentences.append(f"The run was interrupted before it finished {'; '.join(unfinished)}.")
        self.results.conclusion = sentences
        write_text_data(self.results, self.folder)

    def _print_summary(self) -> None:
        contenders = self.results.contenders
        columns = [c for c in contenders.filled_columns() if c in self.summary_columns]
        table = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        table.add_column("contender", no_wrap=True)
        for column in columns:
            table.add_column(heading(column), justify="right", overflow="fold")
        table.add_column("status")
        for row in contenders.rows:
            status = row["status"] if row["status"] in ("ok", _UNFINISHED) else "failed"
            cells = [self.label(row), *(row.get(column) for column in columns), status]
            table.add_row(*(Text(shown(cell)) for cell in cells))
        console = Console(width=None if Console().is_terminal else 160)
        console.print(table)
        failures = [r for r in contenders.rows if r["status"] not in ("ok", _UNFINISHED)]
        lines = [f"{self.label(row)}: {row['status']}" for row in failures]
        for line in [*lines, *self.results.conclusion, f"Report: {self.folder / 'report.html'}"]:
            console.print(Text(shown(line)), soft_wrap=True)
