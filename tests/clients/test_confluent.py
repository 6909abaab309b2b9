"""confluent-kafka, which carries a recent librdkafka."""

from confluent_kafka import (
    OFFSET_BEGINNING,
    Consumer,
    ConsumerGroupState,
    ConsumerGroupTopicPartitions,
    KafkaError,
    KafkaException,
    Producer,
    TopicPartition,
)
from confluent_kafka.admin import (
    AdminClient,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    ConfigSource,
    NewPartitions,
    NewTopic,
)

from harness import PATIENCE, Case, EveryLibrary, until


def result(futures):
    (future,) = futures.values()
    return future.result(PATIENCE)


class Member:
    def __init__(self, consumer, topic):
        self.consumer, self.keys = consumer, []
        consumer.subscribe([topic])

    def step(self):
        for message in self.consumer.consume(100, 0.02):
            assert not message.error(), message.error()
            self.keys.append(message.key())
        return True

    def assigned(self):
        return {assigned.partition for assigned in self.consumer.assignment()}

    def commit(self):
        for committed in self.consumer.commit(asynchronous=False):
            assert not committed.error, committed

    def close(self):
        self.consumer.close()


class ConfluentCase(Case):
    def settings(self, more=None):
        # The log level hides the lost connections that the tests cause on purpose.
        own = {"bootstrap.servers": self.server.address, "reconnect.backoff.max.ms": 200}
        return own | {"log_level": 2} | (more or {})

    def consumer(self, more=None):
        own = {
            "group.id": "readers",
            "enable.auto.commit": False,
            "auto.offset.reset": "earliest",
            "fetch.wait.max.ms": 50,
            "heartbeat.interval.ms": 100,
            "check.crcs": True,
        }
        consumer = Consumer(self.settings(own | (more or {})))
        self.addCleanup(consumer.close)
        return consumer

    def member(self, topic, more=None):
        return Member(self.consumer(more), topic)

    def create(self, topic, partitions, **options):
        admin = AdminClient(self.settings())
        result(admin.create_topics([NewTopic(topic, partitions, **options)]))

    def produce(self, topic, pairs, codec="none", partition=0, **options):
        own = {"enable.idempotence": True, "compression.codec": codec, "batch.num.messages": 100}
        producer, errors = Producer(self.settings(own)), []
        # Otherwise the first messages can wait a second for the topic's metadata.
        producer.list_topics(topic, PATIENCE)

        def report(error, _):
            if error:
                errors.append(error)

        for key, value in pairs:
            producer.produce(topic, value, key, partition, on_delivery=report, **options)
        self.assertEqual(producer.flush(PATIENCE), 0)
        if errors:
            raise KafkaException(errors[0])

    def messages(self, topic, offset, more=None):
        consumer, messages = self.consumer({"enable.partition.eof": True} | (more or {})), []
        consumer.assign([TopicPartition(topic, 0, OFFSET_BEGINNING if offset is None else offset)])
        while not (message := until(lambda: [*consumer.consume(1, 0.1)], "a message")[0]).error():
            messages.append(message)
        self.assertEqual(message.error().code(), KafkaError._PARTITION_EOF)
        return messages

    def read_to_end(self, topic, offset):
        return [(m.offset(), m.key(), m.value()) for m in self.messages(topic, offset)]

    def refusal(self, call):
        with self.assertRaises(KafkaException) as raised:
            call()
        return raised.exception.args[0]


