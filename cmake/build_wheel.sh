#!/usr/bin/env bash
# Builds this architecture's abi3 wheel in dist/, with no container. conda-forge's compiler links
# against glibc 2.28, the oldest that PyTorch's wheels take.
set -euo pipefail
cd "$(dirname "$0")/.."
machine=$(uname -m)
platform=linux-${machine/x86_64/64}
tools=$PWD/build/wheel/tools
[ -d "$tools" ] || micromamba create --yes --quiet --prefix "$tools" --override-channels --channel conda-forge \
  python=3.12 pip patchelf "gxx_impl_$platform=13" "sysroot_$platform=2.28"
export PATH="$tools/bin:$PATH" CXX="$machine-conda-linux-gnu-g++"
# The C++ library of such a system is too old, so each binary has a private copy. -lgcc does the
# same for the conversions of float16.
export LDFLAGS="-static-libstdc++ -Wl,--exclude-libs,ALL"
python -m pip install --quiet --disable-pip-version-check build auditwheel
rm -rf build/wheel/plain
python -m build --wheel --outdir build/wheel/plain -Cbuild-dir=build/wheel/objects \
  -Ccmake.define.CMAKE_CXX_STANDARD_LIBRARIES=-lgcc -Ccmake.define.ORTBRIDGE_CONDA_DIR="$PWD/build/conda"
auditwheel repair --plat "manylinux_2_28_$machine" --only-plat --wheel-dir dist build/wheel/plain/*.whl
