"""Load a Kafka topic into a table, every message exactly once. See docs/how-to/kafka.md.

WAREHOUSE_URL=sqlite:///warehouse.db python examples/kafka_topic.py BROKERS TOPIC
"""

import os
import sys
from contextlib import closing

import sqlalchemy as sa
from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition

from etlmanage import job_instance

TIMEOUT = 30  # seconds
brokers, topic = sys.argv[1:]
settings = {
    "bootstrap.servers": brokers,
    "group.id": "load_kafka",  # the client insists on one; nothing is committed under it
    "enable.auto.commit": False,
    "auto.offset.reset": "error",  # never jump over messages that have expired
    "enable.partition.eof": True,
    "isolation.level": "read_committed",
    "fetch.wait.max.ms": 20,  # each window has to wait for the last one's idle fetch
}

warehouse = sa.create_engine(os.environ["WAREHOUSE_URL"])
messages = sa.Table(
    "messages",
    sa.MetaData(),
    sa.Column("topic", sa.String(249)),
    sa.Column("kafka_partition", sa.Integer),
    sa.Column("kafka_offset", sa.BigInteger),
    sa.Column("message_key", sa.LargeBinary),
    sa.Column("message_value", sa.LargeBinary(2**24)),
    sa.Column("increment_id", sa.BigInteger, index=True),
)
messages.create(warehouse, checkfirst=True)


def partitions(consumer):
    found = consumer.list_topics(topic, timeout=TIMEOUT).topics[topic]
    if found.error:
        raise KafkaException(found.error)
    return sorted(found.partitions)


def read(consumer, partition, window):
    """Yield the window's rows. Offsets have gaps, so only the broker can say when it is over."""
    consumer.assign([TopicPartition(topic, partition, window.start)])
    while (message := consumer.poll(TIMEOUT)) is not None:
        error = message.error()
        if error and error.code() != KafkaError._PARTITION_EOF:
            raise KafkaException(error)
        if message.offset() >= window.end:
            return
        if error:
            break
        yield {
            "topic": topic,
            "kafka_partition": partition,
            "kafka_offset": message.offset(),
            "message_key": message.key(),
            "message_value": message.value(),
            "increment_id": window.id,
        }
    raise RuntimeError(f"Partition {partition} gave out before offset {window.end}. Run again.")


with job_instance("load_kafka", work_item=topic, target=warehouse, tables=["messages"]) as job:
    with closing(Consumer(settings)) as consumer:
        for partition in partitions(consumer):
            low, high = consumer.get_watermark_offsets(TopicPartition(topic, partition), TIMEOUT)
            for window in job.offset_windows(
                f"partition-{partition}", start=low, earliest=low, end=high, size=1000
            ):
                with window:
                    rows = list(read(consumer, partition, window))
                    if rows:
                        window.connection.execute(messages.insert(), rows)
                    window.count(input=len(rows), output=len(rows))
