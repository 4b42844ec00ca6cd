"""llama.cpp as a peer, for a Llama. `CMAKE_ARGS=-DLLAVA_BUILD=OFF pip install llama-cpp-python gguf` builds it."""

import time
from pathlib import Path

import gguf
import llama_cpp
import numpy

from jobs import CORES

CONTEXT = 2048
_SILENCE = llama_cpp.llama_log_callback(lambda *_: None)


def _write(model, path: Path) -> None:
    """Writes a model with no tokenizer. Its rotary halves are not interleaved, so it is fit only to be timed."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    for field, value in {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "head_count": config.num_attention_heads,
        "head_count_kv": config.num_key_value_heads,
        "layer_norm_rms_eps": config.rms_norm_eps,
        "vocab_size": config.vocab_size,
        "tokenizer_model": "none",
    }.items():
        getattr(writer, f"add_{field}")(value)
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, x in model.named_parameters():
        writer.add_tensor(names.get_name(name.removesuffix(".weight")) + ".weight", x.numpy(force=True))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class LlamaCpp:
    def __init__(self, load, kind: str, folder: str) -> None:
        """`load` gives the float32 model, and `kind` is the type of all its matrices, such as Q4_0."""
        llama_cpp.llama_log_set(_SILENCE, None)
        llama_cpp.llama_backend_init()
        floats, path = Path(folder, "F32.gguf"), Path(folder, f"{kind}.gguf")
        if not floats.exists():
            _write(load(), floats)
        if not path.exists():
            options = llama_cpp.llama_model_quantize_default_params()
            options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
            options.pure = True
            assert not llama_cpp.llama_model_quantize(bytes(floats), bytes(path), options)
        self._model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        self._vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self._model))
        self._batch = llama_cpp.llama_batch_init(CONTEXT, 0, 1)

    def _next(self, context, rows: list[list[int]], start: int) -> list[list[int]]:
        """Feeds tokens from a position on, and gives each row's likeliest next one."""
        batch, length = self._batch, len(rows[0])
        batch.n_tokens = len(rows) * length
        for at in range(batch.n_tokens):
            row, column = divmod(at, length)
            batch.token[at], batch.pos[at], batch.logits[at] = rows[row][column], start + column, column == length - 1
            batch.n_seq_id[at], batch.seq_id[at][0] = 1, row
        assert not llama_cpp.llama_decode(context, batch)
        ends = (llama_cpp.llama_get_logits_ith(context, at) for at in range(length - 1, batch.n_tokens, length))
        return [[int(numpy.ctypeslib.as_array(logits, [self._vocabulary]).argmax())] for logits in ends]

    def times(self, rows: list[list[int]], count: int) -> list[float]:
        """Gives the time of the start, and of each new token."""
        options = llama_cpp.llama_context_default_params()
        options.n_ctx, options.n_seq_max = CONTEXT, len(rows)
        options.n_threads = options.n_threads_batch = CORES
        context, times, start = llama_cpp.llama_init_from_model(self._model, options), [time.perf_counter()], 0
        for _ in range(count):
            rows, start = self._next(context, rows, start), start + len(rows[0])
            times.append(time.perf_counter())
        llama_cpp.llama_free(context)
        return times
