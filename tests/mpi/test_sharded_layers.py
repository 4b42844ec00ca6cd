"""Calls of a repeated layer in sharded models."""

import pytest
import torch
from torch.distributed.tensor import Shard

import meshfuser
from meshfuser._runtime.instructions import WriteBack
from support import layers
from support.layers import DEPTH, WIDTH, assert_same_as_eager, count_calls
from support.models import batch, tiny, values
from support.programs import assert_matches, kinds

pytestmark = pytest.mark.mpi
TENSOR_PARALLEL = {"*.up.weight": Shard(0), "*.up.bias": Shard(0), "*.down.weight": Shard(1)}


def sharded(model, mesh, **pins):
    return meshfuser.parallelize(model, mesh, TENSOR_PARALLEL | pins, example_inputs=torch.ones(2, 3, WIDTH))


@pytest.mark.parametrize(
    "make", [layers.tied_parameters, layers.an_argument_with_a_gradient, layers.frozen_layers_that_write]
)
@pytest.mark.ranks(3)
@pytest.mark.sampled
def test_habits(make, line, without_compiler, monkeypatch):
    calls = count_calls(monkeypatch)
    assert_same_as_eager(make, lambda model: sharded(model, line), line.device_type)
    assert calls


@pytest.mark.ranks(2)
@pytest.mark.slow
def test_one_layer_lies_otherwise(line, without_compiler):
    assert_same_as_eager(layers.plain, lambda x: sharded(x, line, **{"layers.3.up.weight": Shard(1)}), line.device_type)


@pytest.mark.ranks(2)
def test_each_call_has_its_collective(line):
    with torch.no_grad():
        plan = sharded(layers.plain(), line).plan(torch.ones(2, 3, WIDTH, device=line.device_type))
    assert kinds(plan) == ["all_reduce"] * DEPTH


@pytest.mark.ranks(2)
def test_a_hook_on_one_rank_alone(line, without_compiler):
    def with_a_hook(model):
        if line.get_rank() == 0:
            model.layers[3].register_forward_hook(lambda module, args, y: None)
        return model

    assert_same_as_eager(layers.plain, lambda model: with_a_hook(sharded(model, line)), line.device_type)


@pytest.mark.parametrize(
    "family",
    ["LlamaForCausalLM", *(pytest.param(x, marks=pytest.mark.slow) for x in ("GPT2LMHeadModel", "BertForMaskedLM"))],
)
@pytest.mark.ranks(2)
def test_new_lengths_are_neither_traced_nor_planned(line, family, without_compiler, monkeypatch):
    calls = count_calls(monkeypatch)
    plain, model = tiny(family, num_hidden_layers=5), meshfuser.parallelize(tiny(family, num_hidden_layers=5), line)
    for step, (count, length) in enumerate([(2, 7), (3, 11), (5, 4), (2, 37)]):
        ids, found = torch.randint(3, 53, (count, length)), []
        inputs = {"input_ids": ids, "labels": ids, "attention_mask": (torch.arange(length) <= ids[:, :1] % 3).long()}
        with monkeypatch.context() as patch:
            if step >= 2:
                patch.setattr("meshfuser._frontends.pytorch.compiled.Trace", None)
                patch.setattr("meshfuser._compiler.executable.Executable._planned", None)
            for one in (plain, model):
                one.zero_grad()
                output = one(**{name: x.to(one.device) for name, x in inputs.items()})
                output.loss.backward()
                found.append([output.loss, output.logits, *(x.grad for x in one.parameters())])
        assert_matches(values(found[1]), values(found[0]), tolerance=1e-3)
    assert len(calls) == 3 * 4  # to choose layouts, with plain sizes, and with symbols


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:meshfuser runs some calls")
@pytest.mark.slow
def test_hidden_states_and_a_cache_of_a_deep_model(line, without_compiler):
    plain = tiny("LlamaForCausalLM", num_hidden_layers=5)
    model, ids = meshfuser.parallelize(tiny("LlamaForCausalLM", num_hidden_layers=5), line), batch(plain)["input_ids"]
    found = []
    for one in (plain, model):
        given = ids.to(one.device)
        first = one(given, output_hidden_states=True)
        second = one(given[:, :1], past_key_values=one(given).past_key_values)
        found.append(values([*first.hidden_states, second.logits]))
    assert_matches(found[1], found[0], tolerance=1e-3)


@pytest.mark.ranks(2, 3)
def test_layers_write_to_a_sharded_cache_in_place(line, monkeypatch):
    calls = count_calls(monkeypatch)
    plain = tiny("LlamaForCausalLM", num_hidden_layers=5)
    model, ids = meshfuser.parallelize(tiny("LlamaForCausalLM", num_hidden_layers=5), line), batch(plain)["input_ids"]
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    found, expected = (one.generate(ids.to(one.device), **options).logits for one in (model, plain))
    assert_matches(values(found), expected, tolerance=1e-3)
    assert any(body.written for body in calls)
    for call in (call for known in model.forward._steps._step._calls.values() for call in known if call._runnable):
        assert not any(isinstance(action, WriteBack) for action in call._runnable._loaded.plan.listing.actions)
