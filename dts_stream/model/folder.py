"""A model on disk: `model.json` beside `weights.safetensors`. Needs no torch and runs no pickle."""

import hashlib
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Literal

import msgspec
from msgspec.structs import asdict

from dts_stream.config.channels import ChannelConfig
from dts_stream.errors import DtsError

FORMAT = 2
INFO, WEIGHTS = "model.json", "weights.safetensors"
BASE = str(Path(__file__).with_name("base"))  # the pretrained model
Reader = Callable[[str], bytes]


class Shape(msgspec.Struct, frozen=True):
    """The size of the network. It sees `length` steps, `patch` to a token."""

    length: int = 72
    patch: int = 12
    width: int = 48
    heads: int = 1
    expand: int = 2
    encoder_blocks: int = 1
    decoder_blocks: int = 1
    activation: Literal["relu2", "silu"] = "relu2"  # on a CPU, SiLU costs as much as its layer
    hidden: int = 96  # the width of the residual head


class Recipe(msgspec.Struct, frozen=True):
    """How a model is built, trained and sampled. The ablation varies these."""

    preset: Literal["default", "paper"] = "default"
    shape: Shape = Shape()
    steps: int = 6
    eta: float = 1.0
    gamma: float = 0.0
    fourier: float = 1.0


PAPER = Recipe("paper", Shape(48, 1, 64, 4, 4, 3, 2, "silu"), steps=200, eta=0.05, gamma=0.01)


class Channel(ChannelConfig, frozen=True, kw_only=True):
    """A channel's declared kind, its scaler, and what its history shows to be usual."""

    name: str
    centre: float
    scale: float
    rests_at_zero: bool | None = False  # None with no history: then each span shows it
    states: tuple[float, ...] = ()
    leap: float = 0.0  # a lone reading may depart so far from its neighbours; 0 if unknown
    still: int = 0  # so many equal readings in a row are too many; 0 if unknown
    rests: tuple[float, ...] = ()  # the values that it may keep for longer
    resets: tuple[int, int] | None = None  # a counter's schedule: its period, and a step of it


class ModelInfo(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    id: str = ""
    step_ms: int
    context: int
    columns: tuple[Channel, ...]
    groups: tuple[tuple[int, ...], ...]
    recipe: Recipe
    training_steps: int = 0
    validation_vs_linear: float | None = None

    @property
    def channels(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.columns)

    def blank(
        self, channels: Sequence[str], step_ms: int, kinds: Mapping[str, ChannelConfig], widest: int
    ) -> "ModelInfo":
        """This network's, for channels of which nothing is known. Neighbours share a group."""
        columns = tuple(
            Channel(
                **asdict(kinds.get(name, ChannelConfig())),
                name=name,
                centre=0.0,
                scale=1.0,
                rests_at_zero=None,
            )
            for name in channels
        )
        count = -(-len(columns) // widest)
        edges = (len(columns) * number // count for number in range(count + 1))
        groups = tuple(tuple(range(*ends)) for ends in pairwise(edges))
        return ModelInfo(
            step_ms=step_ms,
            context=self.context,
            columns=columns,
            groups=groups,
            recipe=self.recipe,
        )

    def signed(self, weights: bytes) -> "ModelInfo":
        """With `id` set to a digest of everything that decides the model's results."""
        fields = msgspec.to_builtins(self) | {"id": ""}
        if self.format == 1:
            del fields["recipe"]["shape"]["activation"], fields["recipe"]["shape"]["hidden"]
            for column in fields["columns"]:
                del column["leap"], column["still"], column["rests"], column["resets"]
        digest = hashlib.sha256(msgspec.json.encode(fields) + weights).hexdigest()
        return msgspec.structs.replace(self, id=digest[:8])


class _Versioned(msgspec.Struct):
    format: int


def read_file(path: str | Path, name: str, read: Reader | None = None) -> bytes:
    try:
        return read(f"{str(path).rstrip('/')}/{name}") if read else Path(path, name).read_bytes()
    except OSError as error:
        raise DtsError(
            f"{path} is not a model folder: cannot read {name} ({error.strerror or error}); "
            "make one with `dts-stream train`"
        ) from None


def read_info(path: str | Path, read: Reader | None = None) -> ModelInfo:
    """`read` gives a file's bytes from its full path, for storage other than local disk."""
    raw = read_file(path, INFO, read)
    try:
        version = msgspec.json.decode(raw, type=_Versioned).format
        if 1 <= version <= FORMAT:
            return msgspec.json.decode(raw, type=ModelInfo)
    except msgspec.DecodeError as error:
        raise DtsError(f"{INFO} in {path} is damaged ({error}); restore it or retrain") from None
    raise DtsError(f"{path} has model format {version}, not {FORMAT}; upgrade dts-stream")


def check_target(path: str | Path) -> None:
    """Refuse a path where saving a model would destroy something else."""
    folder = Path(path)
    if folder.exists() and (
        not folder.is_dir() or {file.name for file in folder.iterdir()} - {INFO, WEIGHTS}
    ):
        raise DtsError(f"{path} exists and is not a model folder; choose another path")


def write_folder(path: str | Path, info: ModelInfo, weights: bytes) -> None:
    """Write both files aside, then move them in, so that an error leaves no half a model."""
    check_target(path)
    folder = Path(path)
    existed = folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    files = {WEIGHTS: weights, INFO: msgspec.json.format(msgspec.json.encode(info))}
    try:
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            for name, content in files.items():
                Path(scratch, name).write_bytes(content)
            for name in files:
                Path(scratch, name).replace(folder / name)
    except BaseException:
        if not existed:
            shutil.rmtree(folder)
        raise
