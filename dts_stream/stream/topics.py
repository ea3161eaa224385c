"""A job's topics: made where they are absent, and refused where Kafka would lose their data."""

import logging
import threading
from contextlib import closing

from dts_stream.config import Config
from dts_stream.errors import DtsError
from dts_stream.state.topic import state_topic
from dts_stream.stream import clients

log = logging.getLogger(__name__)


def prepare_input(config: Config, wait: threading.Event | None = None) -> None:
    """Given `wait`, an absent input topic is waited for until that is set."""
    topic, state = config.input.topic, state_topic(config)
    if state in (topic, *config.output.topics):
        raise DtsError(f"the state topic {state} has another use; set kafka.state_topic")
    clients.check_topics(config.kafka, [topic], compact=state, wait=wait)
    with clients.explained(config.kafka), closing(clients.admin(config.kafka)) as admin:
        if "delete" in clients.cleanup_policy(admin, state):
            raise DtsError(
                f"the state topic {state} deletes old records, and with them measurements; "
                "set its cleanup.policy to compact"
            )
        if not (wait and wait.is_set()) and "compact" in clients.cleanup_policy(admin, topic):
            log.warning("%s is compacted: Kafka may drop a reading that shares its key", topic)


def prepare_output(config: Config) -> None:
    output = config.output
    # The live topic may be compacted, as every row of it is followed by a final one.
    clients.check_topics(config.kafka, write=output.topics)
    with clients.explained(config.kafka), closing(clients.admin(config.kafka)) as admin:
        if output.key != "id" and "compact" in clients.cleanup_policy(admin, output.topic):
            raise DtsError(
                f"the topic {output.topic} is compacted, which would leave one window of each "
                'series; set output.key = "id", or its cleanup.policy to delete'
            )
        if "compact" in clients.cleanup_policy(admin, output.dead_letter_topic):
            raise DtsError(
                f"the topic {output.dead_letter_topic} is compacted, which would drop dead "
                "letters; set its cleanup.policy to delete"
            )
