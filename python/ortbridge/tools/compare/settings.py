"""What the user asked for, as the jobs receive it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    model: str
    repeats: int
    warmups: int
    timeout_s: float
    threads: int | None = None
    device: str | None = None
    tolerance: float | None = None
    train: bool = False
    freeze: bool = False
    quantize: str | None = None

    def quantizes(self, contender: str) -> bool:
        return self.quantize is not None and contender.startswith(("ortbridge", "onnxrt"))


REFERENCES = ["eager", "torch.export"]
EXPORTERS = [
    "script",
    "dynamo",
    "dynamo-optimized",
    "ortbridge",
    "ortbridge-contrib",
    "ortbridge-native",
]
BACKENDS = ["eager", "inductor", "ortbridge"]
