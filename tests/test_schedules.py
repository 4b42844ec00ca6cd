"""Carrying a schedule from one tensor to others, and printing it in a repro script."""

import pytest
import torch

import meshfuser
from meshfuser import DeviceMesh, FusionDefinition, ParallelType, ops, schedule
from support.programs import assert_matches, kinds, shards, split
from support.ranks import run_ranks

X, Y, STREAM = ParallelType.mesh_x, ParallelType.mesh_y, ParallelType.stream
pytestmark = pytest.mark.usefixtures("op_by_op")


def loops(*tensors):
    return [str(tensor.domain()) for tensor in tensors]


def mlp():
    with FusionDefinition() as fd:
        x, up, bias, down = map(fd.define_tensor, [[5, 4], [7, 4], [7], [4, 7]])
        hidden = ops.relu(ops.linear(x, up, bias))
        fd.add_output(output := ops.linear(hidden, down))
    return fd, (x, up, bias, down, hidden, output)


def test_one_annotation_shards_a_whole_mlp():
    x, up, bias, down = map(torch.randn, [(5, 4), (7, 4), (7,), (4, 7)])

    def run(rank):
        fd, tensors = mlp()
        mesh = DeviceMesh(range(3))
        split(tensors[4], mesh, 1)
        schedule.transform_like(tensors[4])
        schedule.parallelize_like(tensors[4])
        schedule.inline_most()
        schedule.inline_at(tensors[4], 1)
        schedule.bounded_transform_backward(tensors[4], 1, [tensors[0]])
        schedule.warp_specialize(tensors[4], 2, 1, ParallelType.serial)
        inputs = [x, mesh.shard_tensor(up, 0), mesh.shard_tensor(bias, 0), mesh.shard_tensor(down, 1)]
        assert_matches(fd.execute(inputs), [(x @ up.T + bias).relu() @ down.T])
        assert kinds(fd.plan(inputs)) == ["all_reduce"]

    run_ranks(3, run)


def test_only_the_selected_tensors_axes_and_types_follow():
    _, (x, up, bias, down, hidden, _) = mlp()
    hidden.set_device_mesh(DeviceMesh(torch.arange(6).view(2, 3)))
    hidden.outer_split(1, 3).outer_split(0, 2).reorder({2: 1})
    hidden.axis(0).parallelize(Y)
    hidden.axis(1).parallelize(X)
    schedule.transform_like(hidden, [x, down, bias])
    assert loops(x, up, bias, down) == ["[2, 3, 4]", "[7, 4]", "[3, 3]", "[3, 3, 4]"]
    schedule.parallelize_like(hidden, 1)
    schedule.parallelize_like(hidden, selected_tensors=[bias], selected_parallel_types={Y})
    schedule.parallelize_like(hidden, selected_tensors=[down], selected_parallel_types={X})
    assert loops(x, up, bias, down) == ["[y:2, 3, 4]", "[7, 4]", "[3, 3]", "[x:3, 3, 4]"]
    with pytest.raises(RuntimeError, match="pos is 5, but .* has 4 loop axes"):
        schedule.parallelize_like(hidden, 5)
    with pytest.raises(RuntimeError, match="belongs to another FusionDefinition"):
        schedule.transform_like(hidden, mlp()[1])


def test_a_schedule_passes_through_views_and_skips_broadcasts():
    with FusionDefinition() as fd:
        x, row = fd.define_tensor([6, 4, 10]), fd.define_tensor([1, 4, 1])
        fd.add_output(y := ops.permute(ops.reshape(x + row, [6, 4, 2, 5]), [1, 0, 2, 3]))
    y.merge(0, 1).split(0, 8)
    schedule.transform_like(y)
    assert loops(x, row) == ["[3, 8, 10]", "[b{1}, 4, b{1}]"]


def annotated():
    mesh = DeviceMesh(torch.arange(4).view(2, 2))
    with FusionDefinition() as fd:
        x, w = fd.define_tensor([-1, 9]), fd.define_tensor([6, 9])
        fd.add_output(y := ops.linear(x, w))
    split(x, mesh, 0, along=Y)
    split(w, mesh, 1, inner=True)
    y.set_device_mesh(mesh)
    y.inner_split(-1, 2).outer_split(1, 2).axis(1).parallelize(STREAM)
    y.rfactor([-2]).axis(-1).parallelize(X)
    y.set_allocation_domain(y.get_logical_domain()[::-1], True)
    return fd


def test_a_repro_script_has_the_same_plan_and_runs_on_every_rank():
    wholes, shapes = [torch.randn(5, 9), torch.randn(6, 9)], [(5, 9), None]
    scripts = []

    def run(rank):
        fd = annotated()
        inputs = shards(fd, *wholes)
        fd.execute(inputs, global_shapes=shapes, save_repro_inputs=True)
        scripts.append(script := fd.last_repro_script().replace("nvfuser_direct", "meshfuser"))
        # Threads share torch's generator, so they could not draw the same inputs.
        exec(script.replace("torch.testing.make_tensor", "torch.ones"), names := {})
        plans = [x.plan(inputs, global_shapes=shapes) for x in (fd, names["fd"])]
        theirs, ours = (str(plan).partition("collectives:")[0] for plan in plans)
        assert ours == theirs
        (output,) = names["fd"].execute(inputs, global_shapes=shapes)
        assert_matches([output], [wholes[0] @ wholes[1].T])
        assert output.stride() == (1, 5)

    run_ranks(4, run)
    assert len(set(scripts)) == 1 and "# It needs 4 ranks." in scripts[0]
    assert "mesh" not in meshfuser.translate_fusion(annotated().fusion)
