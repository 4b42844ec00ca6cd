"""Whatever is done to a sharded parameter has the effect that it has on a plain one."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor, Shard

import meshfuser
from meshfuser._base import _torch
from meshfuser._core import checks_started
from support.models import tiny, values
from support.programs import assert_matches

pytestmark = [pytest.mark.mpi, pytest.mark.ranks(2)]
PINS = {"0.weight": [Shard(0)], "0.bias": [Shard(0)], "2.weight": [Shard(1)]}


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 5))


def twins(mesh):
    return meshfuser.parallelize(mlp(), mesh, PINS), mlp().to(mesh.device_type)


def loss_of(model, scale=1.0):
    return model(torch.linspace(-1, 1, 12, device=model[0].weight.device).view(3, 4)).square().sum() * scale


def assert_alike(model, plain, tolerance=None):
    assert_matches(values(model.parameters()), values(plain.parameters()), tolerance)


def write_through_an_old_view(w):
    column, row = w[:, 1], w[2]
    w.mul_(2)
    column.add_(row.sum())
    w[0] = row


WRITES = [
    lambda w: w.__setitem__((slice(1, None, 2), [0, 3]), 5.0),
    lambda w: w.__setitem__(w > 0.3, 0.0),
    lambda w: w.data[3:].fill_(1),
    lambda w: w[2].data.zero_(),
    lambda w: w.T[1].mul_(3),
    lambda w: w.view(-1)[5:20].neg_(),
    lambda w: [row.add_(i) for i, row in enumerate(w)],
    lambda w: w.split(2, 1)[1].copy_(w[:, :2]),
    lambda w: w.fill_diagonal_(2.0),
    lambda w: w[:, :2].contiguous().zero_(),
    lambda w: w.index_fill_(0, torch.tensor([1, 4], device=w.device), 0.5),
    lambda w: w.mul_(torch.arange(w.shape[1], device=w.device)),
    lambda w: w.div_(w.norm(dim=1, keepdim=True) + 1),
    lambda w: torch.clamp(w, -0.1, 0.1, out=w),
    lambda w: meshfuser.compile(lambda x: x.add_(1))(w[1:3]),
    lambda w: setattr(w, "data", w.data.flip(0) * 2),
    lambda w: w.set_(w * 2),
    write_through_an_old_view,
    nn.init.eye_,
    nn.init.orthogonal_,
    nn.init.trunc_normal_,
    lambda w: nn.init.sparse_(w, 0.3),
    lambda w: nn.init.kaiming_uniform_(w, generator=torch.Generator(w.device).manual_seed(3)),
]


@pytest.mark.ranks(2, 3)
def test_writes(line):
    model, plain = twins(line)
    for number, write in enumerate(WRITES):
        for each in model, plain:
            torch.manual_seed(number)
            with torch.no_grad():
                write(each[0].weight), write(each[2].weight)
        assert_alike(model, plain)
    assert_matches([loss_of(model)], [loss_of(plain)])
    if line.size() > 1:
        assert len(model[0].weight.to_local()) < 7
        assert isinstance(model[0].weight, DTensor) == _torch.DISPATCHES_TO_DTENSOR_SUBCLASSES


def test_random_values_are_the_first_ranks(line):
    model, plain = twins(line)
    for each, seed in (model, line.get_rank()), (plain, 0):
        torch.manual_seed(seed)
        nn.init.normal_(each[0].weight)
    assert_alike(model, plain)


def test_a_view_is_a_whole_tensor_that_one_rank_may_read(line):
    model, plain = twins(line)
    view, expected = model[0].weight.detach().T[1:], plain[0].weight.detach().T[1:]
    masked = model[0].weight[model[0].weight > 0]
    if line.get_rank() == 0:
        torch.save(view, file := io.BytesIO()), file.seek(0)
        found = [view * 1, torch.load(file), torch.tensor(view.tolist()), torch.tensor(view.cpu().numpy()), masked]
        assert_matches(values(found), values([*[expected] * 4, plain[0].weight[plain[0].weight > 0]]))


def test_what_needs_all_values_or_the_memory(line):
    model, plain = twins(line)
    weight, other = model[0].weight.detach(), plain[0].weight.detach().clone()
    other[-1, -1] += 1
    assert torch.equal(weight, plain[0].weight) and not torch.equal(weight, other)
    assert weight.cpu().numpy().tolist() == weight.tolist() == plain[0].weight.tolist()
    plain[0].weight.data = weight.clone()
    assert_matches([loss_of(plain)], [loss_of(model)])
    if line.size() > 1:
        with pytest.warns(UserWarning, match="does not follow the larger tensor"):
            nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(model.parameters()), model.parameters())


def test_torch_compile_around_the_model(line):
    model, plain = twins(line)
    for each in torch.compile(model, backend="aot_eager"), plain:
        each(torch.ones(2, 4, device=line.device_type)).sum().backward()
    assert_matches(*(values(x.grad for x in each.parameters()) for each in (model, plain)))


def test_modules_within_the_model_and_penalties_on_weights(line):
    model, plain = twins(line)
    for each in model, plain:
        part = each[0](torch.ones(2, 4, device=line.device_type)).sum()
        (part + each[2].weight[1:3].square().sum() + each[0].weight.abs().mean() + loss_of(each)).backward()
        torch.optim.SGD(each.parameters(), 0.1, foreach=True).step()
    assert_alike(model, plain)


def test_casts_and_new_shapes_after_a_step(line):
    model, plain = twins(line)
    for each in model, plain:
        (loss := loss_of(each)).backward()
        each.double().float().zero_grad()
        each[0].weight.data, each[0].bias.data = each[0].weight.data[:5], each[0].bias.data[:5].clone()
        each[2].weight.data = each[2].weight.data[:, :5]
        loss_of(each).backward()
    assert loss.requires_grad
    assert_matches(*(values(x.grad for x in each.parameters()) for each in (model, plain)))


def halve_gradient(weight):
    weight.grad.mul_(0.5)


OPTIMIZERS = {
    "fused AdamW": lambda ps: torch.optim.AdamW(ps, torch.tensor(0.01), amsgrad=True, fused=True),
    "fused SGD": lambda ps: torch.optim.SGD(ps, 0.01, momentum=0.9, fused=True),
    "foreach Adam": lambda ps: torch.optim.Adam(ps, 0.01, weight_decay=0.1, amsgrad=True, foreach=True),
    "foreach RMSprop": lambda ps: torch.optim.RMSprop(ps, 0.01, momentum=0.5, centered=True, foreach=True),
    "Adagrad": lambda ps: torch.optim.Adagrad(ps, 0.1, initial_accumulator_value=0.1, foreach=True),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_and_hooks_from_before_sharding_work_shard_by_shard(line, name):
    model, plain = mlp().to(line.device_type), mlp().to(line.device_type)
    optimizers = [OPTIMIZERS[name](each.parameters()) for each in (model, plain)]
    for each, optimizer in zip((model, plain), optimizers, strict=True):
        each[0].weight.register_hook(lambda gradient: gradient * 3)
        each[2].weight.register_post_accumulate_grad_hook(halve_gradient)
        for step in range(3):
            if step == 1 and each is model:
                meshfuser.parallelize(model, line, PINS)
            loss_of(each).backward()
            checks = checks_started()
            optimizer.step(), optimizer.zero_grad(set_to_none=False)
            assert checks_started() == checks
    assert_alike(model, plain, 1e-4)


@pytest.mark.parametrize("fused", [False, True])
def test_a_gradient_that_overflows_on_one_rank_makes_all_skip_the_step(line, fused):
    model, plain = twins(line)
    scales = []
    for each in model, plain:
        optimizer = torch.optim.AdamW(each.parameters(), 0.01, fused=fused)
        scaler = torch.amp.GradScaler(line.device_type, growth_interval=2)
        for step in range(4):
            scaler.scale(loss_of(each)).backward()
            if step == 1:
                each[0].weight.grad[6, 0] = torch.inf
            if step == 2:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(each.parameters(), 0.1, foreach=True)
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
            scales.append(scaler.get_scale())
    assert scales[:4] == scales[4:] == [65536, 32768, 32768, 65536]
    assert_alike(model, plain, 1e-4)


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.slow
def test_resizing_embeddings(line, is_tied):
    plain = tiny("LlamaForCausalLM", num_hidden_layers=1, tie_word_embeddings=is_tied).to(line.device_type)
    model = meshfuser.parallelize(copy.deepcopy(plain), line, {"*embed_tokens.weight": [Shard(0)]})
    ids = torch.tensor([[5, 54, 56]], device=line.device_type)
    for each in model, plain:
        torch.manual_seed(1)
        each.resize_token_embeddings(57, mean_resizing=is_tied)
        each(ids, labels=ids).loss.backward()
    assert_matches(*(values(x.grad for x in each.parameters()) for each in (model, plain)), 1e-3)
    assert line.size() == 1 or len(model.get_input_embeddings().weight.to_local()) < 57
