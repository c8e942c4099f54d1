"""Compile a hand-written PyTorch model from its training checkpoint, and prove that the spec describes it."""

import tempfile
from pathlib import Path

import torch
from torch import nn

import blockc

SPEC = Path(__file__).with_name("own_model.yaml")


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.ln1, self.ln2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attn = nn.MultiheadAttention(width, heads, dropout=0.1, batch_first=True)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.ReLU(), nn.Dropout(0.1), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor, padding: torch.Tensor | None) -> torch.Tensor:
        normed = self.ln1(x)
        x = x + self.attn(normed, normed, normed, key_padding_mask=padding, need_weights=False)[0]
        return x + self.mlp(self.ln2(x))


class Encoder(nn.Module):
    def __init__(self, width: int = 64, heads: int = 4, layers: int = 3) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(layers))

    def forward(self, x: torch.Tensor, padding: torch.Tensor | None = None) -> torch.Tensor:
        for block in self.blocks:
            x = block(x, padding)
        return x


def main() -> None:
    model = Encoder()
    optimiser = torch.optim.AdamW(model.parameters())
    model(torch.randn(2, 5, 64)).square().mean().backward()
    optimiser.step()
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = Path(folder, "checkpoint.pt")
        torch.save({"epoch": 1, "model": model.state_dict(), "optimizer": optimiser.state_dict()}, checkpoint)
        print(blockc.compile(SPEC, weights=checkpoint, against=model).summary())


if __name__ == "__main__":
    main()
