"""Small ONNX models for tests, written in ONNX's text form."""

import onnx
import onnx.parser


def parse(graph: str, opset: int = 21) -> onnx.ModelProto:
    imports = f'"": {opset}, "com.microsoft": 1, "ortbridge": 1'
    return onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> {graph}")


def model(graph: str, opset: int = 21) -> bytes:
    return parse(graph, opset).SerializeToString()
