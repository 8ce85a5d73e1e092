"""`ortbridge compare backends`."""

import dataclasses
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ortbridge.tools.compare.charts import Chart
from ortbridge.tools.compare.comparison import Comparison, against
from ortbridge.tools.compare.isolation import Turn
from ortbridge.tools.compare.results import Results, Row, Table, rank, shown
from ortbridge.tools.compare.settings import Settings
from ortbridge.tools.messages import UsageError

_COLUMNS = ["name", "layers", "precision", "status", "rank", "compile_s", "compile_peak_mb"]
_COLUMNS += ["compile_gpu_peak_mb", "graphs", "step_ms", "step_p25_ms", "step_p75_ms"]
_COLUMNS += ["step_peak_mb", "step_gpu_peak_mb", "max_abs_error", "max_grad_error"]


class Backends(Comparison):
    def __init__(
        self,
        settings: Settings,
        folder: Path,
        names: list[str],
        depths: Sequence[int | None],
        precisions: list[str],
    ) -> None:
        rows = [
            {"name": name, "layers": layers, "precision": precision}
            for precision in precisions
            for layers in depths
            for name in names
        ]
        tables = {"results": Table("Contenders", _COLUMNS, rows)}
        super().__init__(settings, Results("compare backends", tables), folder)
        self._names, self._depths, self._precisions = names, depths, precisions
        self.summary_columns = ["rank", "compile_s", "step_ms", "step_peak_mb", "max_abs_error"]
        self.summary_columns += ["max_grad_error"]
        self.modules = ["ortbridge.tools.compare.backend_jobs", "ortbridge.tools.compare.imports"]

    def check(self) -> None:
        known = sorted({"eager", "ortbridge", *self.model["backends"]})
        for name in self._names:
            if name not in known:
                raise UsageError(f"torch.compile has no backend {name}; it has {', '.join(known)}")

    def _case(self, row: Row, depth: bool = True) -> list[str]:
        """What sets this row's case apart from the others in the sweep."""
        parts = []
        if depth and len(self._depths) > 1:
            parts.append(f"depth {row['layers']}")
        if self._precisions != ["float32"]:
            parts.append(row["precision"])
        return parts

    def label(self, row: Row) -> str:
        return ", ".join([row["name"], *self._case(row)])

    def measure(self, row: Row, turn: Turn) -> Row:
        settings = self.settings
        if row["layers"] is not None:
            settings = dataclasses.replace(settings, model=f"llama:{row['layers']}")
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
            return turn.run(
                "backend_jobs:measure",
                settings=settings,
                backend=row["name"],
                mixed=row["precision"] == "mixed",
                cache=cache,
            )

    def conclude(self) -> list[str]:
        rows, size = self.results.contenders.rows, len(self._names)
        cases = [rank(rows[i : i + size], "step_ms") for i in range(0, len(rows), size)]
        work = "training step" if self.settings.train else "inference step"
        sentences = []
        for best, *rest in filter(None, cases):
            others = rest[:1] + [row for row in rest[1:] if row["name"] == "eager"]
            margins = " and ".join(against(best, other, "step") for other in others)
            case = f" ({', '.join(self._case(best))})" if self._case(best) else ""
            sentences.append(
                f"{best['name']} has the fastest {work}{case}: {shown(best['step_ms'])} ms"
                f"{', ' + margins if margins else ''}."
            )
        if len(sentences) > 1:
            winners = [case[0]["name"] for case in cases if case]
            most = max(winners, key=winners.count)
            count = f"{winners.count(most)} of {len(cases)}"
            sentences.insert(0, f"{most} has the fastest {work} in {count} cases.")
        return sentences

    def charts(self) -> list[Chart]:
        along = "layers" if len(self._depths) > 1 else None
        rows = self.results.contenders.rows
        work = "a training step" if self.settings.train else "an inference step"

        def label(row: Row) -> str:
            return ", ".join([row["name"], *self._case(row, depth=False)])

        return [
            Chart("step_time", f"Time of {work}", "step_ms", rows, label, along),
            Chart("compile_time", "Time to compile", "compile_s", rows, label, along),
            Chart("step_memory", f"Peak memory of {work}", "step_peak_mb", rows, label, along),
            Chart(
                "gpu_memory", f"Peak GPU memory of {work}", "step_gpu_peak_mb", rows, label, along
            ),
        ]
