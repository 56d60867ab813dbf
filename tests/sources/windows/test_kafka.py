"""examples/kafka_topic.py with the real client, against librdkafka's mock cluster."""

import signal

import pytest
from confluent_kafka import Consumer, Producer, TopicPartition

from tests.support import cli, sql, wait_until
from tests.support.examples import EXAMPLES, database_settings

TOPIC = "clicks"
PARTITIONS = range(4)  # what the mock gives a new topic
PARTITION_0 = ("load_kafka", "--work-item", TOPIC, "--source", "partition-0")


class Cluster:
    """The brokers live on the loopback address for as long as the first producer does."""

    def __init__(self):
        self.producer = Producer({"test.mock.num.brokers": 3, "log_level": 0})
        brokers = self.producer.list_topics(TOPIC, timeout=30).brokers.values()
        self.brokers = ",".join(f"{broker.host}:{broker.port}" for broker in brokers)
        self.sent = []

    def send(self, partition, values, producer=None):
        def delivered(error, message):
            assert error is None
            self.sent.append((partition, message.offset(), message.value()))

        producer = self.producer if producer is None else producer
        for value in values:
            producer.produce(TOPIC, value, partition=partition, on_delivery=delivered)
        assert producer.flush(30) == 0

    def expire_the_start(self):
        """Overfill partition 0, of which the mock keeps 5 MB. Return its lowest offset."""
        self.send(0, [bytes(900_000)] * 8)
        consumer = Consumer({"bootstrap.servers": self.brokers, "group.id": "test"})
        low, _ = consumer.get_watermark_offsets(TopicPartition(TOPIC, 0), 30)
        consumer.close()
        return low


@pytest.fixture
def cluster():
    return Cluster()


@pytest.fixture
def start(script, cluster, control_url, target_url):
    example, settings = EXAMPLES / "kafka_topic.py", database_settings(target_url)
    return lambda: script.spawn(example, cluster.brokers, TOPIC, env=settings)


@pytest.fixture
def load(start):
    def run(exit_code=0):
        process = start()
        assert process.wait() == exit_code, process
        return process

    return run


def loaded(url):
    query = "SELECT kafka_partition, kafka_offset, message_value FROM messages ORDER BY 1, 2"
    return [tuple(row) for row in sql(url, query)]


def numbered(count):
    return [b"click %d" % number for number in range(count)]


@pytest.mark.servers("sqlite", "postgresql")
def test_topic_is_loaded_exactly_once_across_kills(cluster, start, load, control_url, target_url):
    assert cli("db", "upgrade").exit_code == 0
    for partition in PARTITIONS:
        cluster.send(partition, numbered(5500))

    for windows in (2, 8, 14):
        run = start()
        begun = f"SELECT 1 FROM etl_increments GROUP BY job HAVING count(*) >= {windows}"
        wait_until(lambda: sql(control_url, begun) or run.returncode is not None)  # noqa: B023
        assert run.kill() == -signal.SIGKILL, run
        cluster.send(windows % 4, [b"between runs", None])
    load()

    assert loaded(target_url) == sorted(cluster.sent)


@pytest.mark.servers("sqlite")
def test_gaps_in_the_offsets_neither_stall_nor_lose(cluster, load, target_url):
    producer = Producer({"bootstrap.servers": cluster.brokers, "transactional.id": "test"})
    producer.init_transactions(30)

    def transaction(count):
        producer.begin_transaction()
        cluster.send(0, numbered(count), producer)
        producer.commit_transaction(30)  # its marker takes an offset

    transaction(999)  # a gap at the end of the first window
    transaction(1000)  # and a last window that is nothing but a gap
    load()
    transaction(1)
    load()

    assert loaded(target_url) == cluster.sent
    assert {999, 2000, 2001} & {offset for _, offset, _ in cluster.sent} == {2001}


@pytest.mark.servers("sqlite")
def test_expired_messages_stop_the_job_until_the_mark_is_moved(cluster, load, target_url):
    cluster.send(0, numbered(10))
    load()
    low = cluster.expire_the_start()
    assert low > 10

    assert "SourceError" in load(exit_code=1).stderr
    assert loaded(target_url) == cluster.sent[:10]

    assert cli("mark", *PARTITION_0, "--set", low).exit_code == 0
    load()
    assert loaded(target_url) == cluster.sent[:10] + cluster.sent[low:]


@pytest.mark.servers("sqlite")
def test_replay_reloads_messages_but_keeps_rows_of_expired_ones(cluster, load, target_url):
    replay = ("replay", *PARTITION_0, "--from", 0, "--to", 10)
    cluster.send(0, numbered(10))
    load()
    sql(target_url, "UPDATE messages SET message_value = NULL")

    assert cli(*replay).exit_code == 0
    load()
    assert loaded(target_url) == cluster.sent

    low = cluster.expire_the_start()
    assert cli("mark", *PARTITION_0, "--set", low).exit_code == 0
    assert cli(*replay).exit_code == 0
    load(exit_code=1)
    assert loaded(target_url) == cluster.sent[:10]

    assert cli(*replay, "--cancel").exit_code == 0
    load()
    assert loaded(target_url) == cluster.sent[:10] + cluster.sent[low:]
