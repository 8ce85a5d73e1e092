"""Builds stand-ins for NVIDIA's libraries, with which onnxruntime-gpu starts on any machine.

    python cuda_stand_in.py FOLDER

With FOLDER on LD_LIBRARY_PATH, the real CUDA provider takes graphs and places their nodes. Device
memory is host memory, and none of the provider's kernels runs. They count its launches, its copies,
its waits and its allocations.
"""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

# Every other function does nothing and succeeds.
WORKING = """
#include <stdlib.h>
#include <string.h>
void* last_stream;
int cublasSetStream_v2(void* handle, void* stream) { last_stream = stream; return 0; }
int cudaGetDeviceCount(int* count) { *count = 1; return 0; }
int cudaGetDevice(int* device) { *device = 0; return 0; }
long launches, copies, waits, allocated;
int cudaMallocHost(void** block, size_t bytes) { *block = calloc(bytes, 1); return 0; }
int cudaMalloc(void** block, size_t n) { allocated += n; return cudaMallocHost(block, n); }
int cudaMemcpy(void* to, void* from, size_t n) { ++copies; memcpy(to, from, n); return 0; }
int cudaMemcpyAsync(void* to, void* from, size_t bytes) { return cudaMemcpy(to, from, bytes); }
int __cudaPushCallConfiguration() { ++launches; return 0; }
int cudaStreamSynchronize() { ++waits; return 0; }
int cudaDeviceSynchronize() { ++waits; return 0; }
int cudaEventSynchronize() { ++waits; return 0; }
"""


def output_of(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def main(folder):
    package = Path(importlib.util.find_spec("onnxruntime").origin).parent
    provider = package / "capi" / "libonnxruntime_providers_cuda.so"
    functions = re.findall(r" U (_*cu\w+)", output_of("nm", "-D", provider))
    idle = [f"int {name}() {{ return 0; }}" for name in functions if f" {name}(" not in WORKING]
    folder.mkdir(parents=True, exist_ok=True)
    source = folder / "stand_in.c"
    source.write_text(WORKING + "\n".join(idle))
    for name in re.findall(r"NEEDED.*\[(libcu.*)\]", output_of("readelf", "-d", provider)):
        link = f"-Wl,-soname,{name},--default-symver"
        output_of("cc", "-shared", "-fPIC", link, source, "-o", folder / name)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
