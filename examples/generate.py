"""Greedy generation from a Hugging Face MoE model whose experts are spread over the ranks.

    torchrun --nproc-per-node 2 examples/generate.py ibm-granite/granite-3.1-1b-a400m-instruct "What is a GPU?"
    python examples/generate.py --stock ibm-granite/granite-3.1-1b-a400m-instruct "What is a GPU?"

Ranks take the prompts in turn. `--stock` runs transformers alone in one process, for comparison. It runs on CPUs when
there is no GPU.
"""

import argparse
import math
import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_ep
import torch_ep.integrations.transformers


def generate(args: argparse.Namespace, device: torch.device) -> list[str]:
    """The answer to each prompt, on every rank."""
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    torch_ep.integrations.transformers.register()
    model = AutoModelForCausalLM.from_pretrained(
        args.model,
        dtype=torch.bfloat16 if device.type == "cuda" else torch.float32,
        experts_implementation=None if args.stock else "torch_ep",  # which keeps FP8 and MXFP4 experts as they are
    )

    def encode(prompt: str) -> dict[str, torch.Tensor]:
        if tokenizer.chat_template is None:
            return tokenizer(prompt, return_tensors="pt")
        chat = [{"role": "user", "content": prompt}]
        return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")

    def answer(prompt: dict[str, torch.Tensor]) -> str:
        ids = prompt["input_ids"].to(device)
        # A rank that finishes early stays in generate, so that its experts go on serving the others.
        tokens = model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=args.max_new_tokens, do_sample=False
        )
        return tokenizer.decode(tokens[0, ids.shape[1] :], skip_special_tokens=True)

    prompts = [encode(prompt) for prompt in args.prompts]
    if args.stock:
        model.to(device)
        return [answer(prompt) for prompt in prompts]

    ranks = dist.get_world_size()
    mesh = init_device_mesh(device.type, (ranks,), mesh_dim_names=("ep",))
    answers: list[str] = []
    with torch_ep.parallelize(model, mesh, headroom=2, fsdp=False):
        model.to(device)
        for turn in range(math.ceil(len(prompts) / ranks)):
            # Every rank must make the same calls, so one that has no prompt left repeats another.
            own = answer(prompts[(turn * ranks + dist.get_rank()) % len(prompts)])
            gathered = [""] * ranks
            dist.all_gather_object(gathered, own)
            answers += gathered
    return answers[: len(prompts)]


def arguments() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("prompts", nargs="+", metavar="prompt")
    parser.add_argument("--max-new-tokens", type=int, default=32)
    parser.add_argument("--stock", action="store_true", help="one process, without torch_ep")
    return parser


def main() -> None:
    args = arguments().parse_args()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if not args.stock:
        dist.init_process_group(dist.get_default_backend_for_device(device))
    answers = generate(args, device)
    if args.stock or dist.get_rank() == 0:
        for prompt, answer in zip(args.prompts, answers, strict=True):
            print(f"> {prompt}\n{answer}\n")
    if not args.stock:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
