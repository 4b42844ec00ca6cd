"""Checkpoints that all ranks write at once: as safetensors, and through torch.distributed.checkpoint."""

import copy
import os
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.tensor import Partial, Replicate, Shard

import meshfuser
from meshfuser._comm.world import world
from meshfuser._compiler.dtensors import mesh_of
from meshfuser._core import Cut, Layout
from meshfuser._core import Replicate as Whole
from meshfuser._models.checkpoints import files, gathering, saving
from meshfuser._models.sharded import as_sharded
from meshfuser._models.spec import Spec
from support.dtensors import placed, torch_mesh
from support.models import batch, fine_tune, tiny, values

pytestmark = [pytest.mark.mpi, pytest.mark.ranks(2), pytest.mark.usefixtures("without_compiler")]
SHAPES = {
    "heads": (18, 3),
    "qkv": (2, 54),
    "dealt": (7, 2),
    "one_row": (1, 5),
    "none": (0, 3),
    "whole": (4,),
    "one": (),
}


def cuts(count):
    """Lists layouts over `count` ranks. Of 9 heads of 2, the ranks get unequal numbers."""
    block = 2 * -(-9 // count)
    return {
        "heads": Cut(0, [], block),
        "qkv": Cut(1, [18], block),
        "dealt": Cut(0, [count], 1),
        "one_row": Cut(0, [], 1),
        "none": Cut(1, [], 2),
    }


def trained(mesh=None, layouts=None, seed=0):
    """Gives a module and its optimizer after a step. `layouts` has the placements of the sharded parameters."""
    torch.manual_seed(seed)
    tensors = {name: torch.randn(shape).to(mesh.device_type if mesh else "cpu") for name, shape in SHAPES.items()}
    for name, placements in (layouts or {}).items():
        tensors[name] = as_sharded(tensors[name], Spec(mesh, Layout(mesh_of(mesh), placements), SHAPES[name]))
    model = nn.ParameterDict({name: nn.Parameter(x) for name, x in tensors.items()})
    optimizer = torch.optim.SGD(model.parameters(), 2.0**-seed, momentum=0.5, foreach=False)
    for x in model.parameters():
        x.grad = x.detach() * 0.25
    optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


def on_a_line(mesh, seed=0):
    return trained(mesh, {name: [cut] for name, cut in cuts(mesh.size()).items()}, seed)


def assert_resumed(model, optimizer):
    def state(model, optimizer):
        momenta = [optimizer.state[x]["momentum_buffer"] for x in model.parameters()]
        return values([*model.parameters(), *momenta]), optimizer.param_groups[0]["lr"]

    torch.testing.assert_close(state(model, optimizer), state(*trained()), rtol=0, atol=0)


def dcp_save(model, folder, optimizer):
    dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder)


def dcp_load(model, folder, optimizer):
    state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])


@pytest.fixture
def written(monkeypatch):
    """Makes every checkpoint a large one, and lists the tensors of each file that this rank writes."""
    found, digest_of = [], files.digest_of
    monkeypatch.setattr(saving, "SMALL_BYTES", 1)
    monkeypatch.setattr(files, "digest_of", lambda tensors: found.append(list(tensors)) or digest_of(tensors))
    return found


@pytest.fixture(params=["safetensors", "dcp"])
def save_and_load(request, written):
    return (dcp_save, dcp_load) if request.param == "dcp" else (meshfuser.save, meshfuser.load)


@pytest.mark.ranks(2, 3)
def test_every_layout_resumes_in_any_other(line, folder, save_and_load):
    save, load = save_and_load
    model, optimizer = on_a_line(line)
    save(model, folder, optimizer)
    crosswise = {"heads": [Cut(1, [], 2)], "qkv": [Cut(1, [line.size()], 1)], "whole": [Cut(0, [], 2)]}
    for model, optimizer in (on_a_line(line, 1), trained(line, crosswise, 1), trained(seed=1)):
        load(model, folder, optimizer)
        assert_resumed(model, optimizer)


