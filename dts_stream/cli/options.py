"""What the file commands share: options, the line on what was read, progress and training."""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import click
from msgspec.structs import replace

from dts_stream.config import Config, load_config
from dts_stream.config.model import BUDGET_S, Device
from dts_stream.config.windows import OTHERS, Length, WindowConfig
from dts_stream.formats.files.options import ReadOptions

if TYPE_CHECKING:
    from dts_stream.formats.files.dataset import Dataset
    from dts_stream.model.imputer import Imputer

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
PATH = click.Path(path_type=Path)
Command = Callable[..., None]
Options = list[Callable[[Any], Any]]

_READING: Options = [
    click.option(
        "--time",
        metavar="COLUMN",
        multiple=True,
        help="The time column. Repeat it if the time is split over several.",
    ),
    click.option(
        "--key",
        metavar="COLUMN",
        multiple=True,
        help="The column that tells series apart. May be repeated; '' means one series.",
    ),
    click.option("--step", metavar="LENGTH", help="The grid's step, such as 10s, 5min or 1h."),
    click.option(
        "--timezone", metavar="ZONE", help="The zone of local times, such as Europe/Berlin."
    ),
    click.option(
        "--missing",
        metavar="[CHANNEL=]VALUE",
        multiple=True,
        help="A value that means no reading, such as -9999 or WVHT=99. May be repeated.",
    ),
    click.option(
        "--keep",
        metavar="VALUE",
        multiple=True,
        help="A value that is real, though it looks like a code for no reading.",
    ),
    click.option(
        "--channel", metavar="NAME", multiple=True, help="Use only this channel. May be repeated."
    ),
    click.option("--tag", metavar="COLUMN", help="In a narrow table, the column of channel names."),
    click.option("--value", metavar="COLUMN", help="In a narrow table, the column of numbers."),
    click.option(
        "--date-order", type=click.Choice(["dmy", "mdy", "ymd"]), help="How to read 01/02/2024."
    ),
    click.option("--time-format", metavar="FORMAT", help="A strptime format, for unusual times."),
    click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark."),
    click.option("--encoding", metavar="NAME", help="If not UTF-8, UTF-16 or Windows-1252."),
    click.option("--sheet", metavar="NAME", help="The sheet of a workbook that has several."),
    click.option(
        "--habitual",
        type=click.Choice(["missing", "fill"]),
        help="For steps that are absent at the same hours each day or week.  [default: missing]",
    ),
]
device_option = click.option(
    "--device",
    type=click.Choice(get_args(Device)),
    help="Where the model runs. `cuda` fails if none is usable.  [default: auto]",
)
_SETTINGS: Options = [
    device_option,
    click.option(
        "--config",
        "config_path",
        type=FILE,
        help="The TOML file of `run`; its [windows], [channels], [input] and [model] apply.",
    ),
    click.option(
        "--max-gap",
        metavar="[CHANNEL=]LENGTH",
        multiple=True,
        help="Estimate no further than this after a measurement: steps, or a duration such as 6h. "
        "May be repeated.  [default: 48]",
    ),
]
window_options: Options = [
    click.option("--window", type=int, metavar="STEPS", help="The window's length, as in `run`."),
    click.option(
        "--lookahead",
        type=int,
        metavar="STEPS",
        help="How far past its end a window sees, as in `run`.",
    ),
]


def budget_option(default: float) -> Callable[[Any], Any]:
    return click.option(
        "--budget",
        type=click.FloatRange(0),
        default=default,
        show_default=True,
        metavar="SECONDS",
        help="The most time to spend on training. With 0, just the whole closed-form fit is made.",
    )


training_options: Options = [
    budget_option(BUDGET_S),
    click.option(
        "--kind",
        metavar="CHANNEL=KIND[:MIN:MAX]",
        multiple=True,
        help="Declare a gauge, counter, state, angle or held value, and its bounds: rain=gauge:0:",
    ),
    click.option(
        "--seed", type=click.IntRange(0), default=0, metavar="N", help="Seeds every random choice."
    ),
]


