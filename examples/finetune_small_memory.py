"""Fine-tunes every weight of a pretrained language model on Python's reference manual.

The weights are bfloat16, the state has 8 bits and lies in host memory, and no gradient outlives
its update. On a GPU that takes about two bytes for each parameter, beside the activations.
"""

import argparse
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import mmopt
from mmopt.cli import tiny_gpt

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def rows_of(text: Tensor, tokenizer: Any, length: int) -> Tensor:
    tokens = tokenizer(bytes(text.tolist()).decode(), return_tensors="pt", verbose=False).input_ids
    return tokens[0].unfold(0, length, length).to(DEVICE)


@torch.no_grad()
def held_out_loss(model: Any, rows: Tensor) -> float:
    model.eval()
    losses = [model(batch, labels=batch, use_cache=False).loss for batch in rows[:16].split(4)]
    model.train()
    return torch.stack(losses).mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2", help="a name or a folder")
    parser.add_argument("--updates", type=int, default=100)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--length", type=int, default=64, help="tokens in a row")
    parser.add_argument("--lr", type=float, default=1e-4)
    args = parser.parse_args()

    torch.manual_seed(0)
    tokenizer, text = AutoTokenizer.from_pretrained(args.model), tiny_gpt.load_text()
    train, dev = (rows_of(text[part], tokenizer, args.length) for part in ("train", "dev"))
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16).to(DEVICE)
    optimizer = mmopt.AdamW8bit(
        model.parameters(), lr=args.lr, step_in_backward=True, offload_state=True
    )
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, args.updates)

    print(f"held-out loss before: {held_out_loss(model, dev):.3f}", flush=True)
    for _ in range(args.updates):
        batch = train[torch.randint(len(train), (args.batch_size,))]
        model(batch, labels=batch, use_cache=False).loss.backward()
        optimizer.step()
        schedule.step()
    if DEVICE == "cuda":
        each = torch.cuda.max_memory_allocated() / model.num_parameters()
        print(f"peak GPU memory, with activations: {each:.2f} bytes for each parameter")
    print(f"held-out loss after: {held_out_loss(model, dev):.3f}")


if __name__ == "__main__":
    main()