def test_a_grid_and_a_line_resume_each_other(grid, line, folder, save_and_load):
    save, load = save_and_load
    layouts = {name: [Whole(), cut] for name, cut in cuts(2).items()}
    layouts["heads"][0] = Cut(0, [10], 5)  # nested in the other cut
    layouts["qkv"][0] = Cut(0, [], 1)
    makers = [lambda seed: trained(grid, layouts, seed), lambda seed: on_a_line(line, seed)]
    for number, (old, new) in enumerate([makers, makers[::-1]]):
        model, optimizer = old(0)
        save(model, folder / str(number), optimizer)
        model, optimizer = new(1)
        load(model, folder / str(number), optimizer)
        assert_resumed(model, optimizer)


@pytest.mark.parametrize("broadcasts", [False, True])
def test_full_state_dicts_follow_the_true_layout(line, broadcasts):
    whole = get_state_dict(*on_a_line(line), options=StateDictOptions(full_state_dict=True))
    torch.testing.assert_close(values(whole[0].values()), values(trained()[0].parameters()), rtol=0, atol=0)
    if broadcasts and world().rank:
        whole = {}, {}
    model, optimizer = on_a_line(line, 1)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcasts)
    set_model_state_dict(model, whole[0], options=options)
    set_optimizer_state_dict(model, optimizer, whole[1], options=options)
    assert_resumed(model, optimizer)


def test_each_rank_writes_files_and_receives_only_their_tensors(line, folder, written, monkeypatch):
    received, gather = [], gathering.Gatherer.gather
    monkeypatch.setattr(gathering.Gatherer, "gather", lambda *x: received.append(list(found := gather(*x))) or found)
    model = on_a_line(line)[0]
    model.register_buffer("seen", torch.full([1 + world().rank], world().rank + 1))
    model.register_buffer("sum", placed(torch.ones(3), line, Partial()))
    meshfuser.save(model, folder)
    assert written and written == list(filter(None, received))
    found = {name: x for path in folder.glob("*.safetensors") for name, x in safetensors.torch.load_file(path).items()}
    expected = trained()[0].state_dict() | {"seen": torch.tensor([1]), "sum": torch.ones(3)}
    torch.testing.assert_close(found, dict(expected), rtol=0, atol=0)


@pytest.mark.ranks(2, 3)
def test_ranks_that_cannot_see_the_folder_only_send(line, folder, tmp_path, written, monkeypatch):
    monkeypatch.chdir(tmp_path if world().rank == 1 else folder)
    model, optimizer = on_a_line(line)
    meshfuser.save(model, "out", optimizer)
    assert bool(written) == os.path.exists("out") == (world().rank != 1)
    model, optimizer = trained(seed=1)
    meshfuser.load(model, folder / "out", optimizer)
    assert_resumed(model, optimizer)