def file_options(command: Command) -> Command:
    """Add the options that describe a table. The command gets them as one `reading`."""

    @functools.wraps(command)
    def gathered(**given: Any) -> None:
        reading = ReadOptions(
            **{field.name: given.pop(field.name) for field in fields(ReadOptions)}
        )
        command(reading=reading, **given)

    return _add(_READING, gathered)


def config_options(*groups: Options) -> Callable[[Command], Command]:
    """Add `--config` and these groups. The command gets the file and its overrides as `config`."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def gathered(config_path: Path | None, **given: Any) -> None:
            windows = {key: given.pop(key, None) for key in WindowConfig.__struct_fields__}
            gaps = dict(map(_parse_gap, windows.pop("max_gap") or ()))
            channels = dict(map(_parse_kind, given.pop("kind", ())))
            if channels and given.get("model"):
                raise click.UsageError("--kind applies to training; a model keeps its own kinds")
            kafka = {"bootstrap_servers": given.pop("bootstrap_servers", None)}
            topic = {"topic": given.pop("input_topic", None)}
            model = {"device": given.pop("device")}
            config = load_config(
                config_path,
                windows=windows,
                channels=channels,
                kafka=kafka,
                input=topic,
                model=model,
            )
            command(config=replace(config, windows=config.windows.with_gaps(gaps)), **given)

        return _add([option for group in (*groups, _SETTINGS) for option in group], gathered)

    return decorate


def read(path: Path, reading: ReadOptions, **more: Any) -> "Dataset":
    """`more` is passed on to `read_file`."""
    from dts_stream.formats.files.dataset import read_file

    data = read_file(path, reading, **more)
    click.echo(f"{path.name}: {data.summary}", err=True)
    return data


def read_for(path: Path, reading: ReadOptions, config: Config, model: Path | None) -> "Dataset":
    """Read the file as the model needs it, before torch takes its time and memory to load."""
    from dts_stream.api import schema
    from dts_stream.model.folder import read_info

    info = schema(read_info(model), config) if model else None
    data = read(path, reading, info=info, settings=config.input, declared=config.channels)
    config.windows.check_channels(data.channels)
    return data


def load(model: Path, data: "Dataset", config: Config) -> "Imputer":
    from dts_stream.api import serving
    from dts_stream.model.imputer import Imputer

    return serving(Imputer.load(model, device=config.model.device), data, config)


def fit(
    history: "Sequence[Dataset]", config: Config, budget: float, seed: int, **more: Any
) -> "Imputer":
    from dts_stream.api import train_on

    with progress("training") as report:
        more |= {"seed": seed, "device": config.model.device, "progress": report}
        return train_on(history, config.channels, budget_s=budget, **more)


@contextmanager
def progress(label: str) -> Iterator[Callable[[float], None]]:
    """A bar on stderr, moved by calling it with the share done. In a log it moves seldom."""
    from tqdm import tqdm

    live = sys.stderr.isatty()
    layout = "{desc} {percentage:3.0f}% |{bar:30}| {elapsed}"
    with tqdm(
        desc=label,
        total=1000,
        bar_format=layout,
        delay=0.5,
        mininterval=0.2 if live else 10,
        miniters=0,
    ) as bar:

        def report(share: float) -> None:
            bar.update(int(1000 * min(share, 1)) - bar.n)

        yield report
        report(1)


def _add(options: Options, command: Command) -> Command:
    for option in reversed(options):
        command = option(command)
    return command


def _parse_gap(text: str) -> tuple[str, Length]:
    name, _, length = text.rpartition("=")
    return name or OTHERS, int(length) if length.isdecimal() else length


def _parse_kind(text: str) -> tuple[str, dict[str, object]]:
    name, _, rest = text.rpartition("=")
    kind, *bounds = rest.split(":")
    try:
        if not name or len(bounds) not in (0, 2):
            raise ValueError
        limits = {end: float(at) for end, at in zip(("min", "max"), bounds, strict=False) if at}
    except ValueError:
        raise click.BadParameter(
            f"{text!r} is not CHANNEL=KIND[:MIN:MAX]", param_hint="--kind"
        ) from None
    return name, {"kind": kind, **limits}
