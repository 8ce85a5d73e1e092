name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: make wheel
      - name: Run the main job outside the checkout, on two versions of Python
        run: |
          cd "$RUNNER_TEMP"
          for version in 3.12 3.13; do
            micromamba create --yes --quiet --prefix "./$version" --override-channels --channel conda-forge "python=$version" pip
            "./$version/bin/pip" install torch onnxruntime "$GITHUB_WORKSPACE"/dist/*.whl
            "./$version/bin/python" "$GITHUB_WORKSPACE/tests/install/main_job.py"
          done
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.runner }}
          path: dist/*.whl
