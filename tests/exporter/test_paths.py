"""What was written can be read again, wherever it lies, and a failed write costs nothing."""

import os
import resource
import signal

import openpyxl
import pytest
import torch

import ortbridge
from ortbridge.tools.compare import results


@pytest.fixture
def weights_beside(monkeypatch):
    monkeypatch.setattr("ortbridge.exporter.LARGEST_MODEL", 5000)


def export_to(path):
    model, x = torch.nn.Linear(64, 256), torch.randn(2, 64)
    ortbridge.export(model, (x,), path)
    return x, model(x)


@pytest.mark.parametrize("name", [b"caf\xe9.onnx", b"a b;'%s\".onnx", "模型.onnx".encode()])
def test_a_session_loads_any_path(weights_beside, tmp_path, name):
    x, wanted = export_to(path := tmp_path / os.fsdecode(name))
    torch.testing.assert_close(ortbridge.Session(path)(x)[0], wanted)


def test_a_session_loads_what_was_exported_through_a_link(weights_beside, tmp_path):
    (tmp_path / "disk").mkdir()
    (link := tmp_path / "link.onnx").symlink_to(tmp_path / "disk" / "real.onnx")
    x, wanted = export_to(link)
    torch.testing.assert_close(ortbridge.Session(link)(x)[0], wanted)


def test_missing_weights_are_not_called_a_broken_model(weights_beside, tmp_path):
    (folder := tmp_path / "protobuf_models").mkdir()
    export_to(folder / "m.onnx")
    (folder / "m.onnx.data").unlink()
    with pytest.raises(RuntimeError, match=r"cannot load .*m\.onnx\.data"):
        ortbridge.Session(folder / "m.onnx")


@pytest.mark.parametrize("content", [b"", b"not a model", b"\x08\x08"])
def test_a_file_that_is_no_model_is_called_so(tmp_path, content):
    (path := tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(ValueError, match="is cut off or is something else"):
        ortbridge.Session(path)


def comparison_of(name):
    return results.Results("", {"results": results.Table("", ["name"], [{"name": name}])})


@pytest.mark.parametrize("write", [results.write_text_data, results.write_workbook])
def test_a_full_disk_leaves_the_earlier_results(tmp_path, write):
    write(comparison_of("earlier"), tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with pytest.raises(OSError, match=r"results\.(csv|xlsx)"):
            write(comparison_of("x" * 5000), tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_name_like_an_error_stays_text(tmp_path):
    results.write_workbook(comparison_of("#N/A"), tmp_path)
    cell = openpyxl.load_workbook(tmp_path / "results.xlsx")["results"]["A2"]
    assert (cell.value, cell.data_type) == ("#N/A", "s")
