#!/usr/bin/env bash
# Builds and tests ortbridge on a machine with a GPU and no network, from what `make gpu-kit` packed.
#
#     tests/gpu/offline.sh [build] [tests] [architectures] [operators] [benchmark]
#
# With no part named, it runs all. Each ends within ten minutes and leaves its report in $REPORTS.
# `operators` goes on where it stopped. Nothing is installed outside the folder $KIT.
set -uo pipefail
cd "$(dirname "$0")/../.."
KIT=$(realpath "${KIT:-kit}")
REPORTS=$(realpath "${REPORTS:-reports}")
PYTHON=${PYTHON:-python3}
JOBS=$(nproc)
export PYTHONPATH=$KIT/site PYTHONUNBUFFERED=1
mkdir -p "$REPORTS"

run() { timeout 570 "$PYTHON" "$@"; }
install() { run -m pip install --no-index --no-deps --no-compile --upgrade --target "$KIT/site" "$@"; }

part_build() {
  install "$KIT"/wheels/*.whl &&
    CMAKE_INCLUDE_PATH=$KIT/include CMAKE_BUILD_PARALLEL_LEVEL=$JOBS install --no-build-isolation . &&
    run -m ortbridge doctor
}

gpu_tests() { OMP_NUM_THREADS=1 run -m pytest -q -m gpu -n "$JOBS" --tb=short --show-capture=no "$@"; }
part_tests() { gpu_tests tests/gpu; }
part_architectures() { gpu_tests tests/models/test_architectures.py; }

part_operators() {
  cd tests && run -m conformance --device cuda --dtypes bfloat16 --processes "$JOBS" \
    --results "$REPORTS/operators.jsonl" --resume
}

part_benchmark() { run benchmarks/gpu_training.py --json "$REPORTS/benchmark.json"; }

[ $# -gt 0 ] || set -- build tests architectures operators benchmark
failed=0
for part in "$@"; do
  SECONDS=0
  if ("part_$part") > "$REPORTS/$part.txt" 2>&1; then verdict=passed; else verdict=FAILED failed=1; fi
  tail -n 20 "$REPORTS/$part.txt"
  echo "== $part $verdict in $SECONDS s: $REPORTS/$part.txt"
  [ "$part $verdict" != "build FAILED" ] || break
done
exit $failed
