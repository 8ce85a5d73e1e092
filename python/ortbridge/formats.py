"""The values of the option `quantize`. The command line reads this before it imports PyTorch."""

FORMATS = ("int8", "int4", "bfloat16")
