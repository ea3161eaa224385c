"""A trained model, resident on its device. Arrays are (batch, time, channel), NaN for gaps."""

import hashlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np
import torch

from dts_stream.config.channels import ChannelConfig
from dts_stream.errors import DtsError
from dts_stream.model import folder, kinds, weights
from dts_stream.model.bridging import Climate
from dts_stream.model.chain import Noise
from dts_stream.model.copies import download, upload
from dts_stream.model.cuda_graphs import CudaGraphs, capacity_of
from dts_stream.model.devices import (
    cores,
    in_chunks,
    keep_freed_memory,
    passes,
    pick_device,
    side_by_side,
)
from dts_stream.model.estimate import Estimate
from dts_stream.model.folder import BASE, ModelInfo, Reader
from dts_stream.model.group import MOST_CHANNELS
from dts_stream.model.guided import GuidedModel
from dts_stream.model.live.network import Nowcaster
from dts_stream.model.network.denoiser import Denoiser
from dts_stream.model.paper import PaperModel
from dts_stream.model.sampling.diffusion import white
from dts_stream.model.span import AHEAD, HISTORY
from dts_stream.model.variograms import Variograms
from dts_stream.model.view import Map
from dts_stream.windows.batch import cut

T = TypeVar("T")

_GENERATED_A_SEED = 128
_RESIDENT = 4
_MOST_TILES = 4  # passes that a long lookahead may make of one
_loaded: dict[tuple[str, str, str], "Imputer"] = {}
_loading = threading.Lock()


@lru_cache(_RESIDENT)
def _bind(networks: tuple[Denoiser, Nowcaster], info: ModelInfo) -> "Imputer":
    device = next(networks[0].parameters()).device
    with cores(device):
        model = GuidedModel(info, networks).to(device)
        model.prepare()
    return Imputer(info, model)


