"""A sharded Hugging Face model takes the calls that the plain one takes, by whichever way is right for each."""

import copy
import warnings

import pytest
import torch
from torch import nn

import meshfuser
from support.models import held_share, tiny, transformers, values
from support.programs import assert_matches

pytestmark = [pytest.mark.mpi, pytest.mark.ranks(2)]
TOLERANCE = 2e-4


def twins(mesh, family="LlamaForCausalLM", **changes):
    plain = tiny(family, **{"num_hidden_layers": 1} | changes).to(mesh.device_type)
    return meshfuser.parallelize(copy.deepcopy(plain), mesh), plain


def tokens(mesh, *shape):
    return torch.randint(3, 53, shape).to(mesh.device_type)


def assert_same(function, models):
    assert_matches(*(values(function(model)) for model in models), TOLERANCE)


@pytest.mark.parametrize("family", ["LlamaModel", "LlamaForCausalLM"])
@pytest.mark.filterwarnings("ignore:meshfuser runs some calls")
def test_the_cache_of_a_call_with_default_arguments_can_be_passed_on(line, family):
    ids, models = tokens(line, 1, 6), twins(line, family)

    def two_calls(model):
        first, cache = model(ids[:, :5], return_dict=False)
        return [first, model(ids[:, 5:], past_key_values=cache)[0]]

    assert_same(two_calls, models)
    cache = models[0](ids[:, :5]).past_key_values
    nn.init.zeros_(models[0].get_input_embeddings().weight)
    with pytest.raises(RuntimeError, match="this call kept no cache"):
        models[0](ids[:, 5:], past_key_values=cache)


def test_a_cache_is_not_made_up_from_later_state(line):
    ids, model = tokens(line, 1, 6), twins(line, "LlamaModel")[0]
    cache = model(ids[:, :5]).past_key_values
    model.norm.variance_epsilon = 0.5
    with pytest.raises(RuntimeError, match="this call kept no cache"):
        model(ids[:, 5:], past_key_values=cache)


def test_positions_that_start_again_mean_what_they_do_in_eager_mode(line):
    ids, models = tokens(line, 1, 6), twins(line)
    positions = torch.arange(6, device=ids.device)[None] % 3
    assert_same(lambda m: [m(ids, position_ids=positions, use_cache=x).logits for x in (None, False)], models)


@torch.no_grad()
@pytest.mark.slow
def test_a_cache_that_is_read_and_edited(line):
    ids = tokens(line, 1, 5)

    def edited(model):
        cache = model(ids).past_key_values
        cache.layers[0].values[:, :, -1] = 0
        found = [cache.layers[0].keys * 1, model(ids[:, :1], past_key_values=cache).logits]
        rebuilt = transformers.DynamicCache([(layer.keys * 1, layer.values * 1) for layer in cache.layers])
        cache.layers[0].keys, cache.layers[0].values = (x[:, :, -2:] for x in next(iter(cache))[:2])
        return [*found, *(model(ids[:, :1], past_key_values=x).logits for x in (rebuilt, cache))]

    with warnings.catch_warnings(action="ignore"):
        assert_same(edited, twins(line))


def test_the_gradient_at_an_activation(line):
    ids, models = tokens(line, 1, 5), twins(line)
    output = models[0](ids, labels=ids)
    output.logits.retain_grad()
    with pytest.raises(RuntimeError, match="call retain_grad.. from a forward hook"):
        output.loss.backward()

    def saliency(model):
        seen = []
        model.model.norm.register_forward_hook(lambda module, args, out: out.retain_grad() or seen.append(out))
        model(ids, labels=ids).loss.backward()
        return [seen[0].grad]

    with warnings.catch_warnings(action="ignore"):
        assert_same(saliency, models)


def test_a_classifier_with_padding(line):
    ids = tokens(line, 2, 5)
    ids[1, 3:] = 0
    assert_same(lambda model: [model(ids, ids != 0).logits], twins(line, "LlamaForSequenceClassification"))


def test_no_batch_builds_a_matrix_for_its_mask(line):
    model, ids = twins(line, max_position_embeddings=256)[0], tokens(line, 2, 131)
    mask, positions = torch.ones_like(ids), torch.arange(131, device=ids.device)[None]
    for more in {}, {"attention_mask": mask}, {"position_ids": positions}:
        assert "131, 131]" not in str(model.plan(ids, labels=ids, **more))
    mask[0, -1] = 0
    steps = str(model.plan(ids, attention_mask=mask)).partition("steps of rank")[2].splitlines()
    assert all(" = view(" in step for step in steps if "131, 131]" in step)


