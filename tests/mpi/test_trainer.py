"""transformers' Trainer gives on a sharded model what it gives in one process on the same batches."""

import functools
import os

import numpy
import pytest
import torch

import meshfuser
from meshfuser._comm.world import world
from support.dtensors import torch_mesh
from support.models import tiny, transformers
from support.trainers import (
    alone,
    arguments,
    assert_same_parameters,
    assert_same_training,
    for_accelerate,  # noqa: F401
    llama,
    logged,
    samples,
    sharded,
)

pytestmark = [pytest.mark.mpi, pytest.mark.usefixtures("without_compiler", "for_accelerate")]
slow = pytest.mark.slow
BATCH = 12  # of all ranks together


@pytest.fixture(params=["tensor", "data"])
def replicas(request, multidevice_test):
    return 1 if request.param == "tensor" else multidevice_test.size


@pytest.fixture
def mixed(multidevice_test):
    """The number of replicas of a 2x2 mesh, or else of a data-parallel one."""
    return 2 if multidevice_test.size == 4 else multidevice_test.size


@pytest.fixture
def trained(folder, tmp_path, device):
    """Trains a sharded copy of a model, and the model itself as one process."""

    def trained(plain, replicas, data, kind=transformers.Trainer, extras=None, **options):
        size = BATCH // options.get("gradient_accumulation_steps", 1)
        model = sharded(plain, replicas, device)
        args = arguments(folder, device, per_device_train_batch_size=size // replicas, **options)
        ours = kind(model, args, train_dataset=data, **extras or {})
        ours.train()
        with alone():
            args = arguments(tmp_path, device, per_device_train_batch_size=size, **options)
            theirs = kind(plain, args, train_dataset=data, **extras or {})
            theirs.train()
        assert type(theirs) is kind
        return ours, theirs

    return trained


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


@pytest.mark.ranks(4)
@pytest.mark.slow
def test_two_epochs_whose_last_batch_has_one_sample(trained, mixed):
    options = {"num_train_epochs": 2, "include_num_input_tokens_seen": "all"}
    ours, theirs = trained(llama(), mixed, samples(BATCH + 1), **options)
    assert_same_training(ours, theirs)
    assert ours.state.total_flos == theirs.state.total_flos


@slow
@pytest.mark.parametrize(
    "options",
    [
        {"gradient_accumulation_steps": 3},
        {"gradient_checkpointing": True},
        {"optim": "sgd", "max_grad_norm": 0},
        {"label_smoothing_factor": 0.1},
        {"dataloader_drop_last": True},
        {"train_sampling_strategy": "sequential"},
        {"optim": "adafactor"},
        {"dataloader_num_workers": 1, "dataloader_persistent_workers": True},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options(trained, replicas, options):
    assert_same_training(*trained(llama(), replicas, samples(BATCH + 5), num_train_epochs=2, **options))


@slow
def test_bfloat16(trained, replicas):
    assert_same_training(*trained(llama(), replicas, samples(2 * BATCH), bf16=True, num_train_epochs=1), 4e-2)


@slow
def test_an_iterable_dataset(trained, replicas):
    assert_same_training(*trained(llama(), replicas, Stream(samples(BATCH + 1)), max_steps=3))


@slow
def test_a_subclass_with_a_mean_loss_and_a_step_of_its_own(trained, replicas):
    class Own(transformers.Trainer):
        def __init__(self, model, args, **others):
            super().__init__(model=model, args=args, **others)
            self.args = args
            self.model_accepts_loss_kwargs = False

        def training_step(self, model, inputs, num_items_in_batch=None):
            loss = model.train()(inputs["input_ids"], labels=inputs["input_ids"]).loss
            self.accelerator.backward(loss)
            return loss.detach()

    assert_same_training(*trained(llama(), replicas, samples(BATCH + 5), Own, num_train_epochs=2))


@slow
def test_means_of_each_replica(trained, replicas):
    data = [{"input_ids": x["input_ids"], "labels": x["input_ids"]} for x in samples(BATCH + 1)]
    options = {"average_tokens_across_devices": False, "gradient_accumulation_steps": 3, "num_train_epochs": 1}
    assert_same_training(*trained(llama(), replicas, data, **options))


def accuracy(prediction):
    return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids).mean()}


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize(
    ("count", "wrap"), [(7, list), *(pytest.param(*x, marks=slow) for x in [(1, list), (12, list), (10, Stream)])]
)
def test_evaluating_and_predicting(folder, device, mixed, count, wrap):
    def results(model):
        args = arguments(folder, device, per_device_eval_batch_size=3)
        trainer = transformers.Trainer(model, args, compute_metrics=accuracy)
        metrics, prediction = trainer.evaluate(wrap(samples(count))), trainer.predict(wrap(samples(count)))
        return [metrics["eval_loss"], metrics["eval_accuracy"]], prediction.predictions, prediction.label_ids

    ours = results(sharded(llama(), mixed, device))
    with alone():
        theirs = results(llama())
    for got, expected in zip(ours, theirs, strict=True):
        numpy.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-4, strict=True)


