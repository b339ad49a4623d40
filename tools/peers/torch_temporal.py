"""Trains swin_flax's GRU or transformer in PyTorch, on rows in memory, and prints its warm rate as JSON."""

import argparse
import json
import time

import numpy as np
import torch
from torch import nn

NUM_HEADS = 2
BLOCK_STEPS = 50


class TemporalClassifier(nn.Module):
    def __init__(self, name: str, feature_count: int, window: int, dim: int, depth: int) -> None:
        super().__init__()
        self.projection, self.unknown_projection = nn.Linear(feature_count, dim), nn.Linear(feature_count, dim, False)
        self.head = nn.Sequential(nn.LayerNorm(2 * dim), nn.Dropout(0.1), nn.Linear(2 * dim, 2))
        self.gru = nn.GRU(dim, dim, depth, batch_first=True) if name == "gru" else None
        if not self.gru:
            self.position_embedding = nn.Parameter(0.2 * torch.randn(window, dim))
            self.blocks = nn.ModuleList(TransformerBlock(window, dim) for _ in range(depth))

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        z = rows.nan_to_num()
        x = self.projection(z.sign() * z.abs().log1p()) + self.unknown_projection(rows.isnan().float())
        if self.gru:
            x = self.gru(x)[0]
        else:
            x = x + self.position_embedding
            for block in self.blocks:
                x = block(x)
        return self.head(torch.cat([x.mean(1), x[:, -1]], -1))


class TransformerBlock(nn.Module):
    def __init__(self, window: int, dim: int) -> None:
        super().__init__()
        self.qkv, self.proj = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 3 * dim)), nn.Linear(dim, dim)
        self.mlp = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 4 * dim), nn.GELU(), nn.Linear(4 * dim, dim))
        distances = torch.arange(window)[:, None] - torch.arange(window)
        slopes = torch.tensor(np.geomspace(1, 1 / window, NUM_HEADS), dtype=torch.float32)[:, None, None]
        self.register_buffer("bias", torch.where(distances >= 0, -slopes * distances, -1e9)[None])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (3, NUM_HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(query, key, value, self.bias)
        x = x + self.proj(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=("gru", "transformer"))
    for name in ("feature_count", "window", "dim", "depth", "batch_size", "block_count"):
        parser.add_argument(name, type=int)
    parser.add_argument("--compile", action="store_true")
    flags = parser.parse_args()
    model = TemporalClassifier(flags.name, flags.feature_count, flags.window, flags.dim, flags.depth)
    forward = torch.compile(model) if flags.compile else model
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, fused=True)
    windows = torch.randn(100_000, flags.feature_count).unfold(0, flags.window, 1).transpose(1, 2)
    labels, rates = torch.randint(2, (len(windows),)), []
    for _ in range(flags.block_count):
        start = time.perf_counter()
        for indices in torch.randint(len(windows), (BLOCK_STEPS, flags.batch_size)):
            optimizer.zero_grad()
            nn.functional.cross_entropy(forward(windows[indices]), labels[indices]).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
            optimizer.step()
        rates.append(BLOCK_STEPS * flags.batch_size / (time.perf_counter() - start))
    print(json.dumps({"rates": rates[1:], "parameters": sum(tensor.numel() for tensor in model.parameters())}))


if __name__ == "__main__":
    main()
