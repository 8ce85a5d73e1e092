#!/usr/bin/env bash
# Installs the last commit from a wheel, from the source archive and from a git URL, in a new
# environment outside the checkout, and runs the main job there with no compiler on PATH.
# Each route is a full build, so use CMAKE_CXX_COMPILER_LAUNCHER=ccache if you can.
set -euo pipefail
checkout=$(git rev-parse --show-toplevel)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH

git clone --quiet "$checkout" source
python -m build --outdir dist source > build.log || { cat build.log; exit 1; }
python -m venv env
pip() { env/bin/python -m pip --quiet --disable-pip-version-check "$@"; }
engines() { env/bin/python -m pip --disable-pip-version-check freeze | grep -o '^onnxruntime[^=]*'; }
# PyTorch comes first and alone: with an open range, pip would fetch a CUDA build of several GB.
pip install --no-compile "$(grep '^torch==' source/requirements-dev.txt)"

# check ENGINE REQUIREMENT: after the install, ENGINE must be the one ONNX Runtime there.
check() {
  pip install --no-compile --no-cache-dir "$2"
  [ "$(engines)" = "$1" ] || { echo "Expected $1, found: $(engines)"; exit 1; }
  PATH="$work/env/bin" python source/tests/install/main_job.py
  echo "ok: $2 with $1"
  pip uninstall --yes ortbridge
}

check onnxruntime "git+file://$work/source"
pip uninstall --yes onnxruntime
pip install --no-compile onnxruntime-gpu
check onnxruntime-gpu dist/ortbridge-*.tar.gz
check onnxruntime-gpu dist/ortbridge-*.whl
