"""A padded batch costs a causal model no matrix for its mask."""

import pytest
import torch

import meshfuser
from meshfuser._runtime.buffers import peak_bytes
from meshfuser._runtime.linearize import linearize
from support.cuda_shim import ShimBackend
from support.layers import count_calls
from support.models import tiny, values
from support.programs import assert_matches

pytestmark = [pytest.mark.mpi, pytest.mark.ranks(2), pytest.mark.usefixtures("without_compiler")]
DEEP = {"num_hidden_layers": 4, "max_position_embeddings": 4096}


def padded(length, device):
    ids, mask = torch.randint(3, 53, (3, length)), torch.ones(3, length, dtype=torch.long)
    mask[0, :3] = mask[1, -2:] = 0
    return {"input_ids": ids.to(device), "attention_mask": mask.to(device), "labels": ids.to(device)}


@pytest.mark.slow
def test_a_llama_planned_for_cuda_has_a_peak_that_is_linear_in_its_length(line, use_backend):
    model = meshfuser.parallelize(tiny("LlamaForCausalLM", **DEEP), line)
    use_backend(ShimBackend())
    plans = [model.plan(**padded(length, line.device_type))._lowered for length in (1024, 4096)]
    short, long = (peak_bytes(linearize(plan.host, plan.generated)) for plan in plans)
    assert long <= 4.01 * short


@pytest.mark.slow
def test_layers_that_are_calls_with_two_kinds_of_mask(line, monkeypatch):
    changes = DEEP | {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 3}
    plain, calls = tiny("Qwen2ForCausalLM", **changes).to(line.device_type), count_calls(monkeypatch)
    models = meshfuser.parallelize(tiny("Qwen2ForCausalLM", **changes), line), plain
    batch = padded(9, line.device_type)

    def results(model):
        output = model(**batch)
        return values([output.logits, *torch.autograd.grad(output.loss, list(model.parameters()))])

    assert_matches(*map(results, models), 2e-4)
    assert calls
