"""Tiny Hugging Face models with random weights."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

SIZES = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 6}
TEXT = SIZES | {
    "vocab_size": 53,
    "max_position_embeddings": 128,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
FAMILIES = {
    "LlamaForCausalLM": TEXT | {"num_key_value_heads": 3, "tie_word_embeddings": True},
    "Qwen2ForCausalLM": TEXT | {"num_key_value_heads": 2},
    "GPTNeoXForCausalLM": TEXT | {"num_attention_heads": 3},
    "GPT2LMHeadModel": TEXT | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "BertForMaskedLM": TEXT,
    "ViTForImageClassification": SIZES | {"image_size": 8, "patch_size": 4},
}


def tiny(family, **changes):
    torch.manual_seed(0)
    kind = getattr(transformers, family)
    model = kind(kind.config_class(**FAMILIES.get(family, TEXT) | {"initializer_range": 0.3} | changes)).eval()
    for x in model.parameters():  # biases start at zero, which would hide one that is added twice
        x.data.add_(torch.randn_like(x) / 10)
    return model


def batch(model):
    torch.manual_seed(1)
    if model.main_input_name == "pixel_values":
        return {"pixel_values": torch.randn(2, 3, 8, 8), "labels": torch.tensor([0, 1])}
    ids = torch.randint(3, 53, (2, 7))
    return {"input_ids": ids, "attention_mask": (torch.arange(7) < torch.tensor([[7], [5]])).long(), "labels": ids}


def held_share(model):
    held = sum((x.to_local() if hasattr(x, "to_local") else x).nbytes for x in model.parameters())
    return held / sum(x.numel() * x.itemsize for x in model.parameters())


def values(tensors):
    return [(x.full_tensor() if hasattr(x, "full_tensor") else x).detach().cpu() for x in tensors]


def fine_tune(model, optimizer, inputs, steps):
    """The loss and the gradient's norm at each step."""
    history = []
    for _ in range(steps):
        loss = model(**{name: x.to(model.device) for name, x in inputs.items()}).loss
        loss.backward()
        history += [loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item()]
        optimizer.step()
        optimizer.zero_grad()
    return history