@slow
def test_padded_batches_and_metrics_by_batch(trained, replicas):
    def collate(rows):
        pad = functools.partial(torch.nn.utils.rnn.pad_sequence, [x["input_ids"] for x in rows], batch_first=True)
        return {"input_ids": pad(), "attention_mask": (pad() > 0).long(), "labels": pad(padding_value=-100)}

    def count_labels(prediction, compute_result):
        seen.append(int((prediction.label_ids != -100).sum()))
        if compute_result:
            totals.append(sum(seen))
            seen.clear()
        return {}

    seen, totals = [], []
    data = [{"input_ids": x["input_ids"][: 2 + i % 5]} for i, x in enumerate(samples(BATCH + 5))]
    extras = {"data_collator": collate, "compute_metrics": count_labels, "eval_dataset": data}
    options = {"num_train_epochs": 1, "eval_strategy": "steps", "batch_eval_metrics": True}
    assert_same_training(*trained(llama(), replicas, data, extras=extras, **options))
    assert totals == [sum(len(x["input_ids"]) for x in data)] * 4


@slow
def test_a_failure_of_one_ranks_dataset_raises_on_all(folder, device, replicas):
    def collate(rows):
        if world().rank == world().size - 1:
            raise RuntimeError("a damaged sample")
        return transformers.default_data_collator(rows)

    trainer = transformers.Trainer(sharded(llama(), replicas, device), arguments(folder, device), collate, samples(99))
    with pytest.raises(RuntimeError, match="a damaged sample"):
        trainer.train()


@slow
def test_predicting_with_generate(folder, device, replicas):
    def predicted(model):
        options = {"per_device_eval_batch_size": 2, "predict_with_generate": True, "generation_max_length": 9}
        args = arguments(folder, device, transformers.Seq2SeqTrainingArguments, **options)
        prediction = transformers.Seq2SeqTrainer(model, args).predict(samples(5))
        return prediction.predictions.tolist(), prediction.metrics["test_loss"]

    ours = predicted(sharded(llama(), replicas, device))
    with alone():
        tokens, loss = predicted(llama())
    assert ours == (tokens, pytest.approx(loss, rel=1e-4))


