"""`Trainer` and `SFTTrainer` on two ranks, against the same in one process on stock experts."""

import contextlib
import os
from unittest import mock

import pytest
import torch

from tests.integrations._models import (
    VOCABULARY,
    build,
    load,
    load_sharded,
    newest,
    register,
    save_tokenizer,
    spread,
    transformers,
)
from tests.integrations.test_quantized import write

pytest.importorskip("accelerate")

ROWS = torch.randint(2, VOCABULARY, (32, 9), generator=torch.Generator().manual_seed(0)).tolist()
DATA = [{"input_ids": row, "labels": row} for row in ROWS]
BY_ACCELERATE = "parallelize, fsdp=True"  # the one route that transformers 5.17 has


@contextlib.contextmanager
def launched(rank, ranks, device="cpu"):
    """The environment of torchrun. accelerate reads it once per process, unless it is reset."""
    from accelerate.state import AcceleratorState

    local_rank = rank if device == "cpu" else torch.cuda.current_device()
    variables = {
        "RANK": rank,
        "LOCAL_RANK": local_rank,
        "WORLD_SIZE": ranks,
        "LOCAL_WORLD_SIZE": ranks,
        "MASTER_ADDR": "127.0.0.1",
    }
    with mock.patch.dict(os.environ, {key: str(value) for key, value in variables.items() if ranks > 1}):
        try:
            yield
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)


@contextlib.contextmanager
def as_on_gpus():
    """On CPUs, accelerate ignores `fsdp=True` and refuses tensor parallelism."""
    from accelerate import ParallelismConfig
    from accelerate.state import AcceleratorState, DistributedType, PartialState

    def start(state, *args, **kwargs):
        stock(state, *args, **kwargs)
        if (plugin := kwargs.get("fsdp_plugin")) is not None and state.distributed_type == DistributedType.MULTI_CPU:
            state.fsdp_plugin = plugin
            state.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP

    stock = AcceleratorState.__init__
    with (
        mock.patch.object(AcceleratorState, "__init__", start),
        mock.patch.object(ParallelismConfig, "_validate_accelerator"),
    ):
        yield


def settings(folder, ranks, device="cpu"):
    return {
        "output_dir": str(folder),
        "use_cpu": device == "cpu",
        "bf16": device == "cuda",
        # One process gets the ranks' micro-batches, since the router's auxiliary loss depends on what is in each.
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": 4 // ranks,
        "train_sampling_strategy": "sequential",
        "learning_rate": 1e-3,
        "max_steps": 4,
        "logging_steps": 1,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "save_steps": 2,
        "report_to": [],
        "disable_tqdm": True,
    }


def trainer_for(folder, out, ranks, route, kind, device):
    if route == "sharded, tp":
        model, ranks = load_sharded(folder, tp_size=2, ep_size=2), 1  # They share each batch.
    elif route == "alone":
        register()
        model = load(folder, experts_implementation="torch_ep")
    else:
        model = load_sharded(folder) if route == "sharded" else load(folder)
    if route.startswith("parallelize"):
        spread(model.to(device), device, fsdp=route != "parallelize, no FSDP")
    options = settings(out, ranks, device)
    if route == BY_ACCELERATE:
        options |= {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}}
    if kind == "Trainer":
        # With a sharded state dict, transformers' ranks race to see the best checkpoint's folder.
        arguments = transformers.TrainingArguments(**options, load_best_model_at_end=route != BY_ACCELERATE)
        return transformers.Trainer(model, arguments, train_dataset=DATA, eval_dataset=DATA[:4])
    from datasets import Dataset
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    torch.manual_seed(0)
    data = Dataset.from_list([{"input_ids": row} for row in ROWS])
    lora = LoraConfig(r=4, target_modules="all-linear")
    return SFTTrainer(model, SFTConfig(**options), train_dataset=data, eval_dataset=data.take(4), peft_config=lora)


def history(trainer):
    keys = "loss", "grad_norm", "eval_loss"
    return {f"{key} {entry['step']}": entry[key] for entry in trainer.state.log_history for key in keys if key in entry}


def train(rank, ranks, folder, route, kind, device):
    with launched(rank, ranks, device), as_on_gpus():
        trainer = trainer_for(folder / "base", folder / route, ranks, route, kind, device)
        first = trainer.evaluate()["eval_loss"]
        trainer.train()
        save = trainer.model.save_pretrained if route == BY_ACCELERATE else trainer.save_model
        save(str(folder / route / "final"))
        seen = history(trainer) | {"first": first}
        if route != "stock":
            resumed = trainer_for(folder / "base", folder / "resumed", ranks, route, kind, device)
            resumed.train(str(folder / route / "checkpoint-2"))
            assert history(resumed) == pytest.approx(history(trainer), rel=1e-6 if device == "cpu" else 1e-3)
    return seen


