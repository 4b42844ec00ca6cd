"""The loop behind generate gives what transformers' own does."""

import inspect
import queue

import pytest
import torch

import meshfuser
from meshfuser._frontends.pytorch import compiled
from meshfuser._models import steps
from meshfuser._models.callbacks import may_change_a_model
from meshfuser._runtime import collectives
from support.models import tiny, transformers

pytestmark = [pytest.mark.mpi, pytest.mark.ranks(2)]
MASK = torch.tensor([[1] * 6, [0] * 2 + [1] * 4, [1] * 6])
IDS = torch.arange(3, 21).view(3, 6) * MASK


class Streamer(list):
    def put(self, tokens):
        self.append(tokens.tolist())

    def end(self):
        self.append("end")


def pair(line, **changes):
    model = meshfuser.parallelize(tiny("LlamaForCausalLM", **changes), line)
    return model, tiny("LlamaForCausalLM", **changes).to(line.device_type)


def outcome(model, rows=3, **options):
    torch.manual_seed(7)
    inputs = {"input_ids": IDS[:rows].to(model.device), "attention_mask": MASK[:rows].to(model.device)}
    tokens = model.generate(**inputs, streamer=(streamer := Streamer()), **{"max_new_tokens": 9} | options)
    return tokens.tolist(), streamer, torch.rand(1)


@pytest.mark.slow
def test_stopping_rules_streamers_and_sampling(line, without_compiler, monkeypatch):
    model, plain = pair(line)
    strides, call = [], steps.Stride.__call__
    monkeypatch.setattr(steps.Stride, "__call__", lambda *args: strides.append(1) or call(*args))
    ends = [row[8] for row in outcome(plain)[0][:2]]
    rule = transformers.StoppingCriteriaList([lambda ids, scores: (ids[:, -1] % 3 == 0) & (ids.shape[1] > 8)])
    for options, is_ours in [
        ({}, True),
        ({"eos_token_id": ends}, True),
        ({"eos_token_id": ends, "min_new_tokens": 5, "suppress_tokens": [4, 50]}, True),
        ({"eos_token_id": ends, "min_length": 10}, True),
        ({"stopping_criteria": rule}, True),
        ({"do_sample": True, "temperature": 3.0, "top_k": 5}, True),
        ({"do_sample": True, "temperature": 2.0, "top_k": 5}, True),
        ({"repetition_penalty": 3.0}, False),
        ({"do_sample": True, "top_p": 0.7}, False),
    ]:
        strides.clear()
        assert outcome(model, **options) == outcome(plain, **options), options
        assert bool(strides) == is_ours, options


def test_a_step_gathers_no_logits_and_an_earlier_batch_size_is_not_traced_again(line, without_compiler, monkeypatch):
    sizes, exchange = [], collectives.exchange

    def noting(op, device):
        run = exchange(op, device)
        return lambda *operands: sizes.append(op.shape) or run(*operands)

    monkeypatch.setattr("meshfuser._runtime.assemble.exchange", noting)
    model, plain = pair(line, vocab_size=301)
    for rows in (1, 3, 1, 3):
        sizes.clear()
        assert outcome(model, rows, do_sample=True) == outcome(plain, rows, do_sample=True)
        assert sum(301 in shape for shape in sizes) == (line.size() > 1)  # of the prompt
        if rows == 3:
            monkeypatch.setattr(compiled, "Trace", lambda *_, **__: pytest.fail("it was traced again"))


@pytest.mark.slow
def test_a_conversation_in_pieces_and_a_model_that_changes_meanwhile(line, without_compiler, monkeypatch):
    monkeypatch.setattr(steps, "PIECE", 4)
    monkeypatch.setattr(steps, "CAPACITY", 8)

    def converse(model):
        class Meddler(Streamer):
            def put(self, tokens):
                super().put(tokens)
                if len(self) == 3:
                    model.model.norm.variance_epsilon += 50
                    model.model.layers[1].self_attn.scaling *= -1

        ids, cache = IDS[:1].to(model.device), transformers.DynamicCache(config=model.config)
        for _ in range(2):
            options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 7, "streamer": Meddler()}
            ids = model.generate(
                ids, **{steps.cache_name(list(inspect.signature(model.forward).parameters)): cache}, **options
            )
            ids = torch.cat([ids, ids[:, :4]], 1)
        return ids.tolist(), cache.get_seq_length()

    model, plain = pair(line)
    assert converse(model) == converse(plain)


def test_which_callbacks_may_change_a_model():
    model, seen = torch.nn.Linear(2, 2), []

    class Closing(Streamer):
        def put(self, tokens):
            model.eval()

    class Importing(Streamer):
        def put(self, tokens):
            import torch.nn

            torch.nn.functional.silu = None

    (holding := Streamer()).helper = Closing()
    rules = [transformers.MaxLengthCriteria(3), lambda ids, scores: seen.append(ids)]
    assert not any(map(may_change_a_model, [None, Streamer([IDS]), *rules]))
    assert all(map(may_change_a_model, [Closing(), Importing(), holding, Streamer([vars(model)]), model.eval]))
    commands = queue.SimpleQueue()
    assert may_change_a_model(lambda ids, scores: commands.get()())
