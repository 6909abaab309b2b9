"""Each client against three nodes, whose leaders change."""

import json
import logging
import subprocess
import sys
import unittest
import warnings

import kafka
from confluent_kafka import OFFSET_BEGINNING, ElectionType, KafkaError, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, ConfigResource, NewTopic

from cluster import Cluster, committed_offset
from harness import PATIENCE, until
from test_confluent import ConfluentCase, result
from test_transactions import SILENT

logging.getLogger("kafka").setLevel(logging.CRITICAL)


class ThreeNodes(ConfluentCase):
    def setUp(self):
        warnings.filterwarnings("ignore", "unclosed <socket", ResourceWarning)
        self.server = self.cluster = Cluster()
        self.addCleanup(self.cluster.close)
        self.cluster.form()

    def kcat(self, *arguments, input=None):
        command = ["kcat", "-b", self.cluster.address, *arguments]
        done = subprocess.run(command, input=input, capture_output=True, timeout=PATIENCE)
        self.assertEqual(done.returncode, 0, done.stderr.decode())
        return done.stdout

    def check_admin_answers(self, admin):
        described = admin.describe_cluster().result(PATIENCE)
        self.assertEqual(described.cluster_id, self.cluster.node(1).status()["cluster"])
        addresses = [f"{it.host}:{it.port}" for it in described.nodes]
        self.assertCountEqual(addresses, self.cluster.address.split(","))
        settings = result(admin.describe_configs([ConfigResource("broker", "2")]))
        shown = [settings[name].value for name in ("broker.id", "default.replication.factor")]
        self.assertEqual(shown, ["2", "3"])
        for options, code in [
            ({"replication_factor": 4}, KafkaError.INVALID_REPLICATION_FACTOR),
            ({"replica_assignment": [[1, 2]]}, KafkaError.INVALID_REPLICA_ASSIGNMENT),
        ]:
            refusal = self.refusal(lambda options=options: self.create("refused", 1, **options))
            self.assertEqual(refusal.code(), code)
        result(admin.create_topics([NewTopic("single", 3, 1)]))
        partitions = admin.list_topics("single", PATIENCE).topics["single"].partitions.values()
        self.assertCountEqual([it.replicas for it in partitions], [[1], [2], [3]])
        result(admin.delete_topics(["single"]))

    def test_each_client_follows_a_killed_and_a_stopped_leader_and_repeats_nothing(self):
        admin = AdminClient(self.settings())
        self.check_admin_answers(admin)
        self.create("orders", 1)
        common = {"bootstrap_servers": self.cluster.address, "reconnect_backoff_max_ms": 200}
        confluent = Producer(self.settings({"enable.idempotence": True, "linger.ms": 0}))
        python = kafka.KafkaProducer(enable_idempotence=True, **common)
        self.addCleanup(python.close)
        # A position that is wrongly found to be beyond the log is then an error.
        reader = self.consumer({"auto.offset.reset": "error"})
        reader.assign([TopicPartition("orders", 0, OFFSET_BEGINNING)])
        python_reader = kafka.KafkaConsumer(auto_offset_reset="none", **common)
        self.addCleanup(python_reader.close)
        python_reader.assign([kafka.TopicPartition("orders", 0)])
        python_reader.seek(kafka.TopicPartition("orders", 0), 0)
        read, python_read, sent = [], [], 0

        def catch_up():
            read.extend(reader.consume(1000, 0.02))
            python_read.extend(it for batch in python_reader.poll(20).values() for it in batch)
            return min(len(read), len(python_read)) >= 3 * sent

        for fault in (None, "kill", "stop"):
            leader, wave = self.cluster.leader("orders"), range(sent, sent + 400)
            for n in wave:
                confluent.produce("orders", b"%d" % n, b"confluent")
                python.send("orders", b"%d" % n, b"python")
                if fault and n == wave[200]:
                    getattr(leader, fault)()
            lines = b"".join(b"kcat:%d\n" % n for n in wave)
            self.kcat("-P", "-t", "orders", "-K:", "-X", "enable.idempotence=true", input=lines)
            self.assertEqual(confluent.flush(PATIENCE), 0)
            python.flush(PATIENCE)
            sent = wave.stop
            until(catch_up, "the messages")
            if fault:
                (shown,) = json.loads(self.kcat("-L", "-J", "-t", "orders"))["topics"][0][
                    "partitions"
                ]
                self.assertEqual(len(shown["replicas"]), 3)
                self.assertNotEqual(shown["leader"], leader.id)
                self.cluster.start(leader)

        self.assertEqual([it.error() for it in read if it.error()], [])
        stored = [(it.offset(), it.key(), it.value()) for it in read]
        for name in (b"confluent", b"python", b"kcat"):
            self.assertEqual([int(it[2]) for it in stored if it[1] == name], list(range(sent)))
        self.assertEqual([(it.offset, it.key, it.value) for it in python_read], stored)
        lines = self.kcat("-C", "-t", "orders", "-e", "-f", "%o %k %s\n").splitlines()
        self.assertEqual(lines, [b"%d %s %s" % it for it in stored])
        epochs = [it.leader_epoch() for it in read]
        self.assertEqual(epochs, sorted(epochs))
        self.assertGreaterEqual(len(set(epochs)), 3)

        self.cluster.await_health()
        start = stored[1000][0]
        trimmed = result(admin.delete_records([TopicPartition("orders", 0, start)]))
        ends = reader.get_watermark_offsets(TopicPartition("orders", 0), PATIENCE)
        self.assertEqual((trimmed.low_watermark, ends[0]), (start, start))
        self.assertGreater(ends[1], stored[-1][0])

    def test_a_transaction_with_offsets_commits_once_after_each_node_was_killed_under_it(self):
        self.create("in", 1)
        self.create("out", 3)
        own = {"transactional.id": "copier", "logger": SILENT, "metadata.recovery.strategy": "none"}
        producer, consumer = Producer(self.settings(own)), self.consumer()
        producer.list_topics("out", PATIENCE)
        producer.init_transactions(PATIENCE)

        def begin(key):
            producer.begin_transaction()
            for partition in range(3):
                producer.produce("out", b"v", key, partition)
            self.assertEqual(producer.flush(PATIENCE), 0)

        for node in self.cluster.nodes:
            begin(b"%d" % node.id)
            offsets = [TopicPartition("in", 0, node.id)]
            producer.send_offsets_to_transaction(
                offsets, consumer.consumer_group_metadata(), PATIENCE
            )
            node.kill()
            producer.commit_transaction(PATIENCE)
            self.assertEqual(committed_offset(consumer, "in"), node.id)
            begin(b"aborted")
            self.cluster.start(node)
            self.cluster.await_health()
            producer.abort_transaction(PATIENCE)

        lines = self.kcat("-C", "-t", "out", "-e", "-f", "%p %k\n").splitlines()
        self.assertEqual(sorted(lines), [b"%d %d" % (p, n) for p in range(3) for n in (1, 2, 3)])
        admin = kafka.KafkaAdminClient(bootstrap_servers=self.cluster.address)
        self.addCleanup(admin.close)
        listed = [it for of_broker in admin.list_transactions().values() for it in of_broker]
        self.assertEqual([it.transactional_id for it in listed], ["copier"])

    def test_an_admin_reaches_the_leaders_and_the_coordinator_from_any_node(self):
        self.create("jobs", 3)
        producer = Producer(self.settings({"enable.idempotence": True}))
        for number in (0, 1, 1, 2, 2, 2):
            producer.produce("jobs", b"v", b"k", number)
        self.assertEqual(producer.flush(PATIENCE), 0)
        partitions = [kafka.TopicPartition("jobs", number) for number in range(3)]
        for node in self.cluster.nodes:
            admin = kafka.KafkaAdminClient(bootstrap_servers=node.kafka)
            self.addCleanup(admin.close)
            described = admin.describe_producers(partitions)
            last = [described[it].active_producers[0].last_sequence for it in partitions]
            self.assertEqual(last, [0, 1, 2])
            held = [
                it["log_dirs"][0]["topics"][0]["partitions"] for it in admin.describe_log_dirs()
            ]
            self.assertEqual([len(it) for it in held], [3, 3, 3])

            offsets = {it: kafka.OffsetAndMetadata(1, "", -1) for it in partitions}
            admin.alter_group_offsets("readers", offsets)
            admin.delete_group_offsets("readers", partitions[:1])
            self.assertCountEqual(admin.list_group_offsets("readers")["readers"], partitions[1:])
            admin.delete_groups(["readers"])
            self.assertEqual(admin.list_groups(), [])

        admin, asked = AdminClient(self.settings()), [TopicPartition("jobs", 0)]
        (elected,) = admin.elect_leaders(ElectionType.PREFERRED, asked).result(PATIENCE).values()
        self.assertEqual(elected.code(), KafkaError.ELECTION_NOT_NEEDED)


class Chaos(unittest.TestCase):
    def test_kills_and_pauses_of_one_and_of_all_nodes_lose_and_repeat_nothing(self):
        done = subprocess.run([sys.executable, "-B", "chaos.py", "4", "1"], capture_output=True)
        self.assertEqual(done.returncode, 0, (done.stdout + done.stderr).decode())
