"""`ortbridge compare exporters`."""

from pathlib import Path

from ortbridge.tools.compare.charts import Chart
from ortbridge.tools.compare.comparison import Comparison, against
from ortbridge.tools.compare.isolation import Turn
from ortbridge.tools.compare.results import Results, Row, Table, rank, shown
from ortbridge.tools.compare.settings import REFERENCES, Settings

_EXPORT = ["export_s", "export_peak_mb", "export_gpu_peak_mb", "nodes", "file_mb"]
_RUN = ["load_s", "first_run_ms", "run_ms", "run_p25_ms", "run_p75_ms", "run_peak_mb"]
_RUN += ["run_gpu_peak_mb", "max_abs_error"]


def _setting(row: Row) -> str:
    provider = row["provider"].removesuffix("ExecutionProvider")
    return f"{row['name']}, {provider}, optimizer {row['optimizer']}"


class Exporters(Comparison):
    def __init__(self, settings: Settings, folder: Path, names: list[str], profile: bool) -> None:
        rows = [{"name": name} for name in names]
        tables = {
            "results": Table("Contenders", ["name", "status", "rank", *_EXPORT, *_RUN], rows),
            "runs": Table(
                "Each provider, with ONNX Runtime's optimizer on and off",
                ["name", "provider", "optimizer", "status", "nodes_run", *_RUN],
            ),
        }
        super().__init__(settings, Results("compare exporters", tables), folder)
        self._profile = profile
        self.summary_columns = ["rank", "export_s", "export_peak_mb", "nodes", "run_ms"]
        self.summary_columns += ["max_abs_error"]
        # Imports are no part of an export's time, for any contender.
        self.modules = ["ortbridge.tools.compare.exporter_jobs", "ortbridge.tools.compare.imports"]
        if any(name.startswith("dynamo") for name in names):
            self.modules.append("onnxscript.function_libs.torch_lib.ops")

    def measure(self, row: Row, turn: Turn) -> Row:
        name, settings = row["name"], self.settings
        folder = self.folder / "models" / name
        if name == "eager":
            return turn.run("exporter_jobs:run_eager", settings=settings)
        exported = turn.run("exporter_jobs:export", settings=settings, name=name, folder=folder)
        if exported["status"] != "ok":
            return exported
        if name == "torch.export":
            ran = turn.run("exporter_jobs:run_program", settings=settings, folder=folder)
        else:
            ran = self._run_onnx(name, folder, exported["nodes"], turn)
        if self._profile:
            turn.run("exporter_jobs:profile", settings=settings, name=name, folder=folder)
        return exported | ran

    def _run_onnx(self, name: str, folder: Path, nodes: int, turn: Turn) -> Row:
        """Runs each setting. The first is ranked: the optimizer on, on the model's own device."""
        runs = []
        main = self.model["main_provider"]
        for provider in sorted(self.model["providers"], key=lambda provider: provider != main):
            where = {"folder": folder, "provider": provider}
            on, off = (
                turn.run("exporter_jobs:run_onnx", settings=self.settings, optimizer=flag, **where)
                for flag in (True, False)
            )
            # A provider that compiles the graph cannot save it, which is no fault of the model.
            on["nodes_run"] = turn.run("exporter_jobs:save_optimized", **where).get("nodes_run")
            runs.append({"name": name, "provider": provider, "optimizer": "on"} | on)
            runs.append({"name": name, "provider": provider, "optimizer": "off"} | off)
            runs[-1]["nodes_run"] = nodes
        self.results.tables["runs"].rows += runs
        return runs[0]

    def conclude(self) -> list[str]:
        ranked = rank(self.results.contenders.rows, "run_ms")
        exporters = [row for row in ranked if row["name"] not in REFERENCES]
        if not exporters:
            return ["No exporter gave a model with the right answer."]
        best = exporters[0]
        others = exporters[1:2] + [row for row in ranked if row["name"] == "eager"]
        margins = " and ".join(against(best, other, "run") for other in others)
        quickest = min(exporters, key=lambda row: row["export_s"])
        leanest = min(exporters, key=lambda row: row["export_peak_mb"])
        return [
            f"{best['name']} gives the fastest model: {shown(best['run_ms'])} ms a run"
            f"{', ' + margins if margins else ''}.",
            f"{quickest['name']} exports soonest, in {shown(quickest['export_s'])} s, and "
            f"{leanest['name']} with the least memory, {shown(leanest['export_peak_mb'])} MB.",
        ]

    def charts(self) -> list[Chart]:
        rows, runs = self.results.contenders.rows, self.results.tables["runs"].rows
        return [
            Chart("run_time", "Time of a steady run", "run_ms", rows),
            Chart("export_time", "Time to export", "export_s", rows),
            Chart("export_memory", "Peak memory of the export", "export_peak_mb", rows),
            Chart("run_memory", "Peak memory to load and run", "run_peak_mb", rows),
            Chart("load_time", "Time to load", "load_s", rows),
            Chart("first_run", "Time of the first run", "first_run_ms", rows),
            Chart("settings", "A steady run, by setting", "run_ms", runs, _setting),
            Chart("gpu_memory", "Peak GPU memory to load and run", "run_gpu_peak_mb", rows),
        ]
