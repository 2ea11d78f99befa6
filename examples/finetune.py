"""LoRA on a Hugging Face MoE model, experts included, from a checkpoint's name to a merged model on disk.

    torchrun --nproc-per-node 2 examples/finetune.py ibm-granite/granite-3.1-1b-a400m-instruct README.md
    python examples/finetune.py --stock ibm-granite/granite-3.1-1b-a400m-instruct README.md

Each line of the text file is one sample. Each rank reads only its own experts from the checkpoint. `--stock` runs
transformers alone in one process, for comparison. It runs on CPUs when there is no GPU, and needs the `finetune` extra.
An FP8 or MXFP4 checkpoint stays quantised, so only its adapter is saved.
"""

import argparse
import os
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)
from transformers.distributed import DistributedConfig

import torch_ep.integrations.transformers


def finetune(args: argparse.Namespace) -> list[float]:
    """Returns the loss of each step."""
    ranks, on_gpu = int(os.environ.get("WORLD_SIZE", 1)), torch.cuda.is_available()
    if args.batch_size % ranks:
        raise SystemExit(f"--batch-size must be a multiple of the {ranks} ranks, got {args.batch_size}")
    torch_ep.integrations.transformers.register()
    plan = DistributedConfig(fsdp_size=ranks, ep_size=ranks, ep_implementation="torch_ep")
    model = AutoModelForCausalLM.from_pretrained(
        args.model, dtype=torch.bfloat16 if on_gpu else torch.float32, distributed_config=None if args.stock else plan
    )

    torch.manual_seed(0)
    matrices = ["experts.gate_up_proj", "experts.down_proj"]
    model = get_peft_model(
        model, LoraConfig(r=args.rank, target_modules=["q_proj", "v_proj"], target_parameters=matrices)
    )

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    lines = filter(str.strip, args.text.read_text(encoding="utf-8").splitlines())
    trainer = Trainer(
        model,
        TrainingArguments(
            str(args.output),
            max_steps=args.steps,
            per_device_train_batch_size=args.batch_size // ranks,
            learning_rate=args.learning_rate,
            logging_steps=1,
            use_cpu=not on_gpu,
        ),
        data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
        train_dataset=[tokenizer(line, truncation=True, max_length=args.max_length) for line in lines],
    )
    trainer.train(resume_from_checkpoint=args.resume)

    # Every rank takes part in both saves, and the first one writes.
    trainer.save_model(str(args.output / "adapter"))
    if not getattr(model, "is_quantized", False):  # FP8 and MXFP4 would round the adapter away.
        model.merge_and_unload().save_pretrained(args.output / "merged")
        if trainer.is_world_process_zero():
            tokenizer.save_pretrained(args.output / "merged")
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def arguments() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("text", type=Path, help="a file with one sample on each line")
    parser.add_argument("--output", type=Path, default=Path("finetuned"), help="gets checkpoints, adapter/ and merged/")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=8, help="samples per step, over all ranks")
    parser.add_argument("--max-length", type=int, default=512, help="tokens per sample")
    parser.add_argument("--rank", type=int, default=8, help="of the adapters")
    parser.add_argument("--learning-rate", type=float, default=2e-4)
    parser.add_argument("--resume", action="store_true", help="go on from the last checkpoint in the output folder")
    parser.add_argument("--stock", action="store_true", help="one process, without torch_ep")
    return parser


if __name__ == "__main__":
    finetune(arguments().parse_args())
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
