"""`ortbridge compare`, run as a user runs it."""

import csv
import json
import signal
import subprocess
import sys
import time
from html.parser import HTMLParser
from pathlib import Path

import onnx
import openpyxl
import pytest
import torch

from ortbridge.cli import main
from ortbridge.tools.compare.accuracy import judge_gradients, judge_outputs
from ortbridge.tools.compare.isolation import Processes, Turn
from ortbridge.tools.compare.results import Results, Table, write_text_data, write_workbook
from ortbridge.tools.compare.settings import EXPORTERS, Settings
from ortbridge.tools.workload import load

MODELS = Path(__file__).with_name("sample_models.py")
QUICK = ["-r", "3", "-w", "1"]


def table(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def by_name(folder):
    return {row["name"]: row for row in table(folder / "results.csv")}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        if "body" in self.tags:
            self.text += data


@pytest.fixture(scope="module")
def backends(tmp_path_factory):
    folder = tmp_path_factory.mktemp("backends")
    names = [
        "eager",
        "slow",
        "hungry",
        "wrong",
        "wrong_gradient",
        "raises",
        "crashes",
        "killed",
        "exhausts",
    ]
    command = ["compare", "backends", "--train", "--model", f"{MODELS}:small", *QUICK]
    assert main([*command, "--out", str(folder), "--only", *names, "--backend", "ortbridge"]) == 0
    return folder


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("wrong", "wrong answer: output 0 is off by 0.5"),
        ("wrong_gradient", "wrong answer: the gradient of 0.weight"),
        ("raises", "ValueError: =1+1 <script>"),
        ("crashes", "crashed: Segmentation fault"),
        ("killed", "killed, most likely out of memory"),
        ("exhausts", "out of memory"),
    ],
)
def test_a_failure_is_one_unranked_row_with_its_reason(backends, name, reason):
    row = by_name(backends)[name]
    assert row["status"].startswith(reason)
    assert row["rank"] == ""


def test_right_answers_are_ranked_although_the_model_has_dropout(backends):
    rows = by_name(backends)
    ranked = sorted((r for r in rows.values() if r["rank"]), key=lambda row: row["rank"])
    assert {row["name"] for row in ranked} == {"eager", "slow", "hungry", "ortbridge"}
    assert ranked == sorted(ranked, key=lambda row: float(row["step_ms"]))
    assert float(rows["slow"]["step_ms"]) >= 20
    assert float(rows["ortbridge"]["max_grad_error"]) < 1e-5


def test_peak_memory_is_a_high_water_mark_above_the_baseline(backends):
    rows = by_name(backends)
    extra = float(rows["hungry"]["step_peak_mb"]) - float(rows["slow"]["step_peak_mb"])
    assert extra == pytest.approx(200, abs=10)
    assert float(rows["eager"]["step_peak_mb"]) < 60


def test_the_report_stands_alone_and_keeps_messages_as_text(backends):
    page = Page(backends / "report.html")
    document = json.loads((backends / "results.json").read_text())
    assert document["format_version"] == 1
    assert page.text.strip().startswith(document["conclusion"][0])
    assert document["machine"]["processor"] in page.text
    assert document["versions"]["torch"] in page.text
    assert "script" not in page.tags
    assert '<script>document.title="x"</script>' in page.text
    assert len(page.links) == len(list(backends.glob("*.png"))) == 3
    assert all(link.startswith("data:image/png") for link in page.links)


def test_spreadsheets_get_no_formula(tmp_path):
    texts = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "a\x00\x1b[31mb\nc"]
    rows = [{"name": text, "figure": -1.5} for text in texts]
    results = Results("compare", {"results": Table("", ["name", "figure"], rows)})
    write_text_data(results, tmp_path)
    write_workbook(results, tmp_path)
    expected = ["'=1+1", "'+1", "'-1", "'@SUM(A1)", "'=1", "a b c"]
    assert [row["name"] for row in table(tmp_path / "results.csv")] == expected
    sheet = openpyxl.load_workbook(tmp_path / "results.xlsx")["results"]
    assert list(sheet.values)[1:] == [(text, -1.5) for text in expected]


