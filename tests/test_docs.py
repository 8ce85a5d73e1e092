"""The Python examples of each page run, in order, and its links lead somewhere."""

import re
import runpy
from pathlib import Path

import pytest

from ortbridge import _core

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def examples_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", list(filter(examples_of, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "example.py"
    script.write_text("\n".join(examples_of(page)))
    try:
        runpy.run_path(str(script))
    except OSError as error:
        if "huggingface_hub" not in script.read_text():
            raise
        pytest.skip(f"cannot fetch the example's model: {error}")


def test_links_lead_to_files():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def page_of_kernels():
    rows = [
        " | ".join([f"| `{name}`", *map(", ".join, (ins.split(), outs.split(), rest))]) + " |\n"
        for name, ins, outs, *rest in _core.kernel_declarations()
    ]
    heading, rule, _ = (ROOT / "docs" / "kernels.md").read_text().partition("|---|---|---|---|\n")
    return heading + rule + "".join(rows)


def test_the_page_of_kernels_is_current():
    assert (ROOT / "docs" / "kernels.md").read_text() == page_of_kernels()


if __name__ == "__main__":
    (ROOT / "docs" / "kernels.md").write_text(page_of_kernels())
