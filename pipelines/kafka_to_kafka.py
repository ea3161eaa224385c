"""Kafka to Kafka, as `dts-stream run --runner NAME` does it. Copy this to add steps of your own.

python pipelines/kafka_to_kafka.py --model MODEL --config settings.toml --runner flink
"""

import argparse
from typing import Any

from dts_stream import FillGaps, load_config
from dts_stream.beam.kafka_read import ReadFromKafka
from dts_stream.beam.kafka_write import WriteToKafka
from dts_stream.beam.launch import Launch
from dts_stream.beam.own_steps import MapMessages, MapWindows


def change_message(key: bytes | None, value: bytes | None) -> Any:
    """Unwrap or convert a message here, or give None to leave it out."""
    return value or b""


def change_window(window: dict[str, Any]) -> dict[str, Any] | None:
    """Add to a window here, or give None to leave it out."""
    return window


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", required=True)
    parser.add_argument("--config", required=True, help="TOML that sets kafka.bootstrap_servers")
    parser.add_argument("--runner", default="flink")
    parser.add_argument("--until-end", action="store_true")
    args, beam_args = parser.parse_known_args()
    config = load_config(args.config)

    launch = Launch(args.runner, beam_args, endless=not args.until_end, name=config.kafka.group)
    with launch.pipeline() as pipeline:
        (
            pipeline
            | ReadFromKafka(config, args.until_end)
            | MapMessages(change_message)
            | FillGaps(args.model, config).for_kafka()
            | MapWindows(change_window)
            | WriteToKafka(config)
        )


if __name__ == "__main__":
    main()
