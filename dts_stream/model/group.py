"""What the default model learns of one group of channels in closed form, before the network."""

import numpy as np
import torch
from torch import Tensor, nn

from dts_stream.model import prior
from dts_stream.model.cells import CLASSES
from dts_stream.model.folder import ModelInfo
from dts_stream.model.frame import CORE, DAY_MS, PAST, SPAN, Framer
from dts_stream.model.history import History

_DAYS_FOR_DAILY, _DAYS_FOR_WEEKLY = 12, 84
_ROWS_A_SPAN = 8


class Group(nn.Module):
    channels: Tensor
    taps: Tensor
    levels: Tensor
    trust: Tensor
    widen: Tensor
    whiten: Tensor
    colour: Tensor
    ahead: Tensor
    kin: Tensor

    def __init__(self, info: ModelInfo, members: tuple[int, ...]) -> None:
        super().__init__()
        count, self.members = len(members), list(members)
        columns = [info.columns[member] for member in members]
        self.framer = Framer([c.centre for c in columns], [c.scale for c in columns], info.step_ms)
        self.links = nn.Parameter(torch.zeros(count, count))
        self.register_buffer("channels", torch.tensor(members), persistent=False)
        self.register_buffer("taps", torch.zeros(count, count, prior.LAGS + 1))
        self.register_buffer("levels", torch.zeros(count, count))  # a root of their covariance
        self.register_buffer("trust", torch.ones(count, CLASSES))
        self.register_buffer("widen", torch.ones(CLASSES))

    def prepare(self) -> None:
        """Derive the prior's matrices, which are too large to store."""
        mix = self.taps[..., 0].cpu().double().inverse()
        covariance = (mix @ mix.T).float()
        size = covariance.diagonal().sqrt()
        ties = (covariance / size / size[:, None]).square().fill_diagonal_(0)
        kin = ties / (ties.sum(1, keepdim=True) + 0.05)
        derived = prior.unroll(self.taps, CORE)._asdict() | {"kin": kin}
        for name, tensor in derived.items():
            self.register_buffer(name, tensor.to(self.links.device), persistent=False)

    @property
    def operators(self) -> prior.Operators:
        return prior.Operators(self.whiten, self.colour, self.ahead)

    def forecast(self, line: Tensor) -> Tensor:
        """The prior's mean over the core, given the line before it."""
        last = line[..., PAST - 1 : PAST]
        past = prior.by_time(line[..., PAST - prior.LAGS - 1 : PAST] - last)
        return prior.by_channel(past @ self.ahead, len(self.members)).add_(last)

    def innovations(self, departure: Tensor) -> Tensor:
        """Those of a departure from that mean, over the core's first steps."""
        rows = prior.by_time(departure)
        whiten = self.whiten[: rows.shape[1], : rows.shape[1]]
        return prior.by_channel(rows @ whiten, len(self.members))

    def fit(self, history: History, rng: np.random.Generator, spans: int) -> None:
        """Fit scales, calendar and prior to so many spans, on the CPU."""
        spans = min(spans, len(history.rows[False]) // 3 + 8)
        values, start, usable = history.draw(rng, spans, range(1 - SPAN, 1))
        batch = torch.from_numpy(values[..., self.members]).mT, torch.from_numpy(start)
        self._fit_scales(history, self.framer(*batch).volatility[..., 0])
        frame = self.framer(*batch)
        self.framer.typical.copy_((frame.volatility - 1e-12).mean(0))
        sizes, vectors = torch.linalg.eigh(torch.atleast_2d(frame.level[..., 0].T.cov()))
        self.levels.copy_(vectors * sizes.clamp(min=0).sqrt())
        self._fit_calendar(history)

        changes = frame.line.diff()[..., -prior.LAGS - _ROWS_A_SPAN :].unfold(-1, prior.LAGS + 1, 1)
        known = frame.observed[..., 1:] & frame.observed[..., :-1]
        known = (known & torch.from_numpy(usable[:, None, 1:]))[..., -_ROWS_A_SPAN:]
        self.taps = prior.fit(changes.transpose(1, 2).flatten(0, 1), known.mT.flatten(0, 1))
        self.prepare()
        self.links.data.copy_(self.kin)

    def _fit_scales(self, history: History, volatility: Tensor) -> None:
        calm, middle, busy = volatility.quantile(torch.tensor([0.01, 0.5, 0.99]), 0)
        calm, busy = (calm / 2).where(calm > 1e-9, 0), (busy * 2).where(busy > 1e-9, torch.inf)
        # Where the series differ much in size, only a span itself can say how large a change is.
        sizes = torch.stack(
            [
                torch.from_numpy(history.values[rows][:, self.members]).diff(dim=0).abs().nanmean(0)
                for rows in history.by_series()
            ]
        )
        low, high = sizes.nanquantile(sizes.new_tensor([0.05, 0.95]), 0)
        mixed = (high > 4 * low) & (middle > 1e-9)
        self.framer.calm.copy_(middle.where(mixed, calm)[:, None])
        self.framer.busy.copy_(middle.where(mixed, busy)[:, None])

    def _fit_calendar(self, history: History) -> None:
        """The mean day or week, if the history has enough of them to tell it from chance."""
        framer, rows = self.framer, history.rows[False]
        days = history.steps * framer.step_ms / DAY_MS
        daily = days >= _DAYS_FOR_DAILY and framer.step_ms < DAY_MS
        weekly = days >= _DAYS_FOR_WEEKLY and framer.step_ms < 7 * DAY_MS
        framer.calendar.copy_(torch.tensor([daily, daily, weekly] * 2))
        bins = framer.week_bin(torch.from_numpy(history.step[rows]))
        values = (torch.from_numpy(history.values[rows][:, self.members]) - framer.centre.T).float()
        values = (values / framer.scale.T.float()).clamp(-6, 6)
        total = torch.zeros_like(framer.profile).index_add_(0, bins, values.nan_to_num())
        count = torch.zeros_like(framer.profile).index_add_(0, bins, (~values.isnan()).float())
        mean = total.sum(0) / count.sum(0).clamp(min=1)
        spectrum = torch.fft.rfft((total - mean * count) / count.mean(0).clamp(min=1e-9), dim=0)
        harmonic = torch.arange(len(spectrum))[:, None]
        keep = (harmonic % 7 == 0) & (harmonic <= 7 * 8) & daily | (harmonic <= 7 * 4) & weekly
        framer.profile.copy_(torch.fft.irfft(spectrum * keep, len(framer.profile), dim=0))
