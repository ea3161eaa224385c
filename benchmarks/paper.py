"""The paper preset's generation scores on windows of 24, by TimeGAN's protocol (Yoon et al. 2019).

python -m benchmarks.paper --etth ETTh1.csv [--budget SECONDS] [--only sines]
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from msgspec.structs import replace
from torch import Tensor, nn

from dts_stream.model.folder import PAPER
from dts_stream.model.training import train
from dts_stream.windows.batch import Series

LENGTH, BATCH = 24, 128
PUBLISHED = {"sines": (0.006, 0.093), "etth": (0.061, 0.119)}


def sines(count: int) -> np.ndarray:
    frequency, phase = np.random.default_rng(0).uniform(0, 0.1, (2, count, 1, 5))
    return (np.sin(frequency * np.arange(LENGTH)[:, None] + phase) + 1) / 2


class Judge(nn.Module):
    """The protocol's one-layer GRU, half as wide as the data has channels."""

    def __init__(self, inputs: int, channels: int) -> None:
        super().__init__()
        self.gru = nn.GRU(inputs, channels // 2, batch_first=True)
        self.out = nn.Linear(channels // 2, 1)

    def forward(self, windows: Tensor) -> Tensor:
        return self.out(self.gru(windows)[0])[..., 0]

    def fit(self, loss: Callable[[Tensor], Tensor], rows: int, steps: int) -> None:
        optimiser = torch.optim.Adam(self.parameters())
        for _ in range(steps):
            optimiser.zero_grad()
            loss(torch.randint(rows, (BATCH,))).backward()
            optimiser.step()


def discriminative(real: Tensor, fake: Tensor) -> float:
    """How far from chance a classifier tells the two apart."""
    both, split = torch.stack([real, fake]), int(0.8 * len(real))
    judge, label = Judge(real.shape[2], real.shape[2]), torch.tensor([[1.0], [0.0]])

    def logits(rows: Tensor | slice) -> Tensor:
        return judge(both[:, rows].flatten(0, 1))[:, -1].view(2, -1)

    cost = nn.BCEWithLogitsLoss()
    judge.fit(lambda rows: cost(logits(rows), label.expand(2, BATCH)), split, 2000)
    return abs(float(((logits(slice(split, None)) > 0) == label).float().mean()) - 0.5)


def predictive(real: Tensor, fake: Tensor) -> float:
    """Trained on the synthetic windows, the error on real ones of the last channel's next value."""
    judge = Judge(real.shape[2] - 1, real.shape[2])

    def error(windows: Tensor) -> Tensor:
        return (judge(windows[:, :-1, :-1]).sigmoid() - windows[:, 1:, -1]).abs().mean()

    judge.fit(lambda rows: error(fake[rows]), len(fake), 5000)
    return float(error(real).detach())


def measure(name: str, series: np.ndarray, options: argparse.Namespace) -> None:
    """`series` is (series, time, channel)."""
    history = [Series("", 0, one) for one in series]
    recipe = replace(PAPER, shape=replace(PAPER.shape, length=LENGTH))
    names, began = [str(n) for n in range(series.shape[2])], time.monotonic()
    model = train(history, names, 3_600_000, budget_s=options.budget, preset=recipe)
    took = time.monotonic() - began
    windows = np.lib.stride_tricks.sliding_window_view(series, LENGTH, axis=1)
    windows = np.random.default_rng(0).permutation(np.concatenate(windows).transpose(0, 2, 1))
    # Sines lies in [0, 1] as it is made, and the protocol scores it so.
    low, span = (0, 1) if name == "sines" else (series.min((0, 1)), np.ptp(series, (0, 1)))
    real, fake = (
        torch.tensor((data - low) / span, dtype=torch.float32)
        for data in (windows[: options.count], model.generate(options.count))
    )
    print(f"{name}: {model.info.training_steps} steps in {took:.0f} s on {model.device}")
    for score, published in zip((discriminative, predictive), PUBLISHED[name], strict=True):
        torch.manual_seed(0)
        runs = [score(real, fake) for _ in range(options.repeats)]
        figure = f"{np.mean(runs):.3f} +- {np.std(runs):.3f}"
        print(f"  {score.__name__:15} {figure}   published {published}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--etth", type=Path, help="ETTh1.csv; without it, only Sines runs")
    parser.add_argument("--only", choices=list(PUBLISHED))
    parser.add_argument("--budget", type=float, default=600, help="seconds of training for each")
    parser.add_argument("--count", type=int, default=2000, help="windows to generate")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if options.only != "etth":
        measure("sines", sines(10_000), options)
    if options.etth and options.only != "sines":
        measure("etth", pd.read_csv(options.etth, index_col=0).to_numpy()[None], options)


if __name__ == "__main__":
    main()
