"""kafka-python, which shares no code with librdkafka, and frames snappy as Java does."""

import logging
from concurrent.futures import ThreadPoolExecutor

from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer, TopicPartition
from kafka.errors import InvalidRecordError

from harness import PATIENCE, Case, EveryLibrary, until

# The tests lose connections on purpose.
logging.getLogger("kafka").setLevel(logging.CRITICAL)


def poll(consumer, timeout_ms=20):
    return [message for batch in consumer.poll(timeout_ms).values() for message in batch]


class Member:
    """Polls on a thread of its own.

    kafka-python discards a join that ends between two polls. So members that take turns on one
    thread can make each other join again for ever.
    """

    def __init__(self, consumer, topic):
        self.consumer, self.keys = consumer, []
        consumer.subscribe([topic])
        self.thread = ThreadPoolExecutor(1)
        self.polled = self.thread.submit(poll, consumer)

    def step(self):
        if self.polled.done():
            self.keys += [message.key for message in self.polled.result()]
            self.polled = self.thread.submit(poll, self.consumer, 200)
        return True

    def assigned(self):
        return {assigned.partition for assigned in self.consumer.assignment()}

    def commit(self):
        self.thread.submit(self.consumer.commit).result()

    def close(self):
        self.thread.submit(self.consumer.close).result()


class KafkaPython(Case, EveryLibrary):
    def client(self, kind, **settings):
        client = kind(
            bootstrap_servers=self.server.address, reconnect_backoff_max_ms=200, **settings
        )
        self.addCleanup(client.close)
        return client

    def consumer(self, **settings):
        own = {
            "enable_auto_commit": False,
            "auto_offset_reset": "earliest",
            "fetch_max_wait_ms": 50,
        }
        return self.client(KafkaConsumer, **own, **settings)

    def member(self, topic):
        # It needs the default delay, in which it learns the topic's partitions.
        self.server.cli("config", "--unset", "group.initial.rebalance.delay.ms")
        member = Member(self.consumer(group_id="shop::billing", heartbeat_interval_ms=100), topic)
        self.addCleanup(member.thread.shutdown)
        return member

    def create(self, topic, partitions):
        self.client(KafkaAdminClient).create_topics({topic: {"num_partitions": partitions}})

    def produce(self, topic, pairs, codec="none", partition=0):
        codec = None if codec == "none" else codec
        producer = self.client(KafkaProducer, enable_idempotence=True, compression_type=codec)
        sent = [producer.send(topic, value, key, partition=partition) for key, value in pairs]
        producer.flush(PATIENCE)
        for message in sent:
            message.get(PATIENCE)
        producer.close()

    def read_to_end(self, topic, offset, **settings):
        consumer, partition, messages = self.consumer(**settings), TopicPartition(topic, 0), []
        consumer.assign([partition])
        if offset is not None:
            consumer.seek(partition, offset)
        end = consumer.end_offsets([partition])[partition]
        until(
            lambda: messages.extend(poll(consumer)) or consumer.position(partition) == end,
            "the end",
        )
        consumer.close()
        return [(m.offset, m.key, m.value) for m in messages]

    def test_the_default_partitioner_agrees_with_key_routing(self):
        self.server.cli("topic", "create", "keyed", "--queues", "5")
        self.server.start()
        self.produce("keyed", [(b"key-%d" % n, b"v") for n in range(200)], partition=None)
        self.assertEqual(len(self.server.cli("table", "keyed").splitlines()), 200)
        with self.assertRaisesRegex(InvalidRecordError, "murmur2"):
            self.produce("keyed", [(b"key-%d" % n, b"v") for n in range(20)], partition=0)

    def test_a_reader_of_committed_messages_skips_an_abort_and_reaches_the_end(self):
        self.server.start()
        self.create("orders", 1)
        producer = self.client(KafkaProducer, transactional_id="payments")
        producer.init_transactions()
        ends = {b"kept": producer.commit_transaction, b"dropped": producer.abort_transaction}
        for key, end in ends.items():
            producer.begin_transaction()
            producer.send("orders", b"v", key).get(PATIENCE)
            end()
        committed = self.read_to_end("orders", None, isolation_level="read_committed")
        self.assertEqual(committed, [(0, b"kept", b"v")])
        self.assertEqual(self.read_to_end("orders", 1), [(2, b"dropped", b"v")])

    def test_an_offset_is_found_by_time(self):
        self.server.start()
        producer = self.client(KafkaProducer)
        for timestamp in (1000, 2000, 3000):
            producer.send("timed", b"v", b"%d" % timestamp, timestamp_ms=timestamp).get(PATIENCE)
        consumer, partition = self.consumer(), TopicPartition("timed", 0)
        found = consumer.offsets_for_times({partition: 1500})[partition]
        self.assertEqual((found.offset, found.timestamp), (1, 2000))
        self.assertIsNone(consumer.offsets_for_times({partition: 3001})[partition])
