"""Transactions, with confluent-kafka."""

import logging

from confluent_kafka import OFFSET_BEGINNING, KafkaError, KafkaException, Producer, TopicPartition

from harness import PATIENCE, until
from test_confluent import ConfluentCase

COMMITTED, UNCOMMITTED = "read_committed", "read_uncommitted"
# The tests cause fatal errors on purpose.
SILENT = logging.getLogger("transactional producer")
SILENT.disabled = True


class Transactions(ConfluentCase):
    def setUp(self):
        super().setUp()
        self.server.start()
        self.create("out", 2)

    def transactional(self, name="payments", more=None):
        own = {"transactional.id": name, "linger.ms": 0, "logger": SILENT}
        # After librdkafka has bootstrapped again, its next TxnOffsetCommit can hang unsent.
        own["metadata.recovery.strategy"] = "none"
        producer = Producer(self.settings(own | (more or {})))
        producer.list_topics("out", PATIENCE)
        producer.init_transactions(PATIENCE)
        return producer

    def begin(self, producer, *keys):
        """Begins a transaction, and returns once it has each key in both partitions."""
        producer.begin_transaction()
        for key in keys:
            for partition in (0, 1):
                producer.produce("out", b"v", key, partition)
        self.assertEqual(producer.flush(PATIENCE), 0)

    def keys(self, isolation=COMMITTED):
        return [it.key() for it in self.messages("out", None, {"isolation.level": isolation})]

    def committed(self, timeout=PATIENCE):
        return self.consumer().committed([TopicPartition("in", 0)], timeout)[0].offset

    def test_each_isolation_level_sees_its_part_of_committed_aborted_and_open_transactions(self):
        producer = self.transactional()
        self.begin(producer, b"committed", b"\0\0\0\1")
        producer.commit_transaction(PATIENCE)
        self.begin(producer, b"aborted")
        producer.abort_transaction(PATIENCE)
        self.begin(producer, b"open")
        self.produce("out", [(b"plain", b"v")])

        self.assertEqual(self.keys(), [b"committed", b"\0\0\0\1"])
        self.assertEqual(self.keys(UNCOMMITTED)[2:], [b"aborted", b"open", b"plain"])
        for isolation, end in [(COMMITTED, 5), (UNCOMMITTED, 7)]:
            consumer = self.consumer({"isolation.level": isolation})
            offsets = consumer.get_watermark_offsets(TopicPartition("out", 0), PATIENCE)
            self.assertEqual(offsets, (0, end))
        producer.commit_transaction(PATIENCE)
        self.assertEqual(self.keys()[2:], [b"open", b"plain"])

    def test_a_consumers_position_follows_the_end_through_many_aborts_with_no_error(self):
        producer, consumer = self.transactional(), self.consumer()
        partition = TopicPartition("out", 0, OFFSET_BEGINNING)
        consumer.assign([partition])

        def position():
            self.assertIsNone(consumer.poll(0.01))
            return consumer.position([partition])[0].offset

        for end in range(2, 60, 2):
            self.begin(producer, b"aborted")
            producer.abort_transaction(PATIENCE)
            until(lambda end=end: position() == end, f"position {end}")
        (committed,) = consumer.commit(asynchronous=False)
        self.assertEqual(committed.offset, end)

    def test_a_new_instance_fences_the_old_one_and_aborts_its_transaction(self):
        old = self.transactional()
        self.begin(old, b"old")
        new = self.transactional()
        error = self.refusal(lambda: old.commit_transaction(PATIENCE))
        self.assertEqual((error.code(), error.fatal()), (KafkaError._FENCED, True))
        self.begin(new, b"new")
        new.commit_transaction(PATIENCE)
        self.assertEqual(self.keys(), [b"new"])

    def test_a_transaction_that_times_out_is_aborted_and_its_producer_fenced(self):
        producer = self.transactional(more={"transaction.timeout.ms": 2000})
        self.begin(producer, b"slow")
        self.produce("out", [(b"behind", b"v")])
        self.assertEqual(until(self.keys, "the timeout"), [b"behind"])
        error = self.refusal(lambda: producer.commit_transaction(PATIENCE))
        self.assertEqual(error.code(), KafkaError._FENCED)

    def test_a_timeout_over_the_limit_is_refused_at_once(self):
        error = self.refusal(lambda: self.transactional(more={"transaction.timeout.ms": 900_001}))
        self.assertEqual((error.name(), error.fatal()), ("INVALID_TRANSACTION_TIMEOUT", True))

    def test_a_producer_aborts_after_a_refused_batch_and_goes_on(self):
        self.create("table", 1, config={"cleanup.policy": "compact"})
        producer = self.transactional()
        producer.list_topics("table", PATIENCE)
        self.begin(producer, b"aborted")
        producer.produce("table", b"no key")
        error = self.refusal(lambda: producer.commit_transaction(PATIENCE))
        self.assertTrue(error.txn_requires_abort())
        producer.abort_transaction(PATIENCE)
        self.begin(producer, b"committed")
        producer.produce("table", b"v", b"k")
        producer.commit_transaction(PATIENCE)
        self.assertEqual(self.keys(), [b"committed"])

    def test_offsets_commit_with_their_transaction_also_across_a_kill(self):
        self.create("in", 1)
        producer, group = self.transactional(), self.consumer().consumer_group_metadata()

        def begin(key, offset):
            self.begin(producer, key)
            offsets = [TopicPartition("in", 0, offset)]
            producer.send_offsets_to_transaction(offsets, group, PATIENCE)

        begin(b"first", 1)
        self.server.kill()
        self.server.start()
        with self.assertRaises(KafkaException):
            self.committed(timeout=1)
        producer.commit_transaction(PATIENCE)
        begin(b"second", 2)
        producer.abort_transaction(PATIENCE)
        self.assertEqual((self.committed(), self.keys()), (1, [b"first"]))

    def test_offsets_from_an_earlier_generation_are_refused_and_the_producer_goes_on(self):
        self.create("in", 2)
        first, producer = self.member("in"), self.transactional()
        until(lambda: first.step() and first.assigned(), "an assignment")
        stale = first.consumer.consumer_group_metadata()
        second = self.member("in")
        until(
            lambda: first.step() and second.step() and first.assigned() and second.assigned(),
            "a rebalance",
        )

        offsets = [TopicPartition("in", 0, 7)]
        self.begin(producer, b"stale")
        error = self.refusal(lambda: producer.send_offsets_to_transaction(offsets, stale, PATIENCE))
        self.assertEqual((error.name(), error.txn_requires_abort()), ("ILLEGAL_GENERATION", True))
        producer.abort_transaction(PATIENCE)

        self.begin(producer, b"current")
        current = first.consumer.consumer_group_metadata()
        producer.send_offsets_to_transaction(offsets, current, PATIENCE)
        producer.commit_transaction(PATIENCE)
        self.assertEqual((self.committed(), self.keys()), (7, [b"current"]))
