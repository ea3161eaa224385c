"""`FillGaps` in a plain Beam pipeline: JSON Lines in, one line for each estimate out.

python pipelines/own_source.py MODEL 'readings/*.jsonl' estimates.jsonl [Beam options]
"""

import json
import sys
from collections.abc import Iterator
from typing import Any

import apache_beam as beam

from dts_stream import FillGaps


def estimates(window: dict[str, Any]) -> Iterator[str]:
    for name, channel in window["channels"].items():
        for step, flag in enumerate(channel["flags"]):
            if flag == "imputed":
                cell = {key: channel[key][step] for key in ("values", "lo", "hi")}
                yield json.dumps({"window": window["id"], "step": step, "channel": name, **cell})


def main(model: str, readings: str, out: str, *beam_args: str) -> None:
    with beam.Pipeline(argv=list(beam_args)) as pipeline:
        lines = pipeline | beam.io.ReadFromText(readings)
        windows, dead_letters = lines | FillGaps(model).with_dead_letters()
        windows | beam.FlatMap(estimates) | beam.io.WriteToText(out, shard_name_template="")
        dead_letters | beam.Map(print)


if __name__ == "__main__":
    main(*sys.argv[1:])
