"""Hypothesis does random things to a sharded model and to its eager twin, and compares them after each."""

import copy
import warnings

import pytest
import torch
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test
from torch import nn

import meshfuser
from support.models import tiny, values

pytestmark = [pytest.mark.mpi, pytest.mark.ranks(2)]
IDS = torch.tensor([[5, 9, 2, 7, 11], [8, 8, 3, 1, 4]])
MATRICES = st.sampled_from(["embed_tokens", "layers.0.self_attn.q_proj", "layers.0.mlp.down_proj"])
WRITES = {
    "row": lambda w: w.data.__setitem__(3, 0.25),
    "columns": lambda w: w.data[:, 5:9].mul_(-1),
    "transpose": lambda w: w.data.t()[2].add_(0.1),
    "data": lambda w: setattr(w, "data", w.data.roll(1, 0)),
    "init": lambda w: nn.init.normal_(w, std=0.2),
    "freeze": lambda w: w.requires_grad_(not w.requires_grad),
}
SETTINGS = {
    "mode": lambda model: model.train(not model.training),
    "epsilon": lambda model: setattr(model.model.norm, "variance_epsilon", 0.3 - model.model.norm.variance_epsilon),
    "activation": lambda model: setattr(model.model.layers[0].mlp, "act_fn", nn.Tanh()),
    "attention": lambda model: model.set_attn_implementation("eager"),
    "causality": lambda model: setattr(model.config, "is_causal", not getattr(model.config, "is_causal", True)),
    "hook": lambda model: model.model.layers[0].mlp.register_forward_hook(lambda module, args, out: out * 0.5),
}
OPTIMIZERS = st.sampled_from([{}, {"foreach": True}, {"fused": True}])


def close(found, expected):
    torch.testing.assert_close(values(found), values(expected), rtol=2e-3, atol=2e-4)


class Twins(RuleBasedStateMachine):
    """Every rank draws the same steps, since the run is seeded and does not shrink."""

    def __init__(self, mesh, folder):
        super().__init__()
        plain = tiny("LlamaForCausalLM", num_hidden_layers=1).to(mesh.device_type)
        self.models, self.folder, self.saved = [copy.deepcopy(plain), plain], folder, None
        self.new_optimizers({})
        meshfuser.parallelize(self.models[0], mesh)
        self.ids = IDS.to(mesh.device_type)

    def both(self, function):
        results = []
        for model in self.models:
            torch.manual_seed(1)
            results.append(function(model))
        return results

    @rule(options=OPTIMIZERS)
    def new_optimizers(self, options):
        self.optimizers = self.both(lambda model: torch.optim.AdamW(model.parameters(), 0.01, eps=1e-2, **options))

    @rule(is_padded=st.booleans())
    def call(self, is_padded):
        mask = (self.ids > is_padded).long()
        with torch.no_grad():
            close(*self.both(lambda model: [model(self.ids, attention_mask=mask).logits[mask.bool()]]))

    @rule()
    def generate(self):
        options = {"max_new_tokens": 2, "min_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
        close(*self.both(lambda model: model.generate(self.ids, **options).logits))

    @rule(clears=st.booleans())
    def step(self, clears):
        losses = self.both(lambda model: model(self.ids, labels=self.ids).loss)
        close(losses[:1], losses[1:])
        for loss, model, optimizer in zip(losses, self.models, self.optimizers, strict=True):
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            if clears:
                optimizer.zero_grad()

    @rule(matrix=MATRICES, how=st.sampled_from(sorted(WRITES)))
    def write(self, matrix, how):
        self.both(lambda model: WRITES[how](model.model.get_submodule(matrix).weight))

    @rule(setting=st.sampled_from(sorted(SETTINGS)))
    def change(self, setting):
        self.both(SETTINGS[setting])

    @rule()
    def cast(self):
        self.both(lambda model: model.to(torch.float32 if model.dtype is torch.float64 else torch.float64))
        self.new_optimizers({})
        self.saved = None

    @rule()
    def duplicate(self):
        originals, self.models = self.models, self.both(copy.deepcopy)
        nn.init.zeros_(originals[0].model.embed_tokens.weight)
        self.new_optimizers({})

    @rule()
    def save(self):
        meshfuser.save(self.models[0], self.folder, self.optimizers[0])
        self.saved = copy.deepcopy((self.models[1].state_dict(), self.optimizers[1].state_dict()))

    @precondition(lambda self: self.saved)
    @rule()
    def load(self):
        meshfuser.load(self.models[0], self.folder, self.optimizers[0])
        self.models[1].load_state_dict(self.saved[0])
        self.optimizers[1].load_state_dict(copy.deepcopy(self.saved[1]))

    @invariant()
    def parameters_match(self):
        close(*(model.parameters() for model in self.models))


@pytest.mark.slow
def test_a_sharded_model_never_differs_from_its_twin(line, folder, request):
    examples = 60 if request.config.getoption("--full") else 3
    with warnings.catch_warnings(action="ignore"):
        run_state_machine_as_test(
            lambda: Twins(line, folder),
            settings=settings(max_examples=examples, stateful_step_count=25, phases=[Phase.generate]),
        )
