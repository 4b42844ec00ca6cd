"""Experts stay where they are, whether tokens are replicated or sharded."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import Replicate, Shard

import meshfuser
from meshfuser._comm.world import world
from support.dtensors import check, placed
from support.models import batch, held_share, tiny, values
from support.programs import assert_matches, kinds

pytestmark = [pytest.mark.mpi(min_size=2), pytest.mark.usefixtures("without_compiler")]
R, slow = Replicate(), pytest.mark.slow
ROUTINGS = [[3, 3, 9, 10, 14], [0, 0, 0, 0, 14], [14, 14, 14, 14, 14], [1, 2, 3, 4, 5]]
SIZES = {"num_key_value_heads": 2, "num_hidden_layers": 3, "intermediate_size": 256, "num_experts_per_tok": 2}
FAMILIES = {
    "MixtralForCausalLM": SIZES | {"num_local_experts": 5},
    "Qwen2MoeForCausalLM": SIZES
    | {"num_experts": 5, "moe_intermediate_size": 256, "shared_expert_intermediate_size": 16},
    "GptOssForCausalLM": SIZES | {"num_local_experts": 5, "head_dim": 4, "sliding_window": 3},
}
EXPERT_BYTES = 24 * 256 * 4  # of one matrix
EVERY_FAMILY = [pytest.param(name, marks=slow if i else ()) for i, name in enumerate(FAMILIES)]


def layer(x, up, down, ends):
    return torch._grouped_mm(F.sigmoid(torch._grouped_mm(x, up.mT, ends)), down.mT, ends)


def by_loops(x, up, down, ends):
    groups = itertools.pairwise([0, *ends.tolist()])
    parts = [F.sigmoid(x[start:end] @ up[i].T) @ down[i].T for i, (start, end) in enumerate(groups)]
    return F.pad(torch.cat(parts), (0, 0, 0, len(x) - int(ends[-1])))


@pytest.mark.parametrize(
    ("placements", "collectives"),
    [
        ((R, Shard(0), Shard(0)), ["all_reduce"]),
        ((R, Shard(1), Shard(2)), ["all_reduce"]),
        ((Shard(0), Shard(0), Shard(0)), ["all_to_all"] * 4),
        ((Shard(0), R, R), []),
    ],
)
def test_a_layer_under_each_routing(line, placements, collectives):
    compiled = meshfuser.compile(layer)
    for ends in ROUTINGS:
        wholes = [
            torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(14, 6), (5, 7, 6), (5, 6, 7)]
        ]
        wholes.append(torch.tensor(ends, dtype=torch.int32))
        sharded = [placed(x, line, p) for x, p in zip(wholes, [*placements, R], strict=True)]
        check(by_loops, wholes, sharded, frontend=lambda _: compiled)
    with torch.no_grad():
        assert kinds(compiled.plan(*sharded)) == collectives
        with pytest.raises(RuntimeError, match=r"offsets \[3, 2, 9, 9, 9\] must rise"):
            compiled(*sharded[:3], placed(torch.tensor([3, 2, 9, 9, 9], dtype=torch.int32), line, R))


def assert_same_gradients(model, plain, tolerance=5e-4):
    assert_matches(values(x.grad for x in model.parameters()), [x.grad for x in plain.parameters()], tolerance)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("plan", ["auto", pytest.param({"*.experts.*_proj": [Shard(0)]}, marks=slow, id="by expert")])
@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_replicated_tokens(line, family, plan):
    model, plain = meshfuser.parallelize(tiny(family, **FAMILIES[family]), line, plan), tiny(family, **FAMILIES[family])
    inputs = batch(plain) | {"output_router_logits": True}
    found = model(**{name: x.to(line.device_type) if torch.is_tensor(x) else x for name, x in inputs.items()})
    expected = plain(**inputs)
    found.loss.backward()
    expected.loss.backward()
    assert_matches(values([found.loss, found.aux_loss]), [expected.loss, expected.aux_loss], 2e-4)
    assert_same_gradients(model, plain)
    with torch.no_grad():
        assert (
            sum(x.bytes for x in model.plan(inputs["input_ids"][:1, :1].to(line.device_type)).collectives)
            < EXPERT_BYTES / 2
        )
    assert held_share(model) < 1.1 * -(-5 // line.size()) / 5


@pytest.mark.ranks(2)
@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_data_parallel_tokens_travel(line, family, monkeypatch):
    model, plain = (
        meshfuser.parallelize(tiny(family, **FAMILIES[family]), line, data_parallel="tp"),
        tiny(family, **FAMILIES[family]),
    )
    rank, sizes = line.get_rank(), []
    transport = world().transport(tuple(range(line.size())), model.device)
    for name in ("all_gather", "reduce_scatter"):
        original = getattr(transport, name)
        monkeypatch.setattr(
            transport,
            name,
            lambda a, b, *rest, f=original, **kw: sizes.append(max(a.nbytes, b.nbytes)) or f(a, b, *rest, **kw),
        )
    batches = [torch.randint(3, 53, (1 + replica, 2 + 3 * replica)) for replica in range(line.size())]
    mine = batches[rank].to(line.device_type)
    for _ in range(2):
        model(mine, labels=mine).loss.backward()
        torch.stack([plain(ids, labels=ids).loss for ids in batches]).mean().backward()
    tokens = model.generate(mine, min_new_tokens=1 + 2 * rank, max_new_tokens=1 + 2 * rank)  # some ranks finish early
    assert max(sizes) < EXPERT_BYTES
    assert torch.equal(
        tokens.cpu(), plain.generate(batches[rank], min_new_tokens=1 + 2 * rank, max_new_tokens=1 + 2 * rank)
    )
    assert_same_gradients(model, plain)
    assert kinds(model.plan(mine)).count("all_to_all") == 4 * 3


@pytest.mark.parametrize(
    "options",
    [
        {"data_parallel": "dp"},
        {"data_parallel": ["dp", "tp"], "plan": {"*.experts.*": [Replicate(), Shard(0)]}},
    ],
)
@pytest.mark.slow
def test_on_two_axes(grid, options):
    family = "MixtralForCausalLM"
    model, plain = (
        meshfuser.parallelize(tiny(family, **FAMILIES[family]), grid, **options),
        tiny(family, **FAMILIES[family]),
    )
    count = 2 if options["data_parallel"] == "dp" else 4
    batches = [torch.randint(3, 53, (2, 3 + replica)) for replica in range(count)]
    mine = batches[grid.get_rank() * count // 4].to(grid.device_type)
    model(mine, labels=mine).loss.backward()
    torch.stack([plain(ids, labels=ids).loss for ids in batches]).mean().backward()
    assert_same_gradients(model, plain)
    assert "all_to_all" in kinds(model.plan(mine))