@torch.no_grad()
@pytest.mark.slow
def test_what_the_sharded_cache_cannot_serve_is_compiled_with_an_ordinary_one(line, without_compiler):
    ids, models = tokens(line, 1, 5), twins(line)

    def hidden_states(model):
        options = {"max_new_tokens": 3, "output_hidden_states": True, "return_dict_in_generate": True}
        return [step[-1] for step in model.generate(ids, **options).hidden_states]

    def a_sharded_cache_and_then_an_option(model):
        cache = model(ids).past_key_values
        return model(ids[:, :2], past_key_values=cache, output_hidden_states=True).hidden_states

    with warnings.catch_warnings(record=True, action="always") as said:
        assert_same(hidden_states, models)
        assert_same(a_sharded_cache_and_then_an_option, models)
    assert not any("op by op" in str(x.message) for x in said)


LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0, 1.1], "long_factor": [2.0, 4.0]}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("Phi3ForCausalLM", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 36}),
        ("OPTForCausalLM", {"ffn_dim": 32, "word_embed_proj_dim": 24}),
        ("LlamaForCausalLM", {"is_causal": False}),
    ],
)
@torch.no_grad()
@pytest.mark.slow
def test_prompts_that_would_come_out_otherwise_in_pieces(line, family, changes):
    ids, models = tokens(line, 1, 40), twins(line, family, **changes)
    mask = (torch.arange(40, device=ids.device) >= 2 * (family == "OPTForCausalLM")).long()[None]
    assert_same(lambda model: [model(ids, attention_mask=mask).logits[:, 2:]], models)


@torch.no_grad()
def test_a_hook_sees_the_whole_prompt(line):
    ids = tokens(line, 1, 40)

    def steered(model):
        seen = []
        model.model.norm.register_forward_hook(lambda module, args, out: seen.append(out) or out - out.mean(1, True))
        return [model(ids).logits, *seen]

    assert_same(steered, twins(line))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("MambaForCausalLM", {"state_size": 4}),
        ("T5ForConditionalGeneration", {"num_decoder_layers": 1, "d_kv": 4, "d_ff": 8, "decoder_start_token_id": 0}),
    ],
)
@pytest.mark.slow
def test_models_with_caches_of_their_own_generate(line, family, changes):
    ids, (model, plain) = tokens(line, 1, 4), twins(line, family, **changes)
    assert torch.equal(*(each.generate(ids, max_new_tokens=3) for each in (model, plain)))
    assert model.generation_config == plain.generation_config


class Gated(nn.Module):
    """It chooses a layer by the values of its input, so it has no trace."""

    def __init__(self):
        super().__init__()
        self.layers, self.dropout, self.calls = nn.ModuleList([nn.Linear(6, 8), nn.Linear(6, 8)]), nn.Dropout(), 0

    def forward(self, x):
        self.calls += 1
        return self.dropout(self.layers[int(x.sum() > 0)](x)) @ self.layers[0].weight


def test_a_model_that_cannot_be_traced_trains(line, sent):
    plain, x = Gated().to(line.device_type), torch.rand(3, 6).to(line.device_type)
    model = meshfuser.parallelize(copy.deepcopy(plain), line, example_inputs=x)

    def step(each):
        torch.manual_seed(line.get_rank() if each is model else 0)
        (each(x) + each(-x)).square().sum().backward()
        return [x.grad for x in each.parameters()]

    with warnings.catch_warnings(action="ignore"):
        assert_same(step, (model, plain))
    assert model.calls == 2
    assert line.size() == 1 or (held_share(model) < 0.7 and len(model.layers[1].weight.grad.to_local()) < 8)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.slow
def test_checkpointed_layers(line, reentrant):
    ids = tokens(line, 1, 5)

    def gradients(model):
        model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
        model(ids, labels=ids).loss.backward()
        return [x.grad for x in model.parameters()]

    assert_same(gradients, twins(line))


def test_each_rank_with_its_own_batch_is_told_so(line):
    if line.size() == 1:
        pytest.skip("needs two ranks")
    ids, models = tokens(line, 1, 5), twins(line)
    for grad_mode in torch.enable_grad, torch.no_grad:
        with grad_mode():
            with pytest.raises(RuntimeError, match="input_ids"):
                models[0]((ids + line.get_rank()) % 53)
            assert_same(lambda model: [model(ids).logits], models)


def test_layers_that_are_visited_in_the_order_of_a_set(line):
    """Gemma makes its rotary tables so, and ranks hash strings differently."""

    class Tables(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(4, 4)
            self.register_buffer("near", torch.ones(4)), self.register_buffer("far", torch.rand(1))

        def forward(self, x):
            names = ["near", "far"][:: 1 if line.get_rank() % 2 else -1]
            tables = {name: (x * getattr(self, name)).cos() for name in names}
            return self.linear(x) * tables["near"] * tables["far"]

    plain, x = Tables().to(line.device_type), torch.rand(3, 4).to(line.device_type)
    model = meshfuser.parallelize(copy.deepcopy(plain), line, {"linear.weight": [torch.distributed.tensor.Shard(0)]})
    assert_same(lambda each: torch.autograd.grad(each(x).sum(), list(each.parameters())), (model, plain))
