"""Compressed fetches, topic ids, fetch sessions, record errors and the greatest timestamp."""

import re
import urllib.request

from confluent_kafka import KafkaError, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, OffsetSpec
from kafka import KafkaProducer
from kafka.errors import InvalidRecordError
from kafka.errors import KafkaError as KafkaPythonError

import test_kafka_python
import test_kcat
from harness import CODECS, PATIENCE, until
from test_confluent import ConfluentCase, result


class Messages(ConfluentCase):
    def setUp(self):
        super().setUp()
        self.server.start("--metrics", "127.0.0.1:0")
        self.kcat = self.beside(test_kcat.Kcat)
        self.kafka_python = self.beside(test_kafka_python.KafkaPython)

    def beside(self, case):
        """Another client's ways to produce and to read, on this test's server."""
        other = case()
        other.server = self.server
        self.addCleanup(other.doCleanups)
        return other

    def metric(self, name):
        address = re.search(r"metrics at (\S+)", self.server.log.read_text())[1]
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(address, timeout=PATIENCE) as page:
            return float(re.search(rf"\nlastword_{re.escape(name)} (\S+)", page.read().decode())[1])

    def test_every_client_reads_a_compressed_topic_from_far_fewer_bytes(self):
        pairs = [(b"%d" % n, b"value %d " % n * 100) for n in range(300)]
        size = sum(len(value) for _, value in pairs)
        expected = [(offset, *pair) for offset, pair in enumerate(pairs)]
        readers = {"confluent": self, "kcat": self.kcat, "kafka-python": self.kafka_python}
        for codec in ["producer", *CODECS[1:]]:
            self.create(codec, 1, config={"compression.type": codec})
            self.produce(codec, pairs)
            for name, reader in readers.items():
                with self.subTest(codec=codec, client=name):
                    before = self.metric("sent_bytes_total")
                    self.assertEqual(reader.read_to_end(codec, None), expected)
                    sent = self.metric("sent_bytes_total") - before
                    if codec == "producer":
                        self.assertGreater(sent, size)
                    else:
                        self.assertLess(sent, size / 4)

    def test_confluent_fetches_by_topic_id(self):
        self.create("jobs", 1)
        self.produce("jobs", [(b"k", b"v")])
        lines = Lines()
        consumer = self.consumer({"debug": "protocol", "log_level": 7, "logger": lines})
        consumer.assign([TopicPartition("jobs", 0, 0)])
        (message,) = until(lambda: consumer.consume(1, 0.1), "the message")
        self.assertEqual(message.value(), b"v")
        sent = until(lambda: consumer.poll(0) or lines.find(r"FetchRequest \(v(\d+)"), "its log")
        self.assertGreaterEqual(int(sent[1]), 13)

    def test_kafka_python_keeps_a_session_and_opens_another_after_a_restart(self):
        self.create("wide", 100)
        consumer = self.kafka_python.consumer()
        consumer.assign([test_kafka_python.TopicPartition("wide", n) for n in range(100)])

        def receive(partition):
            self.produce("wide", [(b"k", b"v")], partition=partition)
            (message,) = until(lambda: test_kafka_python.poll(consumer), "a message")
            self.assertEqual(message.partition, partition)

        def idle_for(count):
            end = self.metric('requests_total{api="Fetch"}') + count
            while self.metric('requests_total{api="Fetch"}') < end:
                self.assertEqual(test_kafka_python.poll(consumer), [])

        def traffic():
            return self.metric("received_bytes_total") + self.metric("sent_bytes_total")

        receive(42)
        idle_for(3)
        before = traffic()
        idle_for(5)
        # One full fetch of these partitions takes 7,000 bytes.
        self.assertLess(traffic() - before, 3500)
        self.assertEqual(self.metric("fetch_sessions"), 1)

        self.server.kill()
        self.server.start("--metrics", "127.0.0.1:0")
        receive(7)
        self.assertEqual(self.metric("fetch_sessions"), 1)

    def test_confluent_tells_the_invalid_records_from_the_rest_of_their_batch(self):
        self.create("table", 1, config={"cleanup.policy": "compact"})
        own = {"batch.num.messages": 3, "linger.ms": 1000 * PATIENCE}
        producer, errors = Producer(self.settings(own)), []
        producer.list_topics("table", PATIENCE)
        # If only one is invalid, librdkafka gives its code to the whole batch.
        for key in (None, b"b", None):
            producer.produce("table", b"v", key, 0, on_delivery=lambda it, _: errors.append(it))
        until(lambda: producer.poll(0.1) and len(errors) == 3, "the reports")
        invalid, other = KafkaError.INVALID_RECORD, KafkaError._INVALID_DIFFERENT_RECORD
        self.assertEqual([it.code() for it in errors], [invalid, other, invalid])
        self.assertEqual(self.read_to_end("table", None), [])

    def test_kafka_python_gives_the_invalid_record_its_reason(self):
        self.create("table", 1, config={"cleanup.policy": "compact"})
        producer = self.kafka_python.client(KafkaProducer, linger_ms=1000 * PATIENCE)
        good, bad = [producer.send("table", b"v", key, partition=0) for key in (b"a", None)]
        producer.flush(PATIENCE)
        with self.assertRaisesRegex(InvalidRecordError, "needs a key"):
            bad.get(PATIENCE)
        with self.assertRaisesRegex(KafkaPythonError, "part of a batch"):
            good.get(PATIENCE)

    def test_confluent_finds_the_greatest_timestamp(self):
        self.create("events", 1)
        for timestamp in (1000, 3000, 2000):
            self.produce("events", [(b"k", b"v")], timestamp=timestamp)
        admin = AdminClient(self.settings())
        found = result(
            admin.list_offsets({TopicPartition("events", 0): OffsetSpec.max_timestamp()})
        )
        self.assertEqual((found.offset, found.timestamp), (1, 3000))


class Lines:
    """A logger that keeps what librdkafka logs."""

    def __init__(self):
        self.text = ""

    def log(self, _level, template, *arguments):
        self.text += template % arguments + "\n"

    def find(self, pattern):
        return re.search(pattern, self.text)
