"""What a training step leaves out to save memory: the gathering of logits, and the activations of layers."""

import copy
import itertools
import pickle
import time
from unittest import mock

import pytest
import torch

import meshfuser
from meshfuser._comm.lending import lender
from meshfuser._comm.world import world
from meshfuser._core import DeviceMesh
from meshfuser._models.roles import Role, candidates
from meshfuser._models.spec import shard_of
from meshfuser._runtime import memory
from meshfuser._runtime.pool import POOL
from support.models import batch, tiny, values

pytestmark = [pytest.mark.mpi, pytest.mark.ranks(2), pytest.mark.usefixtures("without_compiler")]
CLOSE = {"rtol": 2e-4, "atol": 2e-5}


def pair(line, family="LlamaForCausalLM", how=None, **options):
    plain = tiny(family, **options)
    return meshfuser.parallelize(copy.deepcopy(plain), line, **how or {}), plain


def run(model, **options):
    return model(**{name: x.to(model.device) for name, x in batch(model).items()}, **options)


def gradients(model):
    return values(x.grad for x in model.parameters())


def test_logits_are_gathered_only_for_a_caller_that_reads_them(line, multidevice_test, sent):
    (model, plain), group = pair(line, vocab_size=1000), world().everyone
    ids = batch(model)["input_ids"].to(model.device)
    assert max(x.bytes for x in model.plan(ids, labels=ids).collectives) < ids.numel() * 1000
    expected = run(plain)
    expected.loss.backward()
    outputs = [run(model) for _ in range(3)]
    outputs[0]["loss"].backward()
    assert len(model.forward.whole._traces.values()) == 2  # that of the plan had no mask
    assert isinstance(outputs[0], type(expected)) and outputs[0][0] is outputs[0].loss
    torch.testing.assert_close(gradients(model), gradients(plain), **CLOSE)

    if multidevice_test.rank == 0:  # while the others, which have dropped theirs, wait in something else
        torch.testing.assert_close(outputs[1].logits.cpu(), expected.logits, **CLOSE)
        assert type(outputs[1]) is type(expected) and type(outputs[1].logits) is torch.Tensor
    outputs.clear()
    torch.distributed.barrier()
    deadline = time.monotonic() + 20
    while lender(group)._shards and time.monotonic() < deadline:
        time.sleep(0.02)
    assert not lender(group)._shards
    assert type(run(model)) is type(expected)


@pytest.mark.parametrize(
    "read", [lambda x: x[1], lambda x: dict(x)["logits"], lambda x: x.get("logits"), lambda x: copy.copy(x).logits]
)
@pytest.mark.sampled
def test_logits_that_are_read_late_have_their_values_and_gradients(line, read):
    for each in (models := pair(line, num_hidden_layers=1)):
        output = run(each, use_cache=False)
        (output.loss + read(output).square().mean()).backward()
    torch.testing.assert_close(*map(gradients, models), **CLOSE)
    with torch.inference_mode():
        got, expected = (pickle.loads(pickle.dumps(run(each, use_cache=False))).logits.cpu() for each in models)
    torch.testing.assert_close(got, expected, **CLOSE)


def saved_bytes(model, **inputs):
    """Runs a step, and counts what it saves besides parameters."""
    sizes, parameters = [], set(map(id, model.parameters()))

    def pack(x):
        sizes.append(0 if id(x) in parameters else x.nbytes)
        return x

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        loss = (model(**inputs) if inputs else run(model)).loss
    model.zero_grad()
    loss.backward()
    return sum(sizes)


