"""Consumers of both group protocols, while their coordinator changes."""

import itertools

from confluent_kafka import (
    Consumer,
    ConsumerGroupTopicPartitions,
    KafkaException,
    Producer,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient

from cluster import Cluster
from harness import PATIENCE, until
from test_confluent import ConfluentCase, result
from test_consumer_groups import Member

PROTOCOLS = ["classic", "consumer"]
PARTITIONS = range(4)


class GroupsOnThreeNodes(ConfluentCase):
    def setUp(self):
        self.server = self.cluster = Cluster()
        self.addCleanup(self.cluster.close)
        self.cluster.form()
        self.create("jobs", len(PARTITIONS), config={"cleanup.policy": "compact"})
        self.producer = Producer(self.settings({"enable.idempotence": True, "linger.ms": 0}))
        self.numbers, self.sent = itertools.count(), []
        # A change of leader may skip an offset, so a partition's end is not its count of messages.
        self.ends = {}
        self.groups = {name: [] for name in PROTOCOLS}

    def join(self, protocol):
        """Each protocol has a group of its name."""
        own = {"group.id": protocol, "group.protocol": protocol, "fetch.wait.max.ms": 50}
        own |= {"enable.auto.commit": False, "auto.offset.reset": "earliest"}
        own |= {"heartbeat.interval.ms": 200} if protocol == "classic" else {}
        consumer = Consumer(self.settings(own))
        self.addCleanup(consumer.close)
        return Member(consumer, ["jobs"])

    def members(self):
        return [member for group in self.groups.values() for member in group]

    def drive(self, condition, what):
        def step():
            for member in self.members():
                member.step()
            return condition()

        until(step, what)

    def grow(self, sizes):
        """Adds members to each group, until they have partitions in these numbers."""
        for name, group in self.groups.items():
            while len(group) < len(sizes):
                group.append(self.join(name))

        def is_divided(group):
            return sorted(len(member.assigned()) for member in group) == sizes

        self.drive(lambda: all(map(is_divided, self.groups.values())), f"shares of {sizes}")
        for member in self.members():
            member.gained.clear()
            member.revoked.clear()

    def on_delivery(self, error, message):
        self.assertIsNone(error)
        self.ends[message.partition()] = message.offset() + 1

    def deliver(self):
        """Has each group read one more message from each partition, and commit it."""
        for partition in PARTITIONS:
            self.sent.append(b"%d" % next(self.numbers))
            self.producer.produce("jobs", b"v", self.sent[-1], partition, self.on_delivery)
        self.assertEqual(self.producer.flush(PATIENCE), 0)

        def keys(group):
            return [key for member in group for key in member.keys]

        def has_committed(member):
            try:
                return member.commit() or True
            except KafkaException as refusal:
                self.assertIn("COORDINATOR", refusal.args[0].name(), refusal)

        for group in self.groups.values():
            self.drive(lambda it=group: len(keys(it)) >= len(self.sent), "the messages")
            self.assertCountEqual(keys(group), self.sent)
        for member in self.members():
            self.drive(lambda it=member: has_committed(it), "a commit")

    def coordinator(self):
        admin = AdminClient(self.settings())
        return self.cluster.node(result(admin.describe_consumer_groups(["classic"])).coordinator.id)

    def test_members_keep_their_partitions_when_their_coordinator_is_killed_stopped_or_paused(self):
        self.grow([2, 2])
        self.deliver()
        for end in ("kill", "stop", "pause"):
            node = self.coordinator()
            getattr(node, end)()
            if end == "pause":
                other = self.cluster.node(node.id % 3 + 1)
                until(lambda it=other: not all(n["up"] for n in it.status()["nodes"]), "its loss")
                node.resume()
            self.deliver()
            if end != "pause":
                self.cluster.start(node)
            self.cluster.await_health()
            self.assertNotEqual(self.coordinator().id, node.id)
        for member in self.members():
            self.assertEqual((member.gained, member.revoked, member.lost), ([], [], []))

        self.grow([1, 1, 2])
        self.deliver()
        admin = AdminClient(self.settings())
        listed = admin.list_consumer_groups().result(PATIENCE)
        self.assertEqual(sorted(it.group_id for it in listed.valid), PROTOCOLS)
        for name, node in zip(PROTOCOLS, self.cluster.nodes[1:], strict=True):
            (shown,) = node.request("GET", f"groups/{name}").lines()
            self.assertEqual(len(shown["members"]), 3)
            committed = [(it["offset"], it["lag"]) for it in shown["queues"]]
            self.assertEqual(committed, [(self.ends[it], 0) for it in PARTITIONS])
            self.assertTrue(all(it["member"] for it in shown["queues"]), shown)
            query = ConsumerGroupTopicPartitions(name, [TopicPartition("jobs", 0)])
            (stored,) = result(admin.list_consumer_group_offsets([query])).topic_partitions
            self.assertEqual(stored.offset, self.ends[0])
            self.assertGreaterEqual(stored.leader_epoch, 1)