CASES = [
    pytest.param("parallelize", "Trainer", marks=newest),
    pytest.param("parallelize, no FSDP", "Trainer", marks=newest),
    pytest.param("sharded", "Trainer", marks=newest),
    pytest.param("sharded, tp", "Trainer", marks=newest),
    pytest.param("parallelize", "SFTTrainer", marks=[newest, pytest.mark.exhaustive]),
    pytest.param("sharded", "SFTTrainer", marks=newest),
    (BY_ACCELERATE, "Trainer"),
]


def like_stock(ranks, folder, route, kind, device, tolerance):
    from safetensors.torch import load_file

    build("qwen3_moe", num_hidden_layers=1).save_pretrained(folder / "base")
    save_tokenizer(folder / "base")
    expected = train(0, 1, folder, "stock", kind, device)
    assert len(expected) == 11
    for seen in ranks(train, 2, 2, folder, route, kind, device, device=device):
        assert seen == pytest.approx(expected, rel=tolerance)
    ours, stock = (load_file(*(folder / each / "final").glob("*.safetensors")) for each in (route, "stock"))
    assert ours.keys() == stock.keys()
    error, size = (torch.stack([(stock[key] - scale * ours[key]).norm() for key in stock]).norm() for scale in (1, 0))
    assert error <= tolerance * size


@pytest.mark.parametrize(("route", "kind"), CASES)
def test_train_evaluate_resume_and_save(ranks, tmp_path, route, kind):
    like_stock(ranks, tmp_path, route, kind, "cpu", 1e-4)


@pytest.mark.parametrize("route", ["alone", pytest.param("parallelize", marks=newest)])
def test_resuming_with_tied_embeddings_and_experts_that_the_hub_stores_apart(ranks, tmp_path, route):
    build("qwen3_moe", num_hidden_layers=1, tie_word_embeddings=True).save_pretrained(tmp_path / "base")
    if route == "alone":
        train(0, 1, tmp_path, route, "Trainer", "cpu")
    else:
        ranks(train, 2, 2, tmp_path, route, "Trainer", "cpu")
    torch.testing.assert_close(*(load(tmp_path / route / each).state_dict() for each in ("checkpoint-4", "final")))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "route", [pytest.param("parallelize", marks=newest), pytest.param("sharded", marks=newest), BY_ACCELERATE]
)
def test_the_same_in_bfloat16_on_the_kernels(ranks, tmp_path, route):
    like_stock(ranks, tmp_path, route, "Trainer", "cuda", 0.05)


def refusals(rank, folder):
    def start(model, **options):
        transformers.Trainer(model, transformers.TrainingArguments(**settings(folder, 2) | options), eval_dataset=DATA)

    with launched(rank, 2):
        spread(model := build("mixtral"), "cpu")
        with pytest.raises(ValueError, match=r"sharded already.*leave fsdp and deepspeed unset"):
            start(model, fsdp=True)
        with pytest.raises(ValueError, match="pass model, not model_init"):
            transformers.Trainer(
                model_init=lambda: model, args=transformers.TrainingArguments(str(folder), use_cpu=True)
            )
        spread(model := build("mixtral"), "cpu", (2, 1, 1), fsdp=False)
        with pytest.raises(ValueError, match="leave parallelize's fsdp at True"):
            start(model)


@newest
def test_a_setting_that_cannot_work_is_told_the_one_that_does(ranks, tmp_path):
    ranks(refusals, 2, tmp_path)


def example(rank, ranks, arguments):
    from examples import finetune

    with launched(rank, ranks):
        return finetune.finetune(finetune.arguments().parse_args(arguments))


@newest
def test_the_finetuning_example_gives_stocks_losses(ranks, tmp_path):
    build("granitemoe").save_pretrained(tmp_path / "base")
    save_tokenizer(tmp_path / "base")
    (tmp_path / "text").write_text("\n".join(" ".join(f"w{word}" for word in row) for row in ROWS))
    common = [str(tmp_path / "base"), str(tmp_path / "text"), "--steps", "3", "--batch-size", "4", "--output"]
    expected = example(0, 1, [*common, str(tmp_path / "stock"), "--stock"])
    assert len(expected) == 3
    assert ranks(example, 2, 2, [*common, str(tmp_path / "ours")]) == [pytest.approx(expected, rel=1e-5)] * 2
    ours, stock = (load(tmp_path / name / "merged").state_dict() for name in ("ours", "stock"))
    torch.testing.assert_close(ours, stock, rtol=0, atol=1e-4)


@newest
def test_the_example_keeps_the_adapter_of_a_quantised_checkpoint(ranks, tmp_path):
    write(tmp_path, "mxfp4", num_hidden_layers=1)
    save_tokenizer(tmp_path / "quantised")
    (tmp_path / "text").write_text("w2 w3 w4\nw5 w6 w7")
    options = ["--steps", "2", "--batch-size", "2", "--learning-rate", "1e-2", "--output", str(tmp_path / "out")]
    for first, second in ranks(example, 2, 2, [str(tmp_path / "quantised"), str(tmp_path / "text"), *options]):
        assert second < first
    assert (tmp_path / "out/adapter/adapter_model.safetensors").exists()
    assert not (tmp_path / "out/merged").exists()
