"""The docs' examples run, and their lists of names are the real ones."""

import enum
import multiprocessing
import pkgutil
import re
import runpy

import pytest

import meshfuser
from meshfuser._reports.plan import Plan
from support.forms import forms
from support.processes import MESHFUSER, ROOT, needs_mpirun, run, script

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def names_in_first_column(text):
    cells = re.findall(r"^\| (`.*?) \|", text, re.MULTILINE)
    return sorted(name for cell in cells for name in re.findall(r"`(\w+)`", cell))


@pytest.mark.parametrize("page", [x for x in PAGES if examples(x) and x.stem != "tutorial"], ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    """Each has a process of its own, forked from one that has imported torch."""
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["torch.distributed.tensor", "torch._dynamo"])
    for example in examples(page):
        if "meshfuser.thunder" in example:
            pytest.importorskip("meshfuser.thunder", exc_type=ImportError)
        process = processes.Process(target=runpy.run_path, args=(str(script(tmp_path, example)), None, "__main__"))
        process.start()
        process.join(240)
        process.kill()
        assert process.exitcode == 0, example


@needs_mpirun
@pytest.mark.slow
@pytest.mark.parametrize("position", [0, 1])
def test_the_readmes_examples_on_three_ranks(tmp_path, position):
    path = script(tmp_path, examples(PAGES[0])[position])
    assert run(*MESHFUSER, "run", "-n", 3, path).stdout.count("all_reduce of") == 3


@needs_mpirun
def test_the_debugging_page_shows_the_real_message(tmp_path):
    page = ROOT / "docs/debugging.md"
    shown = re.findall(r"```text\n(.*?)```", page.read_text(), re.DOTALL)[0]
    assert run(*MESHFUSER, "run", "-n", 3, script(tmp_path, examples(page)[0])).stdout.count(shown) == 3


@needs_mpirun
def test_the_tutorial_prints_what_it_shows(tmp_path):
    page = ROOT / "docs/tutorial.md"
    shown = re.findall(r"```text\n(.*?)```", page.read_text(), re.DOTALL)
    assert run(*MESHFUSER, "run", "-n", 2, script(tmp_path, "".join(examples(page)))).stdout == "".join(shown)
    explained = re.findall(r"^\| `(\w+: .*?|all_reduce .*?)` \|", page.read_text(), re.MULTILINE)
    assert len(explained) == 8 and all(line in shown[0] for line in explained)


def test_the_architecture_page_shows_the_real_forms():
    shown = re.findall(r"```(?:text|cpp)\n(.*?)\n```", (ROOT / "docs/architecture.md").read_text(), re.DOTALL)
    assert shown == [form.strip() for form in forms()]


def test_no_other_module_looks_public():
    modules = {name for _, name, _ in pkgutil.iter_modules(meshfuser.__path__) if not name.startswith("_")}
    assert modules <= {*meshfuser.__all__, "thunder"}


def test_the_api_page_names_every_member_of_a_public_class():
    words = set(re.findall(r"\w+", " ".join(re.findall(r"`(.*?)`", (ROOT / "docs/api.md").read_text()))))
    named = [getattr(module, name) for module in (meshfuser, meshfuser.multidevice) for name in module.__all__]
    classes = [x for x in [*named, Plan] if isinstance(x, type) and not issubclass(x, enum.Enum)]
    members = {(x.__name__, name) for x in classes for name in [*vars(x), *vars(x).get("__annotations__", ())]}
    assert sorted((owner, name) for owner, name in members if name[0] != "_" and name not in words) == []


def test_imports_point_down():
    """In the order that the architecture page gives."""
    sentence = re.search(r"Imports point(.*?)\.\n", (ROOT / "docs/architecture.md").read_text(), re.DOTALL)[1]
    layers = re.findall(r"`(\w+)`", sentence)
    package = ROOT / "python/meshfuser"
    private = {path.name for path in package.glob("_[a-z]*") if not path.name.startswith("_core.")}
    assert private == set(layers)
    for position, layer in enumerate(layers):
        sources = "".join(path.read_text() for path in (package / layer).rglob("*.py"))
        assert sources and not set(re.findall(r"from meshfuser(?:\.| import )(\w+)", sources)) & set(layers[:position])


def test_the_api_page_lists_exactly_the_settings():
    sources = "".join(path.read_text() for path in (ROOT / "python").rglob("*.py"))
    assert set(re.findall(r"MESHFUSER_\w+", sources)) == set(
        re.findall(r"MESHFUSER_\w+", (ROOT / "docs/api.md").read_text())
    )


@pytest.mark.parametrize(
    "module",
    ["meshfuser", *(f"meshfuser.{x}" for x in ["multidevice", "schedule", "pytorch_utils", "compat", "thunder"])],
)
def test_the_api_page_lists_exactly_the_public_names(module):
    section = (ROOT / "docs/api.md").read_text().split(f"## `{module}`\n")[1].split("\n#")[0]
    assert names_in_first_column(section) == sorted(pytest.importorskip(module, exc_type=ImportError).__all__)


def test_the_ops_page_lists_exactly_the_ops():
    assert names_in_first_column((ROOT / "docs/ops.md").read_text().partition("\n## ")[0]) == meshfuser.ops.__all__


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    assert all((page.parent / link).exists() for link in re.findall(r"\]\(([^)#]+)", prose))
