"""Do what `dts-stream fill` does to many files at once, on any runner and filesystem.

python pipelines/backfill_files.py --model MODEL --input 'exports/*.csv' --out filled

Each file is filled by itself, into OUT/NAME.parquet. One that cannot be is named with the cause in
OUT/failed.txt, and the rest go on.
"""

import argparse
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import apache_beam as beam
from apache_beam.io.filesystem import CompressionTypes
from apache_beam.io.filesystems import FileSystems

from dts_stream import Config, DtsError, Model, load_config
from dts_stream.beam.launch import Launch
from dts_stream.beam.worker import read_bytes
from dts_stream.formats.files.options import ReadOptions
from dts_stream.model.folder import read_info
from dts_stream.model.imputer import Imputer

RAW = CompressionTypes.UNCOMPRESSED


def fill(source: str, model: str, out: str, reading: ReadOptions, config: Config) -> Iterator[str]:
    """Gives a line only for a file that fails."""
    name = FileSystems.split(source)[1]
    with tempfile.TemporaryDirectory() as scratch:
        local, filled = Path(scratch, name), Path(scratch, f"{name}.parquet")
        with FileSystems.open(source, compression_type=RAW) as remote, local.open("wb") as file:
            shutil.copyfileobj(remote, file)
        try:
            Model(Imputer.load(model, read_bytes)).fill_file(local, filled, reading, config=config)
        except DtsError as error:
            yield f"{source}: {error}"
            return
        # Renamed only when whole, so that a worker's crash leaves no half a result.
        target = FileSystems.join(out, filled.name)
        with filled.open("rb") as file, FileSystems.create(f"{target}.part") as remote:
            shutil.copyfileobj(file, remote)
        FileSystems.rename([f"{target}.part"], [target])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", required=True)
    parser.add_argument("--input", required=True, help="a pattern, such as gs://bucket/*.csv")
    parser.add_argument("--out", required=True, help="a folder")
    parser.add_argument("--missing", action="append", default=[], help="a code for no reading")
    parser.add_argument("--config", help="the TOML file that `dts-stream run` takes")
    parser.add_argument("--runner", default="direct")
    args, beam_args = parser.parse_known_args()

    reading, config = ReadOptions(missing=tuple(args.missing)), load_config(args.config)
    read_info(args.model, read_bytes)
    sources = [found.path for found in FileSystems.match([args.input])[0].metadata_list]
    if not sources:
        raise DtsError(f"no file matches {args.input}")
    name, count = Counter(FileSystems.split(path)[1] for path in sources).most_common(1)[0]
    if count > 1:
        raise DtsError(f"{count} files are named {name}, and would share one result")

    failed = FileSystems.join(args.out, "failed.txt")
    with Launch(args.runner, beam_args, endless=False, name="backfill").pipeline() as pipeline:
        (
            pipeline
            | beam.Create(sources)
            | beam.FlatMap(fill, args.model, args.out, reading, config)
            | beam.io.WriteToText(failed, shard_name_template="")
        )
    if lines := read_bytes(failed).splitlines():
        raise DtsError(f"{len(lines)} of {len(sources)} files failed: see {failed}")


if __name__ == "__main__":
    try:
        main()
    except DtsError as error:
        sys.exit(f"error: {error}")