@pytest.mark.parametrize(
    "step", [pytest.param(1, marks=pytest.mark.ranks(2)), pytest.param(2, marks=slow), pytest.param(3, marks=slow)]
)
def test_resuming_on_another_mesh(trained, folder, device, mixed, step):
    data, options = samples(2 * BATCH), {"num_train_epochs": 2, "max_steps": step + 2}
    ours, theirs = trained(llama(), 1, data, save_strategy="steps", save_steps=step, **options)
    assert_same_training(ours, theirs)
    options |= {"gradient_accumulation_steps": 2, "per_device_train_batch_size": BATCH // 2 // mixed}
    resumed = transformers.Trainer(sharded(llama(), mixed, device), arguments(folder, device, **options), None, data)
    resumed.train(str(folder / f"checkpoint-{step}"))
    assert_same_training(resumed, theirs)


@slow
def test_resuming_with_dropout_past_a_killed_save(folder, device, replicas):
    def trainer():
        args = arguments(folder, device, max_steps=3, save_strategy="steps", save_steps=1)
        return transformers.Trainer(sharded(llama(attention_dropout=0.5), replicas, device), args, None, samples(99))

    (first := trainer()).train()
    if world().rank == 0:
        for step in 2, 3:
            (folder / f"checkpoint-{step}/trainer_state.json").unlink()
    world().barrier()
    (second := trainer()).train(resume_from_checkpoint=True)
    assert_same_training(second, first)


@slow
def test_resuming_what_one_process_saved(tmp_path, folder, device, replicas):
    data, options = samples(3 * BATCH), {"num_train_epochs": 1, "per_device_train_batch_size": BATCH}
    with alone():
        args = arguments(tmp_path, device, save_strategy="steps", save_steps=1, **options)
        (theirs := transformers.Trainer(llama(), args, None, data)).train()
    if world().rank == 0:
        (tmp_path / "checkpoint-1").rename(folder / "checkpoint-1")
    world().barrier()
    args = arguments(folder, device, **options | {"per_device_train_batch_size": BATCH // replicas})
    (ours := transformers.Trainer(sharded(llama(), replicas, device), args, None, data)).train(True)
    assert_same_training(ours, theirs)


@slow
@pytest.mark.parametrize("save_only_model", [False, True])
def test_the_best_model_is_kept_and_loaded(trained, folder, tmp_path, replicas, save_only_model):
    options = {"save_strategy": "steps", "eval_strategy": "steps", "save_steps": 1, "save_total_limit": 2}
    options |= {
        "load_best_model_at_end": True,
        "greater_is_better": True,  # so that the last one is not the best
        "max_steps": 3,
        "per_device_eval_batch_size": 2,
    }
    extras = {"eval_dataset": samples(5, seed=1)}
    ours, theirs = trained(llama(), replicas, samples(BATCH), extras=extras, save_only_model=save_only_model, **options)
    assert_same_training(ours, theirs)
    assert ours.state.best_global_step == theirs.state.best_global_step < 3
    assert sorted(os.listdir(folder)) == sorted(os.listdir(tmp_path))
    world().barrier()
    ours.save_model(folder / "final")
    assert_same_parameters(type(theirs.model).from_pretrained(folder / "final"), ours.model, 0)
    assert type(torch.load(folder / "final/training_args.bin", weights_only=False)) is transformers.TrainingArguments


@slow
def test_a_module_around_a_sharded_model(folder, tmp_path, device, replicas):
    class Classifier(torch.nn.Module):
        def __init__(self, body):
            super().__init__()
            torch.manual_seed(0)
            self.body, self.head = body, torch.nn.Linear(53, 3, device=device.device)

        def forward(self, input_ids, labels):
            return {"loss": torch.nn.functional.cross_entropy(self.head(self.body(input_ids).logits[:, -1]), labels)}

    def trainer(body, where, count):
        args = arguments(where, device, max_steps=2, per_device_train_batch_size=BATCH // count, **saves)
        return transformers.Trainer(Classifier(body), args, None, data)

    data = [{"input_ids": x["input_ids"], "labels": i % 3} for i, x in enumerate(samples(BATCH + 5))]
    saves = {"save_strategy": "steps", "save_steps": 1}
    plain = llama(tie_word_embeddings=False)
    trainer(sharded(plain, replicas, device), folder, replicas).train()
    (ours := trainer(sharded(plain, replicas, device), folder, replicas)).train(str(folder / "checkpoint-1"))
    with alone():
        (theirs := trainer(plain, tmp_path, 1)).train()
    assert_same_training(ours, theirs)


@slow
def test_tensor_parallel_ranks_mask_the_same_tokens(folder, device):
    def collate(rows):
        ids = torch.stack([x["input_ids"] for x in rows])
        return {"input_ids": ids.masked_fill(torch.rand(ids.shape) < 0.3, 3), "labels": ids}

    def losses(seed):
        model = sharded(tiny("BertForMaskedLM", num_hidden_layers=1), 1, device)
        trainer = transformers.Trainer(model, arguments(folder, device, max_steps=2), collate, samples(16))
        torch.manual_seed(seed)
        trainer.train()
        return logged(trainer)

    assert losses(world().rank) == losses(0)


@pytest.mark.ranks(2)
def test_refusals(folder, device, multidevice_test):
    model = sharded(llama(), 1, device)
    for name in ["auto_find_batch_size", "save_on_each_node", "fsdp", "deepspeed"]:
        setattr(args := arguments(folder, device), name, True)
        with pytest.raises(RuntimeError, match=f"refuses {name}"):
            transformers.Trainer(model, args)
    with pytest.raises(RuntimeError, match="seed=1"):
        transformers.Trainer(model, arguments(folder, device, seed=world().rank))
    with pytest.raises(RuntimeError, match="model_init"):
        transformers.Trainer(args=arguments(folder, device), model_init=lambda: model)
    with pytest.raises(ValueError, match="no complete checkpoint"):
        transformers.Trainer(model, arguments(folder, device), None, samples(1)).train(True)
    part = meshfuser.parallelize(llama(), torch_mesh((multidevice_test.size, 1), device.device)["tp"])
    with pytest.raises(RuntimeError, match="data_parallel="):
        transformers.Trainer(part, arguments(folder, device))
