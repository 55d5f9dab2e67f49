"""A small byte-level transformer, and real text for it that needs no download."""

from collections.abc import Sequence
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..stack.module import Stack

CONTEXT = 48
VOCABULARY = 128


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attend, self.project = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.widen, self.narrow = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (
            self.attend(self.norm1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        )
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.project(mixed.transpose(1, 2).flatten(2))
        return x + self.narrow(functional.gelu(self.widen(self.norm2(x))))


class TinyGPT(nn.Module):
    def __init__(self, width: int = 64, layers: int = 2, heads: int = 4) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, width), nn.Embedding(CONTEXT, width)
        for table in (self.tokens, self.positions):
            nn.init.normal_(table.weight, std=0.1)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, VOCABULARY)

    def forward(self, text: Tensor) -> Tensor:
        x = self.tokens(text) + self.positions.weight[: text.shape[1]]
        return self.head(self.norm(self.blocks(x))).float()


def load_text() -> dict[str, Tensor]:
    """Python's reference manual as rows of bytes, in "train", "dev" and "test".

    Topics quote each other, so repeated paragraphs are dropped before any is held out.
    """
    paragraphs = (" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    unique = list(dict.fromkeys(paragraphs))
    parts = {"dev": unique[0::20], "test": unique[10::20]}
    parts["train"] = [text for index, text in enumerate(unique) if index % 10]
    return {
        name: torch.tensor(list("\n".join(texts).encode("ascii", "replace")))
        for name, texts in parts.items()
    }


def sample(text: Tensor, size: int, generator: torch.Generator | None = None) -> Tensor:
    starts = torch.randint(len(text) - CONTEXT, (size, 1), generator=generator)
    return text[starts + torch.arange(CONTEXT + 1)]


def loss_on(model: nn.Module, batch: Tensor) -> Tensor:
    return functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())


def losses_on(stack: Stack, batches: Tensor) -> Tensor:
    """Each member's loss on its own batch."""
    logits, targets = stack.each(batches[..., :-1]), batches[..., 1:]
    losses = functional.cross_entropy(logits.flatten(0, 2), targets.flatten(), reduction="none")
    return losses.view(len(stack), -1).mean(1)


@torch.no_grad()
def held_out_loss(models: Sequence[nn.Module], text: Tensor) -> float:
    """Nats per byte, of the mean of the models' predictions."""
    rows = text.unfold(0, CONTEXT + 1, CONTEXT).to(next(models[0].parameters()).device)
    predicted = torch.stack([model(rows[:, :-1]).softmax(-1) for model in models]).mean(0)
    return functional.nll_loss(predicted.log().flatten(0, 1), rows[:, 1:].flatten()).item()