@pytest.mark.parametrize("fault", ["raises", "loses its file", "loses the end"])
def test_a_fault_of_another_writer_changes_nothing(line, folder, written, monkeypatch, fault):
    def save_file(tensors, path, metadata):
        if fault == "raises":
            raise OSError("the disk is full")
        path.write_bytes(safetensors.torch.save(tensors, metadata)[: -1 if fault == "loses the end" else 0])

    meshfuser.save(on_a_line(line)[0], folder)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    if world().rank == 1:
        monkeypatch.setattr(safetensors.torch, "save_file", save_file)
    with pytest.raises(RuntimeError, match="could not save to .*(the disk is full|cannot read)"):
        meshfuser.save(on_a_line(line, 1)[0], folder)
    world().barrier()
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.slow
@pytest.mark.parametrize("way", ["safetensors", "dcp", "async dcp"])
def test_a_model_with_fused_heads_goes_on_training(line, folder, written, way):
    def adam(model):
        return torch.optim.AdamW(model.parameters(), lr=1e-3, eps=1e-4)

    plain = tiny("GPT2LMHeadModel", num_hidden_layers=1, num_attention_heads=3)
    model = meshfuser.parallelize(copy.deepcopy(plain), line)
    resumed = meshfuser.parallelize(copy.deepcopy(plain), line, {"*.c_fc.weight": [Shard(0)], "*.wte.*": [Replicate()]})
    theirs, old, new, inputs = adam(plain), adam(model), adam(resumed), batch(plain)
    fine_tune(model, old, inputs, 2)
    if way == "async dcp":
        saved = dcp.async_save(dict(zip("mo", get_state_dict(model, old), strict=True)), checkpoint_id=folder)
        fine_tune(model, old, inputs, 1)
        saved.result()
    else:
        (dcp_save if way == "dcp" else meshfuser.save)(model, folder, old)
    (meshfuser.load if way == "safetensors" else dcp_load)(resumed, folder, new)
    assert fine_tune(resumed, new, inputs, 2) == pytest.approx(fine_tune(plain, theirs, inputs, 4)[4:], rel=1e-4)


@pytest.mark.slow
@pytest.mark.ranks(2, 3, 4)
def test_data_parallel_training_resumes_with_tensor_parallelism(line, folder, save_and_load):
    def adam(model):
        return torch.optim.AdamW(model.parameters(), lr=1e-3, eps=1e-4)

    save, load = save_and_load
    mesh = torch_mesh((2, 2) if line.size() == 4 else (line.size(), 1), line.device_type)
    plain = tiny("GPT2LMHeadModel", num_hidden_layers=1, num_attention_heads=3)
    model = meshfuser.parallelize(copy.deepcopy(plain), mesh, data_parallel="dp")
    resumed = meshfuser.parallelize(copy.deepcopy(plain), line)
    old, new, inputs = adam(model), adam(resumed), batch(plain)
    fine_tune(model, old, inputs, 1)
    if world().rank == 0 and save is meshfuser.save:
        with pytest.raises(RuntimeError, match="every rank must call"):
            save(model, folder, old)
    fine_tune(model, old, inputs, 1)
    save(model, folder, old)
    load(resumed, folder, new)
    expected = fine_tune(plain, adam(plain), inputs, 5)
    assert fine_tune(resumed, new, inputs, 1) == pytest.approx(expected[4:6], rel=1e-4)
    save(resumed, folder / "later", new)
    load(model, folder / "later", old)
    assert fine_tune(model, old, inputs, 2) == pytest.approx(expected[6:], rel=1e-4)


@pytest.mark.slow
def test_converted_tensors_are_shared_out_too(line, folder, written):
    plain = tiny("MixtralForCausalLM", num_hidden_layers=1, num_key_value_heads=2, num_local_experts=3)
    model = meshfuser.parallelize(copy.deepcopy(plain), line, {"*.gate_up_proj": [Shard(1)]})
    model.save_pretrained(folder)
    assert written
    torch.testing.assert_close(type(plain).from_pretrained(folder).state_dict(), plain.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
def test_a_rank_holds_a_fraction_of_a_large_model(line, folder):
    def resident(field):
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))

    def layer(number):
        return torch.arange(2048.0 * 1024).view(2048, 1024) + number

    spec = Spec(line, Layout(mesh_of(line), [Cut(1, [], -(-1024 // line.size()))]), (2048, 1024))
    model = nn.ParameterList([nn.Parameter(as_sharded(layer(number), spec)) for number in range(64)])  # 512 MiB
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts anew
    before = resident("VmRSS")
    meshfuser.save(model, folder)
    assert resident("VmHWM") - before < 200 << 20
    found = {name: x for path in folder.glob("*.safetensors") for name, x in safetensors.torch.load_file(path).items()}
    assert all(torch.equal(found[str(number)], layer(number)) for number in range(64))
