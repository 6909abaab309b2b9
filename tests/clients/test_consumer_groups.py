"""The consumer protocol of KIP-848, with confluent-kafka."""

import itertools
import json

from confluent_kafka import (
    Consumer,
    ConsumerGroupState,
    ConsumerGroupType,
    Producer,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient

from harness import PATIENCE, until
from test_confluent import ConfluentCase, result


class Member:
    """Records the partitions that it gains and loses, and the keys that it reads."""

    def __init__(self, consumer, topics):
        self.consumer = consumer
        self.gained, self.revoked, self.lost, self.keys, self.errors = [], [], [], [], []
        consumer.subscribe(
            topics, on_assign=self.on_assign, on_revoke=self.on_revoke, on_lost=self.on_lost
        )

    def on_assign(self, _, partitions):
        self.gained += [it.partition for it in partitions]

    def on_revoke(self, _, partitions):
        self.revoked += [it.partition for it in partitions]

    def on_lost(self, _, partitions):
        self.lost += [it.partition for it in partitions]

    def step(self):
        for message in self.consumer.consume(100, 0.01):
            if message.error():
                self.errors.append(message.error())
            else:
                self.keys.append(message.key())

    def assigned(self):
        return {it.partition for it in self.consumer.assignment()}

    def topics(self):
        return {it.topic for it in self.consumer.assignment()}

    def commit(self):
        for committed in self.consumer.commit(asynchronous=False):
            assert not committed.error, committed


class ConsumerProtocol(ConfluentCase):
    def setUp(self):
        super().setUp()
        self.server.start()
        self.producer = Producer(self.settings({"linger.ms": 0}))
        self.numbers = itertools.count()

    def join(self, *topics, more=None):
        own = {
            "group.id": "readers",
            "group.protocol": "consumer",
            "enable.auto.commit": False,
            "auto.offset.reset": "earliest",
            "fetch.wait.max.ms": 20,
        }
        consumer = Consumer(self.settings(own | (more or {})))
        self.addCleanup(consumer.close)
        return Member(consumer, list(topics))

    def drive(self, members, condition, what):
        def step():
            for member in members:
                member.step()
                self.assertEqual(member.errors, [])
            return condition()

        until(step, what)

    def divide(self, members, sizes):
        self.drive(members, lambda: [len(it.assigned()) for it in members] == sizes, f"{sizes}")

    def send(self, topic, partitions):
        """Writes a new key to each partition, and returns those keys."""
        keys = {b"%d" % next(self.numbers): partition for partition in partitions}
        for key, partition in keys.items():
            self.producer.produce(topic, b"v", key, partition)
        self.assertEqual(self.producer.flush(PATIENCE), 0)
        return set(keys)

    def deliver(self, member, topic, partitions):
        """Has a member read a new message from each partition, while no other one polls."""
        keys = self.send(topic, partitions)
        self.drive([member], lambda: keys <= set(member.keys), f"messages of {partitions}")

    def read(self, members, count):
        """Has the members read so many more messages between them, and commit."""
        total = count + sum(len(it.keys) for it in members)
        self.drive(members, lambda: sum(len(it.keys) for it in members) >= total, "the messages")
        for member in members:
            member.commit()

    def is_back(self, strategy):
        """Whether both members of the group of this name have settled under that assignor."""
        group = self.describe(strategy)
        found = (group.partition_assignor, group.state, len(group.members))
        return found == (strategy, ConsumerGroupState.STABLE, 2)

    def describe(self, group="readers"):
        admin = AdminClient(self.settings())
        return result(admin.describe_consumer_groups([group]))

    def test_a_third_consumer_joins_while_the_others_never_pause_on_what_they_keep(self):
        self.create("jobs", 6)
        first = self.join("jobs")
        self.divide([first], [6])
        second = self.join("jobs")
        self.divide([first, second], [3, 3])
        before = {member: member.assigned() for member in (first, second)}
        for member in before:
            self.deliver(member, "jobs", before[member])
            member.commit()
            member.gained.clear()
            member.revoked.clear()

        # The rebalance cannot end while the second does not poll, and the first reads on.
        third = self.join("jobs")
        self.divide([first, third], [2, 1])
        self.deliver(first, "jobs", first.assigned())
        self.deliver(third, "jobs", third.assigned())

        self.divide([first, second, third], [2, 2, 2])
        for member in before:
            self.deliver(member, "jobs", member.assigned())
            self.assertEqual(member.revoked, list(before[member] - member.assigned()))
            self.assertEqual((member.gained, member.lost), ([], []))
        self.deliver(third, "jobs", third.assigned())
        self.assertCountEqual(third.gained, first.revoked + second.revoked)
        keys = first.keys + second.keys + third.keys
        self.assertCountEqual(keys, [b"%d" % n for n in range(next(self.numbers))])

    def test_members_join_again_after_a_kill_and_resume_from_their_commits(self):
        self.create("jobs", 4)
        members = [self.join("jobs"), self.join("jobs")]
        self.divide(members, [2, 2])
        for member in members:
            self.deliver(member, "jobs", member.assigned())
            member.commit()
            member.keys.clear()

        self.server.kill()
        self.server.start()
        self.drive(members, lambda: all(it.lost for it in members), "the loss of partitions")
        self.divide(members, [2, 2])
        sent = self.send("jobs", range(4))
        self.read(members, 4)
        self.assertCountEqual(members[0].keys + members[1].keys, sent)

    def test_a_pattern_follows_topics_that_are_created_and_deleted(self):
        for topic in ("log.eu", "syslog.eu"):
            self.create(topic, 1)
        member = self.join(r"^log\..*")
        self.deliver(member, "log.eu", [0])
        self.create("log.us", 2)
        self.deliver(member, "log.us", [0, 1])
        self.assertEqual(member.topics(), {"log.eu", "log.us"})
        self.server.cli("topic", "delete", "log.eu")
        until(lambda: member.step() or member.topics() == {"log.us"}, "the topic to go")

    def test_a_static_member_restarts_without_disturbing_the_other(self):
        self.create("jobs", 4)
        static = {"group.instance.id": "host-1", "group.remote.assignor": "range"}
        old, other = self.join("jobs", more=static), self.join("jobs")
        self.divide([old, other], [2, 2])
        self.assertEqual(old.assigned(), {0, 1})
        changes = (list(other.gained), list(other.revoked))
        old.consumer.close()

        new = self.join("jobs", more=static)
        self.divide([new, other], [2, 2])
        self.assertEqual((new.assigned(), (other.gained, other.revoked)), ({0, 1}, changes))

    def test_admin_clients_and_the_command_line_show_the_members(self):
        self.create("jobs", 2)
        member = self.join("jobs", more={"client.id": "billing"})
        self.divide([member], [2])
        group = self.describe()
        self.assertEqual(
            (group.type, group.state, group.partition_assignor),
            (ConsumerGroupType.CONSUMER, ConsumerGroupState.STABLE, "uniform"),
        )
        partitions = [TopicPartition("jobs", 0), TopicPartition("jobs", 1)]
        self.assertEqual(group.members[0].target_assignment.topic_partitions, partitions)
        admin = AdminClient(self.settings())
        listed = admin.list_consumer_groups(types={ConsumerGroupType.CONSUMER}).result(PATIENCE)
        self.assertEqual([it.group_id for it in listed.valid], ["readers"])
        (shown,) = json.loads(self.server.cli("group", "describe", "readers", "--json"))["members"]
        self.assertEqual((shown["client_id"], shown["assignment"]), ("billing", {"jobs": [0, 1]}))

    def test_a_running_group_changes_protocols_one_member_at_a_time_and_reads_each_key_once(self):
        for strategy in ("range", "cooperative-sticky"):
            with self.subTest(strategy):
                self.create(strategy, 4)
                group = {"group.id": strategy}
                classic = group | {
                    "group.protocol": "classic",
                    "partition.assignment.strategy": strategy,
                    "heartbeat.interval.ms": 100,
                }
                running, stopped, sent = [], [], []
                for step, settings in enumerate((classic, classic, group, group, classic, classic)):
                    if len(running) == 2:
                        stopped.append(running.pop(0))
                        stopped[-1].consumer.close()
                    running.append(self.join(strategy, more=settings))
                    if step == 5:
                        # Going back is one more rebalance, which repeats what is not committed.
                        self.drive(
                            running, lambda it=strategy: self.is_back(it), "the leader's assignor"
                        )
                    self.divide(running, [4 // len(running)] * len(running))
                    sent += self.send(strategy, range(4))
                    self.read(running, 4)
                everyone = stopped + running
                self.assertCountEqual([key for it in everyone for key in it.keys], sent)
                self.assertEqual([it.lost for it in everyone], [[]] * 6)
                self.assertEqual(self.describe(strategy).type, ConsumerGroupType.CLASSIC)

    def test_an_exactly_once_processor_commits_its_transaction_across_a_rebalance(self):
        self.create("in", 2)
        self.create("out", 1)
        processor = Producer(self.settings({"transactional.id": "copier", "linger.ms": 0}))
        processor.init_transactions(PATIENCE)
        first = self.join("in")
        self.deliver(first, "in", [0, 1])
        earlier = first.consumer.consumer_group_metadata()

        def copy(member, partition, group):
            processor.begin_transaction()
            processor.produce("out", b"v", b"%d" % partition, 0)
            offsets = member.consumer.position([TopicPartition("in", partition)])
            processor.send_offsets_to_transaction(offsets, group, PATIENCE)
            processor.commit_transaction(PATIENCE)

        second = self.join("in")
        self.divide([first, second], [1, 1])
        (kept,), (moved,) = first.assigned(), second.assigned()
        self.drive([second], lambda: second.keys, "the message that was not committed")
        copy(first, kept, earlier)
        error = self.refusal(lambda: copy(second, moved, earlier))
        self.assertEqual((error.name(), error.txn_requires_abort()), ("ILLEGAL_GENERATION", True))
        processor.abort_transaction(PATIENCE)
        copy(second, moved, second.consumer.consumer_group_metadata())

        partitions = [TopicPartition("in", 0), TopicPartition("in", 1)]
        committed = first.consumer.committed(partitions, PATIENCE)
        self.assertEqual([it.offset for it in committed], [1, 1])
        copied = [message.key() for message in self.messages("out", None)]
        self.assertEqual(copied, [b"%d" % kept, b"%d" % moved])