@pytest.mark.slow
@pytest.mark.parametrize(
    "names",
    [["script", "ortbridge-native"], pytest.param(EXPORTERS, marks=pytest.mark.slow)],
    ids=["two", "all"],
)
def test_exporters_take_an_untidy_model(tmp_path, names):
    command = ["compare", "exporters", "--model", f"{MODELS}:untidy", "--out", str(tmp_path)]
    assert main([*command, *QUICK, "--only", "eager", "torch.export", *names]) == 0
    rows = by_name(tmp_path)
    assert {name: row["status"] for name, row in rows.items()} == dict.fromkeys(
        ["eager", "torch.export", *names], "ok"
    )
    for name in names:
        assert min(float(rows[name][column]) for column in ("export_s", "run_ms", "nodes")) > 0
        assert float(rows[name]["max_abs_error"]) < 1e-5
        for file in ("model.onnx", "optimized-cpu.onnx"):
            assert onnx.load(tmp_path / "models" / name / file).graph.node
    runs = [(row["name"], row["optimizer"]) for row in table(tmp_path / "runs.csv")]
    assert set(runs) == {(name, state) for name in names for state in ("on", "off")}


@pytest.mark.slow
def test_a_wrong_export_is_not_ranked(tmp_path):
    command = ["compare", "exporters", "--model", f"{MODELS}:deceitful", "--out", str(tmp_path)]
    assert main([*command, *QUICK, "--only", "script", "--profile"]) == 1
    row = by_name(tmp_path)["script"]
    assert (row["status"], row["rank"]) == ("wrong answer: output 0 is off by 1", "")
    assert "cumulative" in (tmp_path / "models/script/export-profile.txt").read_text()


@pytest.mark.slow
def test_a_sweep_has_a_row_for_each_case(tmp_path):
    command = ["compare", "backends", "--train", "--layers", "1", "2", "--out", str(tmp_path)]
    command += ["--precision", "float32", "mixed", "--only", "eager", "ortbridge"]
    assert main(command + QUICK) == 0
    rows = table(tmp_path / "results.csv")
    assert len({(row["name"], row["layers"], row["precision"]) for row in rows}) == 8
    assert {row["status"] for row in rows} == {"ok"}


def test_a_contender_that_hangs_is_stopped(tmp_path):
    processes = Processes([])
    arguments = {"settings": Settings(f"{MODELS}:small", 1, 0, 1), "mixed": False, "cache": ""}
    turn = Turn(processes, tmp_path / "log", 0.5)
    assert turn.run("backend_jobs:measure", backend="hangs", **arguments) == {
        "status": "timed out after 0.5 s"
    }
    processes.close()


@pytest.mark.slow
def test_ctrl_c_keeps_what_is_finished(tmp_path):
    command = ["compare", "backends", "--model", f"{MODELS}:small", "--out", tmp_path, *QUICK]
    command += ["--only", "eager", "hangs", "slow"]
    log = tmp_path / "logs" / "hangs.log"
    with subprocess.Popen(
        [sys.executable, "-m", "ortbridge", *command], stderr=subprocess.PIPE, text=True
    ) as process:
        while process.poll() is None and not (log.exists() and log.read_text().endswith("\n")):
            time.sleep(0.1)
        process.send_signal(signal.SIGINT)
        _, errors = process.communicate()
    assert process.returncode == 130
    assert "Traceback" not in errors
    statuses = [row["status"] for row in by_name(tmp_path).values()]
    assert statuses == ["ok", "interrupted", "interrupted"]
    assert "interrupted" in Page(tmp_path / "report.html").text
    assert not Path("/proc", log.read_text().split()[-1]).exists()


@pytest.mark.parametrize(
    ("actual", "expected", "right"),
    [
        ([1.0, float("nan"), float("inf")], [1.0005, float("nan"), float("inf")], True),
        ([1.0, float("nan")], [1.0, 2.0], False),
        ([1.0, 2.0], [1.0, float("inf")], False),
        ([1e-6], [2e-6], False),
        ([2**53 + 1], [2**53], False),
        ([[1.0]], [1.0], False),
        ([], [], True),
    ],
)
def test_what_counts_as_the_right_answer(actual, expected, right):
    verdict = judge_outputs([torch.tensor(actual)], [torch.tensor(expected)], None)
    assert ("status" not in verdict) == right


def test_noise_in_a_zero_gradient_passes_and_a_missing_one_does_not():
    expected = {"weight": torch.ones(4), "bias": torch.full((4,), 1e-8)}
    assert "status" not in judge_gradients(expected | {"bias": torch.zeros(4)}, expected, None)
    assert (
        "no gradient for bias"
        in judge_gradients({"weight": torch.ones(4)}, expected, None)["status"]
    )


@pytest.mark.parametrize(("size", "megabytes"), [("small", 0.3), ("middle", 55), ("large", 1000)])
def test_the_built_in_sizes(size, megabytes):
    with torch.device("meta"):
        built = load(f"convnet:{size}")
    assert built.model(*built.args).shape == (8, 10)
    weights = sum(weight.nbytes for weight in built.model.parameters())
    assert weights / 1e6 == pytest.approx(megabytes, rel=0.03)
