"""Generating with transformers' own caches: encoder-decoders, sliding windows and recurrent state."""

import warnings

import pytest
import torch

import meshfuser
from meshfuser._frontends.pytorch import compiled
from support.models import tiny

pytestmark = [pytest.mark.mpi, pytest.mark.ranks(2)]
slow = pytest.mark.slow
WHISPER = {
    "num_mel_bins": 8,
    "max_source_positions": 10,
    "d_model": 24,
    "encoder_layers": 2,
    "decoder_layers": 2,
    "decoder_attention_heads": 6,
    "decoder_start_token_id": 1,
    "begin_suppress_tokens": None,
}
CASES = [
    ("T5ForConditionalGeneration", {"d_kv": 4, "num_decoder_layers": 2, "d_ff": 40, "decoder_start_token_id": 0}, ()),
    ("WhisperForConditionalGeneration", WHISPER, slow),
    ("MistralForCausalLM", {"num_key_value_heads": 2, "sliding_window": 4}, slow),
    ("MambaForCausalLM", {"state_size": 4}, slow),
    ("Lfm2ForCausalLM", {"num_key_value_heads": 2, "layer_types": ["conv", "full_attention"]}, slow),
]


def prompt(model, length):
    generator = torch.Generator().manual_seed(length)
    if model.main_input_name == "input_features":
        return torch.randn(2, 8, 20, generator=generator).to(model.device)
    return torch.randint(3, 53, (2, length), generator=generator).to(model.device)


@pytest.mark.parametrize(("family", "changes"), [pytest.param(*x[:2], marks=x[2], id=x[0]) for x in CASES])
def test_tokens_are_transformers_own_and_later_ones_need_no_trace(line, without_compiler, monkeypatch, family, changes):
    model, plain = meshfuser.parallelize(tiny(family, **changes), line), tiny(family, **changes).to(line.device_type)
    with warnings.catch_warnings(record=True, action="always") as said:
        for count in (6, 6, 11):
            options = {"min_new_tokens": count, "max_new_tokens": count}
            if count == 11:
                monkeypatch.setattr(compiled, "Trace", lambda *_, **__: pytest.fail("it was traced again"))
            assert torch.equal(model.generate(prompt(plain, 5), **options), plain.generate(prompt(plain, 5), **options))
    assert not [str(x.message) for x in said if "op by op" in str(x.message)]


@slow
def test_beams_reorder_a_sharded_cache(line, without_compiler):
    family, changes, _ = CASES[0]
    model, plain = meshfuser.parallelize(tiny(family, **changes), line), tiny(family, **changes).to(line.device_type)
    for length in (5, 9):
        options = {"num_beams": 3, "max_new_tokens": 6, "min_new_tokens": 6}
        ids = prompt(plain, length)
        assert torch.equal(model.generate(ids, **options), plain.generate(ids, **options))
