"""Large CPU results reuse the memory of dropped ones, and never that of anything still in use."""

import pytest
import torch

from meshfuser import ops
from meshfuser._runtime import pool
from support.programs import define

SIZE = 1 << 20


@pytest.fixture
def negated():
    pool.POOL.clear()
    fd = define(ops.neg, torch.ones(SIZE))
    return lambda value: fd.execute([torch.full((SIZE,), value)])[0]


def test_a_steady_loop_uses_one_block(negated):
    for value in range(5):
        assert negated(float(value)).eq(-value).all()
    assert len(pool.POOL._blocks) == 1


def through_storage(x):
    storage = x.untyped_storage()
    return lambda: torch.empty(0).set_(storage)


def through_autograd(x):
    weight = torch.ones(SIZE, requires_grad=True)
    total = (weight * x).sum()
    return lambda: torch.autograd.grad(total, weight)[0]


HOLDERS = {
    "view": lambda x: x[5:9].clone,
    "numpy": lambda x: x.numpy().copy,
    "dlpack": lambda x: torch.from_dlpack(x).clone,
    "storage": through_storage,
    "autograd": through_autograd,
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_memory_that_something_holds_is_left_alone(negated, holder):
    read = HOLDERS[holder](negated(1.0))
    negated(2.0)
    assert (read() == -1).all()


@pytest.mark.parametrize("change", [lambda x: x.untyped_storage().resize_(8), torch.Tensor.share_memory_])
def test_a_storage_that_its_user_changed_is_not_reused(negated, change):
    change(negated(1.0))
    result = negated(2.0)
    assert result.eq(-2).all() and not result.is_shared()


def test_the_pool_is_bounded(negated, monkeypatch):
    monkeypatch.setattr(pool, "MAX_BYTES", 3 * 4 * SIZE)
    results = [negated(float(value)) for value in range(5)]
    assert len(pool.POOL._blocks) == 3
    assert [-x[-1].item() for x in results] == [0, 1, 2, 3, 4]
