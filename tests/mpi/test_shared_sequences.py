"""Attention over a sharded sequence, and models with context parallelism."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import Replicate, Shard

import meshfuser
from meshfuser import FusionDefinition, ops
from meshfuser._runtime import attention_tiles, context
from meshfuser._sharding import joint
from support.dtensors import check, placed
from support.models import batch, tiny, values
from support.programs import assert_matches, kinds, shards, split

pytestmark = [pytest.mark.mpi(min_size=2), pytest.mark.usefixtures("without_compiler")]
slow = pytest.mark.slow


def random(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


@pytest.fixture(params=list(joint.Method), ids=lambda method: method.name.lower())
def method(request, monkeypatch):
    """Each method wherever it can serve, one head at a time."""

    def forced(sharing):
        possible = {
            joint.Method.RING: not sharing.has_bias,
            joint.Method.SWAP: not sharing.has_rows and sharing.heads // sharing.repeats % sharing.parts == 0,
        }
        return request.param if possible.get(request.param) else joint.Method.GATHER

    monkeypatch.setattr(joint.SequenceSharing, "method", property(forced))
    monkeypatch.setattr(context, "PIECE_ELEMENTS", 1)
    monkeypatch.setattr(attention_tiles, "MASK_ELEMENTS", 1)
    return request.param


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.sampled
def test_each_method_with_grouped_heads_and_uneven_lengths(line, method, is_causal):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=is_causal, enable_gqa=True)

    compiled, heads = meshfuser.compile(attend), 2 * line.size()
    for queries, keys in [(23, 23), (2, 2), (37, 37), (9, 14), (14, 5)]:
        wholes = [random(2, 2 * heads, queries, 8), random(2, heads, keys, 8), random(2, heads, keys, 8)]
        sharded = [placed(x, line, Shard(2)) for x in wholes]
        (output,) = check(attend, wholes, sharded, frontend=lambda _: compiled)
        assert output.placements == (Shard(2),)
    expected = {"GATHER": "all_gather", "RING": "send_recv", "SWAP": "all_to_all"}[method.name]
    assert set(kinds(compiled.plan(*sharded))) - {"all_to_all"} == {expected} - {"all_to_all"}


@pytest.mark.parametrize("cut", [(0,), (1, 2)])
def test_only_some_operands_are_sharded(line, cut):
    wholes = [random(1, 3, 11, 4) for _ in range(3)]
    sharded = [placed(x, line, Shard(2) if i in cut else Replicate()) for i, x in enumerate(wholes)]
    check(lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True), wholes, sharded)


@pytest.mark.parametrize("is_causal", [False, True])
def test_keys_whose_scores_are_all_minus_infinity(line, method, is_causal):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=is_causal)

    for hidden in [slice(6), slice(6, 12), slice(12)]:
        wholes = [torch.rand(1, line.size(), 12, 4, dtype=torch.float64) + 0.1 for _ in range(3)]
        wholes[1][:, :, hidden, 0] = -math.inf
        check(attend, wholes, [placed(x, line, Shard(2)) for x in wholes])


@pytest.mark.parametrize("value_size", [4, 12])
def test_values_of_another_head_size(line, value_size):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    wholes = [random(2, 1, 13, size) for size in (8, 8, value_size)]
    sharded = [placed(x, line, Shard(2)) for x in wholes]
    check(attend, wholes, sharded)
    assert "joint attention" in str(meshfuser.compile(attend).plan(*sharded))


@pytest.mark.parametrize("form", ["padding", "window", "huge"])
def test_masks(line, method, form):
    length, heads = 150, line.size()
    positions = torch.arange(length)
    mask = (positions >= torch.tensor([0, 90])[:, None])[:, None, None]
    if form == "window":
        mask = mask & (positions <= positions[:, None]) & (positions > positions[:, None] - 20)
    if form == "huge":
        mask = torch.where(mask, 0, -1e30).double()
    wholes = [*(random(2, heads, length, 4) for _ in range(3)), mask]
    sharded = [placed(x, line, Shard(2) if x is not mask else Replicate()) for x in wholes]
    check(F.scaled_dot_product_attention, wholes, sharded)


@pytest.mark.parametrize(("dropout", "is_padded"), [(0.0, True), (0.3, False), (0.3, True)])
def test_a_definition_gives_what_one_rank_does(mesh, device, method, dropout, is_padded):
    torch.manual_seed(0)
    wholes = [torch.randn(2, mesh.size, 141, size) for size in (8, 8, 4, 4)]
    wholes.append(torch.zeros(2, 1, 1, 141).index_fill(3, torch.arange(70), -math.inf))

    def run(mesh):
        with FusionDefinition() as fd:
            q, k, v, gradient, bias = (fd.from_pytorch(x, static_sizes=True) for x in wholes)
            options = {"dropout_p": dropout, "is_causal": True}
            output, logsumexp, seed, offset = ops.sdpfa_fwd(q, k, v, bias=bias if is_padded else None, **options)
            fd.add_output(output)
            if not is_padded:
                for x in ops.sdpfa_bwd(gradient, q, k, v, output, logsumexp, dropout, True, seed, offset, None):
                    fd.add_output(x)
            for x in (q, k, v) if mesh else ():
                split(x, mesh, 2, inner=bool(dropout))
        torch.manual_seed(1)
        return device.execute(fd, shards(fd, *wholes))

    assert_matches(run(mesh), run(None), tolerance=1e-4)  # an output that is not annotated is whole


def test_the_method_follows_the_cost():
    def method(heads, repeats, length, is_causal=True, has_bias=False):
        return joint.SequenceSharing(8, heads, repeats, length, length, 128, is_causal, has_bias, False).method.name

    assert method(32, 1, 65536) == "SWAP"
    assert method(32, 1, 65536, is_causal=False) == method(28, 7, 65536) == "RING"
    assert method(28, 7, 512) == method(28, 7, 65536, has_bias=True) == "GATHER"


def test_causal_work_is_equal():
    scores = [sum(position + 1 for run in runs for position in range(*run)) for runs in context._dealt(8192, 4)]
    assert len(set(scores)) == 1


def assert_same_step(model, plain, inputs, device):
    found, expected = model(**{name: x.to(device) for name, x in inputs.items()}), plain(**inputs)
    found.loss.backward()
    expected.loss.backward()
    assert_matches(values([found.loss, found.logits]), [expected.loss, expected.logits], tolerance=2e-4)
    assert_matches(values(x.grad for x in model.parameters()), [x.grad for x in plain.parameters()], tolerance=2e-4)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("LlamaForCausalLM", {"num_hidden_layers": 3}),
        ("MistralForCausalLM", {"num_key_value_heads": 2, "sliding_window": 3}),
        ("MixtralForCausalLM", {"num_key_value_heads": 2}),
        ("GPT2LMHeadModel", {}),
        ("BertForMaskedLM", {}),
    ],
)
@slow
def test_a_model_with_padding_and_new_lengths(line, family, changes):
    model, plain = meshfuser.parallelize(tiny(family, **changes), line, context_parallel="tp"), tiny(family, **changes)
    assert_same_step(model, plain, batch(plain), line.device_type)
    for shape in [(3, 12), (2, 17), (1, 2)]:
        ids = torch.randint(3, 53, shape)
        assert_same_step(model, plain, {"input_ids": ids, "labels": ids}, line.device_type)
    ids = torch.randint(3, 53, (2, 17))
    assert "joint attention" in str(model.plan(ids.to(line.device_type)))
    if plain.can_generate():
        tokens = model.generate(ids.to(line.device_type), max_new_tokens=2)
        assert torch.equal(tokens.cpu(), plain.generate(ids, max_new_tokens=2))


def test_with_data_and_tensor_parallelism(cube):
    def make():
        return tiny("LlamaForCausalLM", num_key_value_heads=2)

    model, plain = meshfuser.parallelize(make(), cube, data_parallel="pp", context_parallel="dp"), make()
    batches = [torch.randint(3, 53, (2 + replica, 9 + 4 * replica)) for replica in range(2)]
    mine = batches[cube.get_local_rank("pp")].to(cube.device_type)
    model(mine, labels=mine).loss.backward()
    torch.stack([plain(ids, labels=ids).loss for ids in batches]).mean().backward()
    assert_matches(values(x.grad for x in model.parameters()), [x.grad for x in plain.parameters()], tolerance=2e-4)
    plan = model.plan(mine)
    assert {axis for x in plan.collectives for axis in x.mesh_axes} == {"x", "y", "z"} and "joint attention" in str(
        plan
    )


@pytest.mark.ranks(2)
def test_refusals(line):
    for model, options, message in [
        (tiny("LlamaForCausalLM"), {"context_parallel": "cp"}, "context_parallel names the axis 'cp'"),
        (tiny("LlamaForCausalLM"), {"context_parallel": "tp", "data_parallel": "tp"}, "share a mesh axis"),
        (tiny("ViTForImageClassification"), {"context_parallel": "tp"}, "takes pixel_values"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            meshfuser.parallelize(model, line, **options)
