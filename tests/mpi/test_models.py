"""meshfuser.parallelize, on tiny Hugging Face models and plain modules."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Replicate, Shard

import meshfuser
from meshfuser._comm.job import World
from meshfuser._comm.world import world
from meshfuser._frontends.pytorch import compiled
from support.models import FAMILIES, batch, held_share, tiny, values
from support.programs import assert_matches, kinds

pytestmark = [pytest.mark.mpi, pytest.mark.ranks(2)]


def on(mesh, inputs):
    return {name: x.to(mesh.device_type) for name, x in inputs.items()}


def assert_same_outputs_and_gradients(family, mesh, **options):
    plain, model = tiny(family), meshfuser.parallelize(tiny(family), mesh, **options)
    expected, found = plain(**batch(plain)), model(**on(mesh, batch(plain)))
    for output in (expected, found):
        output.loss.backward()
    assert_matches(values([found.loss, found.logits]), [expected.loss, expected.logits], tolerance=2e-4)
    assert [name for name, _ in model.named_parameters()] == [name for name, _ in plain.named_parameters()]
    assert_matches(values(x.grad for x in model.parameters()), [x.grad for x in plain.parameters()], tolerance=2e-4)
    return model


@pytest.mark.parametrize(
    "family",
    [pytest.param(x, marks=[pytest.mark.slow] * x.startswith(("GPTN", "ViT", "Qwen", "Bert"))) for x in FAMILIES],
)
@pytest.mark.ranks(1, 2, 3)
def test_each_family_matches_in_outputs_and_gradients(line, family):
    if line.size() != 2 and family != "LlamaForCausalLM":
        pytest.skip("the others run at 2 ranks")
    model = assert_same_outputs_and_gradients(family, line)
    with torch.no_grad():
        collectives = kinds(model.plan(**{model.main_input_name: on(line, batch(model))[model.main_input_name]}))
    assert line.size() == 1 or (held_share(model) < 0.7 and len(collectives) <= 2 * 2 + 4)


@pytest.mark.slow
def test_a_grid_and_a_memory_limit(grid):
    total = sum(x.nbytes for x in tiny("Qwen2ForCausalLM").parameters())
    assert held_share(assert_same_outputs_and_gradients("Qwen2ForCausalLM", grid, memory_limit=0.27 * total)) <= 0.27
    with pytest.raises(RuntimeError, match="fits the memory limit of 100 bytes"):
        meshfuser.parallelize(tiny("Qwen2ForCausalLM"), grid, memory_limit=100)


def test_pins_and_plain_modules(line):
    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 10), nn.ReLU(), nn.Linear(10, 4))

    x, plan = torch.randn(3, 4), {"0.weight": [Shard(1)], "*.bias": Replicate()}
    for options in [{"plan": plan}, {"plan": plan, "example_inputs": x}, {"example_inputs": (x,)}]:
        model = meshfuser.parallelize(make(), line, **options)
        assert_matches(
            [model(x.to(line.device_type)).cpu(), *values(copy.deepcopy(model).parameters())],
            [make()(x), *make().parameters()],
        )
        assert line.size() == 1 or model[0].weight.placements == (Shard(int("plan" in options)),)
    for options, message in [
        ({"plan": {"3.*": [Shard(0)]}}, "'3.*' matches no parameter"),
        ({}, "pass example_inputs="),
    ]:
        with pytest.raises(RuntimeError, match=message):
            meshfuser.parallelize(make(), line, **options)
    with pytest.raises(RuntimeError, match="sharded already"):
        meshfuser.parallelize(model, line)


def test_gradients_that_hooks_keep_or_look_at(line):
    model, kept = meshfuser.parallelize(nn.Linear(3, 8), line, {"weight": [Shard(0)]}), []
    model.weight.register_hook(kept.append)
    model.weight.register_post_accumulate_grad_hook(lambda weight: kept.append(weight.grad.sum()))
    model(torch.ones(2, 3, device=line.device_type)).sum().backward()
    assert_matches(values([model.weight.grad, *kept]), [torch.full((8, 3), 2.0)] * 2 + [torch.tensor(48.0)])
    assert line.size() == 1 or model.weight.grad.to_local().shape == model.weight.to_local().shape


def test_ranks_that_were_seeded_apart_get_the_first_ones_model(line):
    def make(seed):
        torch.manual_seed(seed)
        return nn.Linear(3, 8)

    model = meshfuser.parallelize(make(line.get_rank()), line, {"weight": [Shard(0)]}).double()
    assert_matches(values(model.parameters()), list(make(0).double().parameters()))


def test_generating_and_that_a_new_prompt_needs_no_new_trace(line, monkeypatch):
    plain, model = tiny("LlamaForCausalLM"), meshfuser.parallelize(tiny("LlamaForCausalLM"), line)
    for length in [1, 5, 33, 1, 70, 120]:
        ids, options = torch.randint(3, 53, (1, length)), {"min_new_tokens": 6, "max_new_tokens": 6}
        output = model.generate(ids.to(line.device_type), return_dict_in_generate=True, **options)
        assert torch.equal(output.sequences.cpu(), plain.generate(ids, **options))
        if length == 5:  # a size of 1 is never a symbol
            monkeypatch.setattr(compiled, "Trace", lambda *_, **__: pytest.fail("it was traced again"))
    keys = output.past_key_values.layers[0].keys
    assert line.size() == 1 or keys.to_local().shape[1] < keys.shape[1] == 3


@pytest.mark.parametrize(
    "options",
    [{}, pytest.param({"do_sample": True}, marks=pytest.mark.slow), {"num_beams": 2}],
    ids=["greedy", "sampling", "beams"],
)
def test_padded_batches_in_a_cache_that_grows(line, monkeypatch, options):
    from meshfuser._models import steps

    monkeypatch.setattr(steps, "CAPACITY", 8)
    plain, model = tiny("GPT2LMHeadModel").to(line.device_type), meshfuser.parallelize(tiny("GPT2LMHeadModel"), line)
    mask = torch.tensor([[1] * 6, [0] * 2 + [1] * 4])
    inputs = on(line, {"input_ids": torch.randint(3, 53, (2, 6)) * mask, "attention_mask": mask})
    torch.manual_seed(5)
    expected = plain.generate(**inputs, max_new_tokens=5, **options)
    torch.manual_seed(5 + line.get_rank())
    assert torch.equal(model.generate(**inputs, max_new_tokens=5, **options), expected)


@pytest.mark.slow
def test_a_model_that_needs_a_cache_of_the_exact_length(line, without_compiler):
    def make():
        return tiny("GPTNeoForCausalLM", num_layers=2, attention_types=[[["global", "local"], 1]], window_size=4)

    ids, model = torch.randint(3, 53, (1, 6)), meshfuser.parallelize(make(), line)
    assert torch.equal(
        model.generate(ids.to(line.device_type), max_new_tokens=3).cpu(), make().generate(ids, max_new_tokens=3)
    )


@pytest.mark.parametrize("length", [5, 6])
@pytest.mark.slow
def test_an_error_between_two_tokens_raises_on_every_rank(line, length):
    def stop(ids, scores):
        assert line.get_rank() or ids.shape[1] < length, "only here"
        return scores

    model, ids = meshfuser.parallelize(tiny("GPT2LMHeadModel"), line), torch.full((1, 4), 3, device=line.device_type)
    with pytest.raises(Exception, match="only here"):
        model.generate(ids, max_new_tokens=3, logits_processor=[stop])
    world().barrier()


def test_prompts_that_differ_between_ranks_are_refused(line):
    model = meshfuser.parallelize(tiny("GPT2LMHeadModel"), line)
    with (
        pytest.raises(RuntimeError, match=r"rank 1: has for argument 0 a tensor") if line.size() > 1 else nullcontext()
    ):
        model.generate(torch.full((1, 4), 3 + line.get_rank(), device=line.device_type), max_new_tokens=1)


@pytest.mark.ranks(2, 4)
def test_explain_predicts_the_bytes_that_are_sent(line, monkeypatch):
    from meshfuser._cli.explain import plan_for
    from meshfuser._reports.plan import Plan

    measured, connect = [], World.transport

    class Meter:
        def __init__(self, transport):
            self.transport = transport

        def __getattr__(self, name):
            def call(source, result, *counts, **options):
                measured.append((name, max(source.nbytes, result.nbytes)))
                return getattr(self.transport, name)(source, result, *counts, **options)

            return (lambda *_: None) if name.startswith("native") else call

    with torch.device("meta"):
        empty = tiny("GPT2LMHeadModel")
    predicted = Plan(plan_for(empty, (line.size(),), line.device_type, 16, None)).collectives
    model = meshfuser.parallelize(tiny("GPT2LMHeadModel"), line)
    monkeypatch.setattr(World, "transport", lambda self, *at: (Meter if at[1:] else lambda t: t)(connect(self, *at)))
    with torch.no_grad():
        model(torch.ones(1, 16, dtype=torch.long, device=line.device_type), use_cache=False)
    assert measured == [(x.kind, x.bytes) for x in predicted] and bool(measured) == (line.size() > 1)


def test_suggestions_for_a_function(line):
    mlp = meshfuser.compile(lambda x, up, down: (x @ up).relu() @ down)
    for tokens, expected in [(1, [Replicate(), Shard(1), Shard(0)]), (1 << 16, [Shard(0), Replicate(), Replicate()])]:
        inputs = [torch.empty(shape, device="meta") for shape in [(tokens, 512), (512, 2048), (2048, 512)]]
        assert line.size() == 1 or mlp.suggest_placements(line, *inputs) == [(p,) for p in expected]