@pytest.mark.parametrize("data_parallel", [None, pytest.param("dp", marks=pytest.mark.slow)])
def test_gradient_checkpointing_saves_little_but_each_layers_input(multidevice_test, device, data_parallel):
    line = meshfuser.init_device_mesh((-1,), device=device.device, mesh_dim_names=("dp",))
    model, plain = pair(line, how={"data_parallel": data_parallel}, num_hidden_layers=6)
    run(plain).loss.backward()
    model.train().gradient_checkpointing_enable()
    inputs, logits = 7 * 14 * 24 * 4, 14 * 53 * 4
    assert saved_bytes(model) < 2 * (inputs + logits)
    torch.testing.assert_close(gradients(model), gradients(plain), **CLOSE)
    assert "LlamaDecoderLayer" in str(model.plan(**{name: x.to(model.device) for name, x in batch(model).items()}))


def test_a_padded_batch_under_a_checkpoint_that_torch_itself_runs_again(line):
    model, plain = pair(line)
    run(plain).loss.backward()
    model.train().gradient_checkpointing_enable({"use_reentrant": False, "preserve_rng_state": False})
    run(model).loss.backward()
    torch.testing.assert_close(gradients(model), gradients(plain), **CLOSE)


@pytest.mark.slow
def test_a_recomputed_layer_keeps_its_dropout_masks(line):
    model, _ = pair(line, "GPT2LMHeadModel", num_hidden_layers=4, resid_pdrop=0.3, attn_pdrop=0.3)
    found = []
    for _ in range(2):
        torch.manual_seed(0)
        found.append((saved_bytes(model.train()), gradients(model)))
        model.gradient_checkpointing_enable()
    assert found[1][0] < found[0][0] / 2
    torch.testing.assert_close(found[1][1], found[0][1], **CLOSE)


@pytest.mark.filterwarnings("ignore:a training step is expected")
@pytest.mark.parametrize("family", ["LlamaForCausalLM", pytest.param("GPT2LMHeadModel", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_a_memory_limit_shards_the_sequence_and_recomputes_layers(line, family):
    model, plain = pair(line, family, {"memory_limit": 80_000}, num_hidden_layers=4)
    ids = torch.randint(3, 53, (3, 41), generator=torch.Generator().manual_seed(0))
    plain(ids, labels=ids).loss.backward()
    ids = ids.to(model.device)
    assert saved_bytes(model, input_ids=ids, labels=ids) < ids.numel() * (6 * 24 + 53) * 4
    torch.testing.assert_close(gradients(model), gradients(plain), **CLOSE)
    assert [x.kind for x in model.plan(ids, labels=ids).collectives].count("reduce_scatter") == 2 * 4
    for shape in [(2, 30), (1, 7), (3, 2)] if family == "GPT2LMHeadModel" else ():
        for each in model, plain:
            each.zero_grad()
            part = ids[: shape[0], : shape[1]].to(each.device)
            each(part, labels=part).loss.backward()
        torch.testing.assert_close(gradients(model), gradients(plain), **CLOSE)


@pytest.mark.slow
@pytest.mark.parametrize("data_parallel", [None, "dp"])
def test_the_predicted_peak_is_that_of_the_tensors(multidevice_test, device, data_parallel):
    sizes = {"hidden_size": 192, "intermediate_size": 512, "num_hidden_layers": 5, "vocab_size": 2000}
    plain, count = tiny("LlamaForCausalLM", **sizes), multidevice_test.size
    line = meshfuser.init_device_mesh((-1,), device=device.device, mesh_dim_names=("dp",))
    found = candidates(plain, DeviceMesh(list(range(count)), [count]), device.device, 2 * count, 100, None)
    expected = next(x for x in found if x.roles == (Role.SHARDED if data_parallel else Role.TENSOR,))
    model = meshfuser.parallelize(plain, line, data_parallel=data_parallel)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    ids = torch.ones(expected.rows, 100, dtype=torch.long, device=model.device)

    def step():
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    POOL.clear()
    with mock.patch.object(memory, "MAX_BYTES", 0), torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda x: x.start_ns())
    working = max(itertools.accumulate(x.nbytes() for x in events if x.name() == "[memory]"))
    held = sum(shard_of(x).nbytes for x in model.parameters())
    if multidevice_test.rank == 0:
        assert expected.forecast.peak == pytest.approx(3 * held + working, rel=0.15)
