"""Each rank passes a batch of its own. The oracle is one process that averages the losses of all the batches."""

import copy
import weakref
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.utils.checkpoint import checkpoint

import meshfuser
from meshfuser._models.data_parallel.store import Store
from support.models import held_share, tiny, values

pytestmark = [pytest.mark.mpi(min_size=2), pytest.mark.ranks(2, 3), pytest.mark.usefixtures("without_compiler")]
CLOSE = {"rtol": 2e-4, "atol": 2e-5}
REPLICATED = {"*": [Replicate()]}


def named_mesh(device, *shape, names=("dp", "tp")):
    return meshfuser.init_device_mesh(shape, device=device.device, mesh_dim_names=names[: len(shape)])


@pytest.fixture
def mesh(multidevice_test, device):
    return named_mesh(device, multidevice_test.size)


@pytest.fixture
def grid(multidevice_test, device):
    if multidevice_test.size != 4:
        pytest.skip("needs 4 ranks")
    return named_mesh(device, 2, 2)


def pair(plain, mesh, plan="auto", data_parallel="dp", **options):
    return meshfuser.parallelize(copy.deepcopy(plain), mesh, plan, data_parallel=data_parallel, **options), plain


def texts(count, seed=0):
    """The second is padded, so its rank's program has a mask that the others' lack."""
    generator = torch.Generator().manual_seed(seed)
    rows = [torch.randint(3, 53, (1 + (i + seed) % 3, 5 + 2 * i + seed), generator=generator) for i in range(count)]
    batches = [{"input_ids": ids, "labels": ids} for ids in rows]
    batches[1]["attention_mask"] = (torch.arange(rows[1].shape[1]) < 4).long().expand_as(rows[1])
    return batches


def text_loss(model, batch):
    return model(**{name: x.to(model.device) for name, x in batch.items()}).loss


def backward_both(model, plain, batches, mine, loss_of=text_loss, **close):
    loss = loss_of(model, batches[mine])
    loss.backward()
    losses = [loss_of(plain, batch) for batch in batches]
    torch.stack(losses).mean().backward()
    torch.testing.assert_close(loss.cpu(), losses[mine], **close or CLOSE)


def assert_same_gradients(model, plain, **close):
    assert [x.grad is None for x in model.parameters()] == [x.grad is None for x in plain.parameters()]
    got, expected = ([x.grad for x in each.parameters() if x.grad is not None] for each in (model, plain))
    torch.testing.assert_close(values(got), expected, **close or CLOSE)


def assert_trains_alike(model, plain, count, mine, steps=2):
    optimizers = [torch.optim.SGD(each.parameters(), 0.1, momentum=0.9) for each in (model, plain)]
    for step in range(steps):
        backward_both(model, plain, texts(count, step), mine)
        assert_same_gradients(model, plain)
        norms = [nn.utils.clip_grad_norm_(each.parameters(), 0.5).item() for each in (model, plain)]
        assert norms[0] == pytest.approx(norms[1], rel=1e-4)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(values(model.parameters()), values(plain.parameters()), **CLOSE)


class Routed(nn.Module):
    """Takes the blocks that a call names. If it `peeks` at values, it cannot be traced."""

    def __init__(self, count=4, width=6):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(11, width)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(count))
        self.gain = nn.Parameter(torch.randn(width))

    def forward(self, x, route=None, peeks=False):
        if peeks and x.sum() > 1e9:
            raise ValueError
        x = x if x.is_floating_point() else self.table(x)
        for number in range(len(self.blocks)) if route is None else route:
            x = x + self.blocks[number](x)
        return x * (1 + self.gain) + self.gain[0]


def tokens(count, seed=0):
    return [torch.randint(11, (2 + i,), generator=torch.Generator().manual_seed(seed + i)) for i in range(count)]


def routed_loss(model, batch):
    ids, *options = batch if isinstance(batch, tuple) else [batch]
    return model(ids.to(model.gain.device), *options).square().mean()


@pytest.mark.ranks(3)
def test_ragged_batches_train_as_one_process_does(mesh, multidevice_test):
    model, plain = pair(tiny("LlamaForCausalLM", num_hidden_layers=4), mesh)
    assert held_share(model) < 1.1 / mesh.size()
    assert_trains_alike(model, plain, mesh.size(), multidevice_test.rank)


@pytest.mark.parametrize("plan", ["auto", pytest.param({"*": [Replicate(), None]}, marks=pytest.mark.slow)])
def test_beside_tensor_parallelism(grid, plan):
    model, plain = pair(tiny("GPT2LMHeadModel"), grid, plan)
    assert held_share(model) < (0.33 if plan == "auto" else 0.66)
    assert_trains_alike(model, plain, 2, grid.get_local_rank("dp"), steps=1)
    ids = torch.ones(1, 4, dtype=torch.long, device=model.device)
    found = {(x.kind, x.mesh_axes) for x in model.plan(ids).collectives}
    assert ("all_reduce", ("x",)) in found
    assert (("all_gather", ("y",)) in found) == (plan == "auto")


