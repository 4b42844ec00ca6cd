"""Plans on disk save work, and never change a result."""

import json
import sys

import pytest
import torch
from torch import nn

import meshfuser
from meshfuser._compiler import executable, storage
from support.layers import WIDTH, Stack
from support.processes import run, script
from support.programs import assert_matches


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MESHFUSER_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(storage, "MIN_VALUES", 0)
    return tmp_path


@pytest.fixture
def plans(folder, monkeypatch, without_compiler):
    """Compiles a module afresh, checks its results and gradients, and counts the plans that had to be made."""
    made, lower = [], executable.lower
    monkeypatch.setattr(executable, "lower", lambda *arguments: made.append(1) or lower(*arguments))

    def attempt(model, *lengths):
        before, compiled = len(made), meshfuser.compile(model)
        for length in lengths or [3]:
            x = torch.randn(2, length, WIDTH, requires_grad=True)
            results = [one(x) for one in (compiled, model)]
            found, expected = ([y, *torch.autograd.grad(y.sum(), x)] for y in results)
            assert_matches(found, expected, tolerance=1e-3)
        return len(made) - before

    return attempt


def test_plans_with_calls_and_symbols_are_reused(plans, folder):
    assert plans(Stack(), 3, 5) == 4 and plans(Stack(), 3, 7, 9) == 0
    for path in folder.glob("*.plan"):
        assert json.loads(path.read_bytes()[32:].partition(b"\n")[2])


@pytest.mark.parametrize("spoil", [lambda data: b"", lambda data: data[:-50], lambda data: data.replace(b"6", b"7")])
def test_a_damaged_plan_is_made_again(plans, folder, spoil):
    plans(nn.Softplus())
    for path in folder.glob("*.plan"):
        path.write_bytes(spoil(path.read_bytes()))
    assert plans(nn.Softplus()) == 2 and plans(nn.Softplus()) == 0


def test_the_plan_of_another_program_is_not_taken(plans, folder):
    plans(nn.Softplus())
    first, second = folder.glob("*.plan")
    contents = first.read_bytes(), second.read_bytes()
    first.write_bytes(contents[1]), second.write_bytes(contents[0])
    assert plans(nn.Softplus()) == 2


def test_nor_one_that_others_could_have_written(plans, folder):
    plans(nn.Softplus())
    for path in folder.glob("*.plan"):
        path.chmod(0o666)
    assert plans(nn.Softplus()) == 2


def test_nor_one_of_another_release(plans, monkeypatch):
    plans(nn.Softplus())
    monkeypatch.setattr(storage, "_build", lambda: "another")
    assert plans(nn.Softplus()) == 2


def test_any_attribute_or_number_changes_the_key(plans):
    models = [nn.Softplus(), nn.Softplus(beta=2), nn.Softmax(0), nn.Softmax(1), nn.LeakyReLU(0.0), nn.LeakyReLU(-0.5)]
    assert [plans(model) for model in models] == [2] * len(models)


def test_only_our_own_classes_are_decoded():
    with pytest.raises(storage.Unstorable):
        storage.decode({"subprocess:Popen": [["true"]]}, None)


MODEL = """
    import os, torch, meshfuser
    from torch import nn

    class Block(nn.Linear):
        def forward(self, x):
            return x + {function}(super().forward(x)) * float(os.environ["GAIN"])

    torch.manual_seed(int(os.environ["SEED"]))
    model, x = nn.Sequential(*[Block(4, 4) for _ in range(30)]), torch.randn(3, 4)
    with torch.no_grad():
        torch.testing.assert_close(meshfuser.compile(model)(x), model(x), rtol=1e-3, atol=1e-3)
"""


@pytest.mark.slow
def test_a_model_that_is_edited_between_processes(folder):
    counts = []
    for function, gain, seed in [("sin", 0.1, 0), ("sin", 0.2, 1), ("cos", 0.2, 1)]:
        path = script(folder, MODEL.format(function=f"torch.{function}"))
        run(sys.executable, path, GAIN=str(gain), SEED=str(seed), CXX="none")
        counts.append(len(list(folder.glob("*.plan"))))
    assert counts == [1, 2, 3]
