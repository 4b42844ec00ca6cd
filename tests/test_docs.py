"""The docs' examples run, and their lists of names are the real ones."""

import re
import sys

import pytest

import meshfuser
from support.processes import MESHFUSER, ROOT, needs_mpirun, run, script

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def names_in_first_column(text):
    cells = re.findall(r"^\| (`.*?) \|", text, re.MULTILINE)
    return sorted(name for cell in cells for name in re.findall(r"`(\w+)`", cell))


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    for example in examples(page):
        if "meshfuser.thunder" in example:
            pytest.importorskip("meshfuser.thunder", exc_type=ImportError)
        run(sys.executable, script(tmp_path, example))


@needs_mpirun
@pytest.mark.parametrize("position", [0, 1])
def test_the_readmes_examples_on_three_ranks(tmp_path, position):
    path = script(tmp_path, examples(PAGES[0])[position])
    assert run(*MESHFUSER, "run", "-n", 3, path).stdout.count("all_reduce of") == 3


@pytest.mark.parametrize(
    "module",
    ["meshfuser", *(f"meshfuser.{x}" for x in ["multidevice", "schedule", "pytorch_utils", "compat", "thunder"])],
)
def test_the_api_page_lists_exactly_the_public_names(module):
    section = (ROOT / "docs/api.md").read_text().split(f"## `{module}`\n")[1].split("\n#")[0]
    assert names_in_first_column(section) == sorted(pytest.importorskip(module, exc_type=ImportError).__all__)


def test_the_ops_page_lists_exactly_the_ops():
    assert names_in_first_column((ROOT / "docs/ops.md").read_text()) == meshfuser.ops.__all__


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    assert all((page.parent / link).exists() for link in re.findall(r"\]\(([^)#]+)", page.read_text()))