def test_hybrid_sharding_scatters_along_one_axis_and_averages_along_the_other(grid, multidevice_test, sent):
    model, plain = pair(Routed(), grid, {"*": [Replicate(), Shard(0)]}, ("dp", "tp"))
    with model.no_sync():
        backward_both(model, plain, tokens(4), multidevice_test.rank, routed_loss)
    assert set(sent) == {"all_gather", "reduce_scatter"}
    backward_both(model, plain, tokens(4, 9), multidevice_test.rank, routed_loss)
    assert "all_reduce" in sent
    assert_same_gradients(model, plain)


def test_replicated_parameters_send_nothing_until_a_backward_outside_no_sync(mesh, multidevice_test, sent):
    model, plain = pair(Routed(), mesh, REPLICATED)
    sent.clear()
    for step in range(3):
        with model.no_sync() if step < 2 else nullcontext():
            # The last one leaves out blocks that have gradients from the earlier ones.
            batches = [(ids, (0, 1, 2) if step < 2 else (1,)) for ids in tokens(mesh.size(), step)]
            backward_both(model, plain, batches, multidevice_test.rank, routed_loss)
        assert set(sent) == (set() if step < 2 else {"all_reduce"})
    assert_same_gradients(model, plain)
    if multidevice_test.rank == 0:
        with torch.no_grad():
            torch.testing.assert_close(routed_loss(model, tokens(1)[0]).cpu(), routed_loss(plain, tokens(1)[0]))


@pytest.mark.filterwarnings("ignore:meshfuser runs some calls")
@pytest.mark.parametrize("plan", ["auto", REPLICATED, {"*.weight": [Shard(1)], "*.bias": [Replicate()]}])
@pytest.mark.parametrize("peeker", [None, 1])
def test_ranks_may_take_different_ways_through_a_model(mesh, multidevice_test, plan, peeker):
    plain = Routed()
    plain.blocks[1][0].weight.requires_grad_(False)
    model, _ = pair(plain, mesh, plan)
    routes = [(0, 1), (2, 1, 0, 2), ()]  # nobody takes block 3
    batches = [(ids, routes[i % 3], i == peeker) for i, ids in enumerate(tokens(mesh.size()))]
    for _ in range(2):
        backward_both(model, plain, batches, multidevice_test.rank, routed_loss)
    assert_same_gradients(model, plain)


@pytest.mark.parametrize("plan", ["auto", REPLICATED])
def test_parameters_that_are_used_outside_the_model_are_averaged_too(mesh, multidevice_test, plan):
    def loss_of(model, ids):
        gain = model.gain.full_tensor() if hasattr(model.gain, "full_tensor") else model.gain
        outputs = model(model.table(ids.to(model.gain.device)))
        penalty = model.blocks[0][0].weight.square().sum() * len(ids)
        return model.blocks[3](outputs * gain).sum() + model(outputs).mean() + penalty

    model, plain = pair(Routed(), mesh, plan)
    backward_both(model, plain, tokens(mesh.size()), multidevice_test.rank, loss_of)
    assert_same_gradients(model, plain)


@pytest.mark.parametrize(
    "term",
    [
        lambda m, x: (m.gain - x.mean()).square(),
        lambda m, x: (m.gain.exp() / len(x)).square(),
        lambda m, x: (m.gain.sigmoid() * m(x).mean(0)).sum().square(),
        lambda m, x: (3 * m.gain).tanh() * m(x).sum(),
        lambda m, x: m(m.gain + x[0]) + m(m.gain) * len(x),
    ],
)
def test_a_parameter_meets_a_ranks_own_values_as_a_whole(mesh, multidevice_test, term):
    def loss_of(model, x):
        return term(model, x.to(model.gain.device)).sum()

    (model, plain), batches = pair(Routed(), mesh), [torch.randn(2 + i, 6) for i in range(mesh.size())]
    backward_both(model, plain, batches, multidevice_test.rank, loss_of)
    assert_same_gradients(model, plain)
    with torch.no_grad():
        mine = batches[multidevice_test.rank]
        torch.testing.assert_close(loss_of(model, mine).cpu(), loss_of(plain, mine), **CLOSE)
    with pytest.raises(RuntimeError, match="each rank's own values"):
        model.gain.exp().add_(multidevice_test.rank)


