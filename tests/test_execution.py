"""The executor."""

import sys

import pytest
import torch

from meshfuser import _core, ops
from meshfuser._codegen import cache, cxx
from meshfuser._compiler import executable
from support.processes import run, script
from support.programs import assert_matches, define

ONE_KERNEL = """
    import torch, meshfuser
    for scale in (2, 3):
        with meshfuser.FusionDefinition() as fd:
            fd.add_output(fd.ops.tanh(fd.define_tensor([-1]) * scale))
        x = torch.randn(99)
        torch.testing.assert_close(fd.execute([x])[0], (x * scale).tanh())
    print("kernels:", len(fd.plan([x]).kernels))
"""


def forbid(monkeypatch, module, name):
    monkeypatch.setattr(module, name, lambda *_, **__: pytest.fail(f"{name} was called"))


def test_a_repeated_call_runs_no_compiler_pass(monkeypatch):
    fd = define(lambda x, w: ops.relu(ops.linear(x, w)), torch.ones(3, 4), torch.ones(5, 4))
    first = fd.execute([torch.ones(3, 4), torch.ones(5, 4)])
    forbid(monkeypatch, executable, "lower")
    forbid(monkeypatch, executable, "check_inputs")
    x, w = torch.randn(3, 4), torch.randn(5, 4)
    assert_matches(fd.execute([x, w]), (x @ w.t()).relu())
    assert first[0].eq(4).all()


def test_new_sizes_and_constants_need_no_new_binary(monkeypatch):
    def centered(scale):
        return define(lambda x: (x - ops.var_mean(x, [1], keepdim=True)[1]) * scale, torch.ones(8, 64))

    centered(2.5).execute([torch.randn(8, 64)])
    forbid(monkeypatch, cxx, "_build")
    x = torch.randn(21, 99)
    assert_matches(centered(-7.0).execute([x]), (x - x.mean(1, keepdim=True)) * -7)


def test_one_compiler_call_makes_all_of_a_plans_kernels(monkeypatch, tmp_path):
    monkeypatch.setenv("MESHFUSER_CACHE_DIR", str(tmp_path))
    batches, build = [], cxx._build
    monkeypatch.setattr(cxx, "_build", lambda *args: batches.append(len(args[2])) or build(*args))
    x = torch.randn(9, 9)
    assert_matches(define(lambda x: ops.exp(ops.matmul(ops.tanh(x), x)), x).execute([x]), (x.tanh() @ x).exp())
    assert batches == [2]


@pytest.mark.parametrize("threads", [1, 3])
def test_many_kernels_get_a_compiler_for_each_thread(monkeypatch, tmp_path, threads):
    def steps(x):
        return [x := ops.segment_set(step(x)) for step in (ops.neg, ops.abs, ops.sqrt, ops.floor)]

    monkeypatch.setenv("MESHFUSER_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "_WORTH_A_COMPILER", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    batches, build = [], cxx._build
    monkeypatch.setattr(cxx, "_build", lambda *args: batches.append(len(args[2])) or build(*args))
    x = torch.rand(9) * 99
    for _ in range(2):
        assert_matches(define(steps, x).execute([x]), [-x, x, x.sqrt(), x.sqrt().floor()])
    assert len(batches) == threads and sum(batches) == 4


def test_a_thread_compiles_many_kernels_after_the_main_one_has_ended(tmp_path):
    path = script(
        tmp_path,
        """
        import threading, torch, meshfuser
        from meshfuser._codegen import cache

        def work():
            threading.main_thread().join()
            torch.set_num_threads(2)
            with meshfuser.FusionDefinition() as fd:
                fd.add_output(fd.ops.abs(fd.ops.segment_set(fd.define_tensor([-1]) * -2)))
            print(fd.execute([torch.ones(2)])[0].tolist())

        cache._WORTH_A_COMPILER = 1
        threading.Thread(target=work).start()
        """,
    )
    done = run(sys.executable, path, MESHFUSER_CACHE_DIR=str(tmp_path / "kernels"))
    assert done.stdout == "[2.0, 2.0]\n", done.stderr


def test_the_cache_of_programs_is_bounded(monkeypatch):
    monkeypatch.setattr(executable, "MAX_PROGRAMS", 3)
    fd = define(ops.neg, torch.ones(9))
    for size in (10, 11, 12, 10, 13):
        fd.execute([torch.ones(size)])
    assert [fd.fec.is_compiled([torch.ones(size)]) for size in (10, 11, 12, 13)] == [True, False, True, True]


def test_inputs_that_differ_only_in_strides_or_flags(device):
    (x,) = device.inputs([torch.randn(9, 9)])
    fd = define(lambda x: ops.matmul(x + 1, x), x)
    for variant in (
        x,
        x.t(),
        x.clone().requires_grad_(),
        torch.nn.Parameter(x),
        x._neg_view(),
        x[:1].expand(9, 9),
    ):
        (result,) = fd.execute([variant])
        assert not result.requires_grad
        assert_matches([result], ((variant + 1) @ variant).detach())


def test_autocast_and_inference_mode_change_nothing():
    x = torch.randn(9, 9)
    fd, expected = define(lambda x: ops.matmul(x, x) + 1, x), x @ x + 1
    for mode in (torch.autocast("cpu"), torch.inference_mode(), torch.device("meta")):
        with mode:
            results = fd.execute([x])
        assert_matches(results, expected)


def test_a_kernels_source_compiles_alone(tmp_path):
    (kernel,) = define(ops.erf, torch.ones(9)).plan([torch.ones(9)]).kernels
    (tmp_path / "kernel.cpp").write_text(kernel.source)
    run(*cxx.compiler(), "-std=c++17", "-w", "-c", "kernel.cpp", cwd=tmp_path)
    assert kernel.name.encode() in (tmp_path / "kernel.o").read_bytes()


def test_with_no_compiler_it_says_so_once_and_runs_op_by_op(tmp_path):
    done = run(sys.executable, "-Walways", script(tmp_path, ONE_KERNEL), PATH="", CXX="")
    assert done.stderr.count("found no C++ compiler") == 1
    assert done.stdout == "kernels: 0\n"


def test_the_signature_never_reads_past_the_inputs():
    """A vector's entries come as one list, so there can be fewer inputs than positions."""
    with pytest.raises(RuntimeError, match="no input 2"):
        _core.Signer(torch.Tensor).sign([1, [2, 3]], [2])
