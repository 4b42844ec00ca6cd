"""What quantizing costs a language model, beside llama.cpp's formats if `gguf` is installed.

python benchmarks/quantizing.py [MODEL]

The text is Python's language reference, which comes with Python.
"""

import importlib.util
import sys
from pydoc_data.topics import topics

import torch
from transformers import AutoTokenizer

import meshfuser
from decoding import MODEL, load

PIECES, TOKENS = 8, 512


def rounded_as_gguf(name: str, kind: str) -> tuple[torch.nn.Module, int]:
    """Gives the model and its bytes. Activations stay float32, which favours the peer: llama.cpp rounds them too."""
    import gguf

    model, size = load(name), 0
    for x in model.parameters():
        stored = x.numpy(force=True)
        if x.ndim == 2:
            stored = gguf.quantize(stored, gguf.GGMLQuantizationType[kind])
            x.data = torch.from_numpy(gguf.dequantize(stored, gguf.GGMLQuantizationType[kind]))
        size += stored.nbytes
    return model, size


def quantized(name: str, format: str) -> tuple[torch.nn.Module, int]:
    model = meshfuser.parallelize(load(name), meshfuser.init_device_mesh((-1,)), quantize=format)
    return model, sum(x.numel() * x.itemsize for x in model.parameters())


@torch.no_grad()
def main(name: str = MODEL) -> None:
    text = "\n".join(topics[title] for title in sorted(topics))[: 20 * PIECES * TOKENS]
    ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt", verbose=False).input_ids
    pieces = ids[:, : PIECES * TOKENS].split(TOKENS, 1)

    def predictions(model) -> torch.Tensor:
        return torch.cat([model(piece).logits[0].log_softmax(-1) for piece in pieces])

    exact = predictions(load(name))
    makers = {"int8": quantized, "Q8_0": rounded_as_gguf, "int4": quantized, "Q4_0": rounded_as_gguf}
    print("| Format | Bytes | Mean KL divergence |", "|---|---|---|", sep="\n")
    for format, make in makers.items():
        if make is quantized or importlib.util.find_spec("gguf"):
            model, size = make(name, format)
            divergence = torch.nn.functional.kl_div(predictions(model), exact, reduction="batchmean", log_target=True)
            print(f"| {format} | {size / 1e6:.1f} MB | {divergence:.5f} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