@pytest.mark.filterwarnings("ignore:meshfuser runs some calls")
@pytest.mark.parametrize("plan", ["auto", REPLICATED])
def test_ranks_may_run_different_numbers_of_reentrant_checkpoints(mesh, multidevice_test, plan):
    class Checkpointed(Routed):
        def forward(self, ids):
            x = self.table(ids)
            for block in self.blocks[: int((ids >= 0).sum())]:
                x = checkpoint(block, x, use_reentrant=True)
            return x

    model, plain = pair(Checkpointed(), mesh, plan)
    backward_both(model, plain, tokens(mesh.size()), multidevice_test.rank, routed_loss)
    assert_same_gradients(model, plain)


def test_hooks_and_autograd_grad_see_a_ranks_own_gradient(mesh, multidevice_test):
    (model, plain), batches, seen = pair(Routed(), mesh), tokens(mesh.size()), []
    own = [torch.autograd.grad(routed_loss(x, batches[multidevice_test.rank]), x.gain) for x in (model, plain)]
    torch.testing.assert_close(values(own[0]), own[1], **CLOSE)
    assert all(x.grad is None for x in model.parameters())
    for each in model, plain:
        each.gain.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1) * 2)
    model.table.weight.register_post_accumulate_grad_hook(lambda x: seen.extend(values([x.grad])))
    routed_loss(model, batches[multidevice_test.rank]).backward()
    for batch in batches:
        routed_loss(plain, batch).backward()
    for x in plain.parameters():
        x.grad /= len(batches)
    assert_same_gradients(model, plain)
    torch.testing.assert_close(seen, [plain.table.weight.grad], **CLOSE)


def test_an_added_parameter_gets_the_first_ranks_values_and_the_mean_gradient(mesh, multidevice_test):
    model, plain = pair(Routed(), mesh)
    for each, seed in (model, multidevice_test.rank), (plain, 0):
        torch.manual_seed(seed)
        each.blocks.append(nn.Linear(6, 6).to(each.gain.device))
        each.table = nn.Embedding(11, 6).to(each.gain.device)
    backward_both(model, plain, tokens(mesh.size()), multidevice_test.rank, routed_loss)
    assert_same_gradients(model, plain)


@pytest.mark.parametrize(("count", "autocasts"), [(4, True), (40, False)])
def test_a_rank_holds_two_layers_gathered_weights_at_most(mesh, multidevice_test, monkeypatch, count, autocasts):
    def loss_of(model, batch):
        with torch.autocast(model.gain.device.type, torch.bfloat16, autocasts):
            return routed_loss(model, batch)

    def fetch(self, numbers):
        tensors = original(self, numbers)
        fetched.extend(weakref.ref(x.untyped_storage()) for x in tensors if x.shape == (6, 6))
        return tensors

    def prefetch(self, numbers):
        original_prefetch(self, numbers)
        counts.append(sum(x() is not None for x in fetched) + len(self._gathers))

    original, original_prefetch, fetched, counts, saved = Store.fetch, Store.prefetch, [], [], []
    monkeypatch.setattr(Store, "fetch", fetch)
    monkeypatch.setattr(Store, "prefetch", prefetch)
    model, plain = pair(Routed(count), mesh)
    close = {"rtol": 0.05, "atol": 0.05} if autocasts else {"rtol": 1e-3, "atol": 1e-3}
    backward_both(model, plain, tokens(mesh.size()), multidevice_test.rank, loss_of, **close)
    assert_same_gradients(model, plain, **close)
    assert len(fetched) == 2 * count and max(counts) == 2
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        loss_of(model, tokens(1)[0])
    assert not [x for x in saved if x.shape == (6, 6) and not hasattr(x, "to_local")]


@pytest.mark.ranks(2)
def test_each_rank_generates_its_own_text_to_its_own_length(mesh, multidevice_test):
    (model, plain), rank = pair(tiny("LlamaForCausalLM"), mesh), multidevice_test.rank
    ids, count = torch.arange(3, 6 + 2 * rank)[None], 2 + 5 * rank
    options = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False}
    assert model.generate(ids.to(model.device), **options).tolist() == plain.generate(ids, **options).tolist()


def test_a_failure_on_one_rank_raises_on_all_and_training_goes_on(mesh, multidevice_test):
    (model, plain), is_last = pair(Routed(), mesh), multidevice_test.rank == mesh.size() - 1
    with pytest.raises((RuntimeError, IndexError), match="out of range"):
        routed_loss(model, (tokens(1)[0], (0, 9 if is_last else 1)))
    loss = routed_loss(model, tokens(1)[0])
    with pytest.raises(RuntimeError, match="as often as the others"):
        routed_loss(model, tokens(1)[0]) if is_last else loss.backward()
    backward_both(model, plain, tokens(mesh.size()), multidevice_test.rank, routed_loss)
    assert_same_gradients(model, plain)


def test_an_axis_that_the_mesh_lacks_is_named(mesh):
    with pytest.raises(RuntimeError, match="the axis 'data', but the mesh's axes are named 'dp'"):
        meshfuser.parallelize(Routed(), mesh, data_parallel="data")
