"""Fine-tunes a language model on a text file with transformers' Trainer, data- and tensor-parallel.

    meshfuser run -n 4 examples/finetune.py book.txt out
    meshfuser run -n 2 examples/finetune.py book.txt out --mesh 1x2 --resume

A step has the same batch on any mesh, so a run that was killed goes on with the same losses on another.
"""

import argparse
import re
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, default_data_collator

import meshfuser


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, but is {text}")
    return int(text)


def mesh_shape(text):
    if not (match := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", text)):
        raise argparse.ArgumentTypeError(f"must be two numbers, such as 2x2, but is {text}")
    return int(match[1]), int(match[2])


def parse(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="a text file in UTF-8")
    parser.add_argument("output", help="the folder for checkpoints and the final model")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    parser.add_argument("--mesh", type=mesh_shape, default="2x2", help="data-parallel x tensor-parallel ranks")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--batch", type=positive, default=4, help="samples in a step, of all ranks together")
    parser.add_argument("--length", type=positive, default=128, help="tokens in a sample")
    parser.add_argument("--steps", type=positive, default=100)
    parser.add_argument("--save-steps", type=positive, default=20)
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    parser.add_argument("--resume", action="store_true", help="go on from the last complete checkpoint in the output")
    options = parser.parse_args(argv)
    if options.length < 2:
        parser.error("--length must be at least 2, since each token is predicted from those before it")
    if options.batch % options.mesh[0]:
        parser.error(f"--batch {options.batch} must be a multiple of the {options.mesh[0]} data-parallel ranks")
    return options


def read_samples(options, tokenizer):
    """Cuts the text into samples of one length."""
    try:
        text = options.text.read_text(encoding="utf-8-sig")
    except OSError as error:
        sys.exit(f"cannot read {options.text}: {error.strerror}")
    except UnicodeError as error:
        sys.exit(f"{options.text} is not UTF-8 ({error}). Save it as UTF-8")
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(tokens) < options.batch * options.length:
        sys.exit(
            f"{options.text} has {len(tokens)} tokens, but one batch takes {options.batch} x {options.length}. "
            "Give a longer text, or lower --batch or --length"
        )
    return [{"input_ids": row, "labels": row} for row in tokens.unfold(0, options.length, options.length)]


def train(model, tokenizer, samples, options):
    """Runs Trainer, which needs to know nothing of the mesh but the size of a replica's batch."""
    arguments = TrainingArguments(
        options.output,
        use_cpu=options.device == "cpu",
        per_device_train_batch_size=options.batch // options.mesh[0],
        max_steps=options.steps,
        learning_rate=options.learning_rate,
        logging_steps=1,
        save_steps=options.save_steps,
        save_total_limit=2,
        dataloader_pin_memory=options.device == "cuda",
    )
    trainer = Trainer(model, arguments, default_data_collator, samples, processing_class=tokenizer)
    trainer.train(resume_from_checkpoint=options.resume)
    trainer.save_model()
    trainer.save_state()
    return trainer


def main():
    options = parse()
    mesh = meshfuser.init_device_mesh(options.mesh, device=options.device, mesh_dim_names=("dp", "tp"))
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    samples = read_samples(options, tokenizer)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    train(meshfuser.parallelize(model, mesh, data_parallel="dp"), tokenizer, samples, options)


if __name__ == "__main__":
    main()