class Confluent(ConfluentCase, EveryLibrary):
    def test_empty_values_timestamps_and_odd_headers_come_back_as_sent(self):
        self.server.start()
        self.create("odd", 1)
        headers = [("twice", b"1"), ("null", None), ("twice", b"2"), ("empty", b"")]
        self.produce("odd", [(b"", b""), (b"deleted", None)], headers=headers, timestamp=1234)
        read = [
            (m.key(), m.value(), m.timestamp()[1], m.headers()) for m in self.messages("odd", 0)
        ]
        self.assertEqual(read, [(b"", b"", 1234, headers), (b"deleted", None, 1234, headers)])

    def test_topics_are_described_altered_grown_trimmed_and_deleted(self):
        self.server.start()
        admin = AdminClient(self.settings())
        self.create("log", 1, config={"cleanup.policy": "delete"})
        self.assertEqual(self.refusal(lambda: self.create("log", 1)).name(), "TOPIC_ALREADY_EXISTS")

        change = ConfigEntry("retention.ms", "60000", incremental_operation=AlterConfigOpType.SET)
        resource = ConfigResource("topic", "log", incremental_configs=[change])
        result(admin.incremental_alter_configs([resource]))
        settings = result(admin.describe_configs([ConfigResource("topic", "log")]))
        values = [settings[name].value for name in ("routing", "cleanup.policy", "retention.ms")]
        self.assertEqual(values, ["manual", "delete", "60000"])

        result(admin.create_partitions([NewPartitions("log", 3)]))
        self.assertEqual(len(admin.list_topics(timeout=PATIENCE).topics["log"].partitions), 3)

        self.produce("log", [(None, b"%d" % n) for n in range(5)])
        self.assertEqual(
            result(admin.delete_records([TopicPartition("log", 0, 4)])).low_watermark, 4
        )
        self.assertEqual(self.read_to_end("log", None), [(4, None, b"4")])

        result(admin.delete_topics(["log"]))
        self.assertEqual(admin.list_topics(timeout=PATIENCE).topics, {})

    def test_groups_are_listed_described_and_deleted(self):
        self.server.start()
        admin = AdminClient(self.settings())
        self.produce("jobs", [(b"k", b"v")])
        member = self.member("jobs", {"partition.assignment.strategy": "cooperative-sticky"})
        until(lambda: member.step() and member.keys, "the message")
        member.commit()

        (listed,) = admin.list_consumer_groups().result(PATIENCE).valid
        self.assertEqual((listed.group_id, listed.state), ("readers", ConsumerGroupState.STABLE))
        (described,) = result(admin.describe_consumer_groups(["readers"])).members
        self.assertEqual(described.assignment.topic_partitions, [TopicPartition("jobs", 0)])
        offsets = result(
            admin.list_consumer_group_offsets([ConsumerGroupTopicPartitions("readers")])
        )
        self.assertEqual([(p.topic, p.offset) for p in offsets.topic_partitions], [("jobs", 1)])

        def delete():
            result(admin.delete_consumer_groups(["readers"]))

        self.assertEqual(self.refusal(delete).name(), "NON_EMPTY_GROUP")
        member.close()
        delete()
        self.assertEqual(admin.list_consumer_groups().result(PATIENCE).valid, [])

    def test_a_compacted_topic_says_that_its_policy_was_set_and_is_not_trimmed(self):
        self.server.start()
        admin = AdminClient(self.settings())
        config = {"cleanup.policy": "compact", "compression.type": "snappy", "flush.ms": "0"}
        self.create("table", 1, config=config)
        settings = result(admin.describe_configs([ConfigResource("topic", "table")])).values()
        own = ConfigSource.DYNAMIC_TOPIC_CONFIG.value
        self.assertEqual({it.name: it.value for it in settings if it.source == own}, config)

        self.produce("table", [(b"k", b"v")])
        trimmed = admin.delete_records([TopicPartition("table", 0, 1)])
        self.assertEqual(self.refusal(lambda: result(trimmed)).name(), "POLICY_VIOLATION")
        self.assertEqual(self.read_to_end("table", None), [(0, b"k", b"v")])

    def test_an_unknown_group_is_reported_to_the_consumer_where_none_is_made_on_demand(self):
        self.server.cli("config", "--set", "group.auto.create=false")
        self.server.start()
        self.create("jobs", 1)
        consumer = self.member("jobs").consumer
        (event,) = until(lambda: consumer.consume(1, 0.1), "the error")
        self.assertEqual(event.error().name(), "GROUP_ID_NOT_FOUND")
        self.server.logged("group create")

    def test_a_split_topic_is_read_and_not_written(self):
        self.server.cli("topic", "create", "split")
        self.server.cli("put", "split", "k", "v")
        self.server.cli("topic", "split", "split", "0")
        self.server.start()
        self.assertEqual(self.read_to_end("split", None), [(0, b"k", b"v")])
        error = self.refusal(lambda: self.produce("split", [(b"k", b"w")], partition=1))
        self.assertEqual(error.name(), "INVALID_RECORD")
        self.server.logged("split or merged")
