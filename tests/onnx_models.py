"""Small ONNX models for tests, written in ONNX's text form."""

import onnx
import onnx.parser
import torch

ELEMENT_TYPES = {
    "float": torch.float32,
    "double": torch.float64,
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "bool": torch.bool,
    "float8e4m3fn": torch.float8_e4m3fn,
    "float8e4m3fnuz": torch.float8_e4m3fnuz,
    "float8e5m2": torch.float8_e5m2,
    "float8e5m2fnuz": torch.float8_e5m2fnuz,
    **{f"{u}int{n}": getattr(torch, f"{u}int{n}") for u in ("", "u") for n in (8, 16, 32, 64)},
}


def parse(graph: str, opset: int = 21) -> onnx.ModelProto:
    imports = f'"": {opset}, "com.microsoft": 1, "ortbridge": 1'
    return onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> {graph}")


def model(graph: str, opset: int = 21) -> bytes:
    return parse(graph, opset).SerializeToString()