class Imputer:
    def __init__(self, info: ModelInfo, model: GuidedModel | PaperModel) -> None:
        self.model = model.eval().requires_grad_(False)
        keep_freed_memory()
        self.device = str(next(model.parameters()).device)
        self.info = info if info.id else info.signed(weights.dump(self.model))
        on_cuda = self.device.startswith("cuda")
        self.graphs = CudaGraphs(model) if on_cuda and isinstance(model, GuidedModel) else None

    @classmethod
    def load(
        cls, path: str | Path = BASE, read: Reader | None = None, device: str | None = None
    ) -> "Imputer":
        """The process keeps one copy of each model."""
        info, target = folder.read_info(path, read), pick_device(device)
        key = str(path), info.id, str(target)
        with _loading:
            if key not in _loaded:
                with cores(target):
                    info, model = weights.load(path, info, read)
                    model.to(target).prepare()
                if len(_loaded) >= _RESIDENT:
                    del _loaded[next(iter(_loaded))]
                _loaded[key] = cls(info, model)
                _loaded[key]._warm_up()
            return _loaded[key]

    def bound(
        self,
        channels: Sequence[str],
        step_ms: int,
        kinds: Mapping[str, ChannelConfig] | None = None,
    ) -> "Imputer":
        """This network, for channels of which it knows nothing but what each span shows."""
        if not isinstance(self.model, GuidedModel):
            raise DtsError("a model of the paper preset serves only the channels it was trained on")
        return _bind(
            self.model.networks, self.info.blank(channels, step_ms, kinds or {}, MOST_CHANNELS)
        )

    def save(self, path: str | Path) -> None:
        folder.write_folder(path, self.info, weights.dump(self.model))

    def files(self) -> tuple[bytes, bytes]:
        """The contents of its folder: the description, and the weights."""
        return msgspec.json.encode(self.info), weights.dump(self.model)

    def host_cores(self) -> AbstractContextManager[Map]:
        """For NumPy's work around a call, which would leave a GPU idle if one core did it."""
        return cores("cpu")

    def share(self, work: Callable[[slice], T], count: int, at_once: int) -> Iterator[T]:
        """`work` on `count` spans, a pass's worth at a time, with about `at_once` in hand at most.

        The results come in order. A CPU's threads each do the whole of one, and so seldom wait.
        """
        return side_by_side(self.device, work, passes(self.device, count, self._widest, at_once))

    def climate(self, channel: int) -> Climate:
        """What is known in the long run of this channel's group."""
        number, members = next(item for item in enumerate(self.info.groups) if channel in item[1])
        variograms, paces = Variograms.blank(len(members)), np.array([0, np.inf])
        if isinstance(self.model, GuidedModel):
            group = self.model.each_group()[number]
            known = group.products, group.pairs, torch.stack([group.prior.calm, group.prior.busy])
            products, pairs, paces = (tensor.double().cpu().numpy() for tensor in known)
            variograms, paces = Variograms(products, pairs), paces.reshape(2, -1)
        columns = tuple(self.info.columns[member] for member in members)
        return Climate(members, columns, self.info.step_ms, variograms, paces)

    def impute(
        self,
        values: np.ndarray,
        start: np.ndarray,
        own: slice,
        parts: bool = False,
        horizon: int = 0,
    ) -> Estimate:
        """Estimate the gaps in `values[:, own]`, which begins at the steps `start`.

        The forecast of `horizon` steps after `values` comes too, if it fits in the same pass.
        """
        model, straight = self.model, kinds.straighten(values, self.info.columns)
        fits = 0 < horizon <= model.ahead and values.shape[1] - own.stop == model.margin
        after = slice(model.length - model.ahead, model.length - model.ahead + horizon)
        tiles = []
        for at, place in self._tiles(own, values.shape[1] - own.stop):
            places = [place, after] if fits and at + model.window >= _size(own) else [place]
            tiles.append(self._estimate(straight, start + at, own.start + at, places, parts))
        estimate = self._finish([tile[0] for tile in tiles], values, own)
        if not fits:
            return estimate
        return replace(estimate, ahead=self._finish_forecast(tiles[-1][1:], values, horizon))

    def forecast(self, history: np.ndarray, start: np.ndarray, horizon: int) -> Estimate:
        """Estimate `horizon` steps from `start`. Past the model's own, it feeds on its forecast."""
        straight, tiles = kinds.straighten(history, self.info.columns), list[Estimate]()
        length, reach = self.model.length, self.model.horizons
        ahead = next((steps for steps in reach if steps >= horizon), reach[-1])
        for done in range(0, horizon, ahead):
            place = slice(length - ahead, length - ahead + min(ahead, horizon - done))
            (tile,) = self._estimate(straight, start + done, straight.shape[1], [place], False)
            if tiles:
                last = tiles[-1]
                for edge, before, sign in ((tile.lo, last.lo, -1), (tile.hi, last.hi, 1)):
                    carried = (before - last.value)[:, -1:]
                    edge[:] = tile.value + sign * np.hypot(edge - tile.value, carried)
            tiles.append(tile)
            if done + ahead < horizon:
                straight = np.concatenate([straight[:, -self.model.span :], tile.value], axis=1)
        return self._finish_forecast(tiles, history, horizon)

    def nowcast(
        self, values: np.ndarray, start: np.ndarray, wanted: np.ndarray, horizon: int
    ) -> Estimate:
        """Estimate the last step of `values`, which is `start`, and up to AHEAD steps after it.

        Only the channels `wanted` (batch, channel) have estimates. A paper model has none.
        """
        model, (count, length, channels) = self.model, values.shape
        if not isinstance(model, GuidedModel):
            return Estimate.blank((count, 1, channels), horizon=horizon)
        spans = cut(kinds.straighten(values, self.info.columns), length - HISTORY, length)
        now, ahead = (Estimate.empty((count, steps, channels)) for steps in (1, horizon))

        def work(rows: slice) -> None:
            first = torch.tensor(start[rows] - (HISTORY - 1), device=self.device)
            asked = torch.tensor(wanted[rows], device=self.device)
            made = model.nowcast(self._upload(spans[rows], HISTORY + AHEAD), first, asked)
            bands = made.mT.cpu().numpy()
            now.bands[:, rows], ahead.bands[:, rows] = bands[:, :, :1], bands[:, :, 1 : 1 + horizon]

        self._in_chunks(count, work)
        now = self._finish([now], values, slice(length - 1, length))
        return (
            replace(now, ahead=self._finish_forecast([ahead], values, horizon)) if horizon else now
        )

    def paths(self, values: np.ndarray, start: np.ndarray, own: slice, count: int) -> np.ndarray:
        """Joint samples of `values[:, own]`, (batch, count, time, channel)."""
        straight = kinds.straighten(values, self.info.columns)
        tiles = [
            self._draw(straight, start + at, own.start + at, place, count)
            for at, place in self._tiles(own, values.shape[1] - own.stop)
        ]
        paths = np.concatenate(tiles, axis=2)
        for path in paths:
            kinds.constrain(path[None], values, own, self.info.columns)
        return np.where(np.isnan(values[:, own]), paths, values[:, own]).swapaxes(0, 1)

    def generate(self, count: int, seed: int = 0) -> np.ndarray:
        """Synthetic windows, (count, time, channel)."""
        windows = {}

        def work(rows: slice) -> None:
            like = torch.empty(rows.stop - rows.start, len(self.info.columns), self.model.length)
            rng = np.random.default_rng([seed, rows.start])
            made = self.model.generate(len(like), lambda: white(rng, like).to(self.device))
            windows[rows.start] = made.mT.cpu().numpy()

        edges = pairwise([*range(0, count, _GENERATED_A_SEED), count])
        in_chunks(self.device, [slice(*ends) for ends in edges], work)
        return kinds.plausible(
            np.concatenate([windows[row] for row in sorted(windows)]), self.info.columns
        )

    def _warm_up(self) -> None:
        """A device loads each kernel on first use, which would hold up a stream for a second."""
        if self.graphs and self.info.columns:
            model, rng = self.model, np.random.default_rng(0)
            values = rng.normal(size=(1, model.span - model.ahead, len(self.info.columns)))
            values[rng.random(values.shape) < 0.1] = np.nan
            stop = values.shape[1] - model.margin
            self.impute(values, np.zeros(1, int), slice(stop - model.window, stop), horizon=1)
            self.nowcast(values, np.zeros(1, int), np.ones_like(values[:, 0], bool), 1)

    def _in_chunks(self, count: int, work: Callable[[slice], None]) -> None:
        in_chunks(self.device, passes(self.device, count, self._widest), work)

    @property
    def _widest(self) -> int:
        return max(map(len, self.info.groups))

    def _tiles(self, own: slice, lookahead: int) -> Iterator[tuple[int, slice]]:
        """Split a window into pieces: each one's offset, and its place in the model's core.

        A lookahead beyond the core's margin is seen by shorter pieces, placed earlier.
        """
        model = self.model
        further = min(max(lookahead - model.margin, 0), model.window - model.window // _MOST_TILES)
        stop, size = model.length - model.ahead - model.margin - further, model.window - further
        for at in range(0, _size(own), size):
            yield at, slice(stop - min(size, _size(own) - at), stop)

    def _inputs(
        self, values: np.ndarray, start: np.ndarray, at: int, place: slice
    ) -> tuple[np.ndarray, torch.Tensor, torch.Tensor]:
        """The model's spans, cut so that `values[:, at]`, at the steps `start`, begins `place`.

        Returns them as they are and on the device, and their first steps.
        """
        lead = self.model.span - self.model.length + place.start
        spans = cut(values, at - lead, at - lead + self.model.span - self.model.ahead)
        batch = self._upload(spans, self.model.span)
        return spans, batch, torch.tensor(start - lead, device=self.device)

    def _upload(self, spans: np.ndarray, length: int) -> torch.Tensor:
        """(batch, channel, time) on the device, with empty steps added up to this length."""
        given = upload(spans, self.device).mT
        batch = given.new_empty(*given.shape[:2], length)
        batch[..., : given.shape[2]], batch[..., given.shape[2] :] = given, torch.nan
        return batch

    def _noise(self, spans: np.ndarray, number: int = 0) -> Noise:
        """Seeded by the model and each span's own values, so neighbours and retries change none."""
        generators: list[np.random.Generator] = []

        def noise() -> torch.Tensor:
            for span in spans[len(generators) :]:
                content = np.nan_to_num(span).tobytes() + f"{self.info.id}/{number}".encode()
                generators.append(np.random.default_rng(list(hashlib.sha256(content).digest())))
            shape = spans.shape[2], self.model.length
            white = [generator.standard_normal(shape, np.float32) for generator in generators]
            return torch.from_numpy(np.stack(white)).to(self.device)

        return noise

    def _estimate(
        self, values: np.ndarray, start: np.ndarray, at: int, places: list[slice], parts: bool
    ) -> list[Estimate]:
        """An estimate for each place. `values[:, at]` begins the first, which has the parts."""
        count, _, channels = values.shape
        wholes = [
            Estimate.empty((count, _size(place), channels), parts and place is places[0])
            for place in places
        ]

        def work(rows: slice) -> None:
            spans, batch, first = self._inputs(values[rows], start[rows], at, places[0])
            if self.graphs:
                capacity = capacity_of(spans, self.info.groups, places)
                results = self.graphs.estimate(batch, first, places, parts, capacity)
            else:
                results = self.model.estimate(batch, first, places, parts, self._noise(spans))
            for whole, result in zip(wholes, results, strict=True):
                download(result.bands.mT, whole.bands[:, rows])
                whole.strength[rows] = result.strength.cpu().numpy()
                whole.residual[rows] = result.residual.cpu().numpy()
                if whole.parts is not None and result.parts is not None:
                    download(result.parts.permute(1, 3, 2, 0), whole.parts[rows, ..., :2])

        self._in_chunks(count, work)
        return wholes

    def _draw(
        self, values: np.ndarray, start: np.ndarray, at: int, place: slice, count: int
    ) -> np.ndarray:
        samples = np.empty((count, len(values), place.stop - place.start, values.shape[2]))

        def work(rows: slice) -> None:
            spans, batch, first = self._inputs(values[rows], start[rows], at, place)
            noises = [self._noise(spans, number) for number in range(count)]
            samples[:, rows] = self.model.draw(batch, first, place, noises).mT.cpu().numpy()

        self._in_chunks(len(values), work)
        return samples

    def _finish_forecast(self, tiles: list[Estimate], history: np.ndarray, steps: int) -> Estimate:
        return self._finish(tiles, history, slice(history.shape[1], history.shape[1] + steps), True)

    def _finish(
        self, tiles: list[Estimate], values: np.ndarray, own: slice, forecast: bool = False
    ) -> Estimate:
        bands, parts = _bands(tiles), None
        kinds.constrain(bands, values, own, self.info.columns, forecast)
        if tiles[0].parts is not None:
            parts = np.concatenate([tile.parts for tile in tiles], axis=1)
        strength, residual = np.mean([(tile.strength, tile.residual) for tile in tiles], axis=0)
        return Estimate(bands, strength, residual, parts)


def _size(place: slice) -> int:
    return place.stop - place.start


def _bands(tiles: list[Estimate]) -> np.ndarray:
    return np.concatenate([tile.bands for tile in tiles], 2) if tiles[1:] else tiles[0].bands
