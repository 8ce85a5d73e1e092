import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.slow
def test_the_example_runs_as_two_nodes():
    cable = ["ip", "link", "add", "one", "type", "veth", "peer", "name", "other"]
    try:
        subprocess.run(["unshare", "--map-root-user", "--net", *cable], check=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("this machine does not allow network namespaces")
    environment = {**os.environ, "PYTHON": sys.executable}
    output = subprocess.check_output([EXAMPLES / "two_nodes.sh"], env=environment, timeout=900)
    assert [line.split()[0] for line in output.splitlines()] == [b"ddp", b"fsdp", b"tensor"]
