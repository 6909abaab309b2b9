"""Every public call of confluent-kafka's AdminClient, and requests that only kafka-python sends."""

import functools
import re
import subprocess
import uuid
import warnings
from pathlib import Path
from unittest import mock

from confluent_kafka import (
    Consumer,
    ConsumerGroupState,
    ConsumerGroupTopicPartitions,
    ConsumerGroupType,
    ElectionType,
    IsolationLevel,
    KafkaError,
    TopicCollection,
    TopicPartition,
)
from confluent_kafka.admin import (
    AclBinding,
    AclBindingFilter,
    AclOperation,
    AclPermissionType,
    AdminClient,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    ConfigSource,
    NewPartitions,
    NewTopic,
    OffsetSpec,
    ResourcePatternType,
    ResourceType,
    ScramCredentialInfo,
    ScramMechanism,
    UserScramCredentialDeletion,
    UserScramCredentialUpsertion,
)
from kafka import KafkaAdminClient

from harness import PATIENCE, Case, until
from test_confluent import ConfluentCase, Member, result

DOCS = Path(__file__).parents[2] / "docs/kafka.md"
EXERCISED = set()


def exercises(*calls):
    """Counts calls as exercised, and fails the test if it has not made one on `self.admin`."""
    EXERCISED.update(calls)

    def decorate(test):
        @functools.wraps(test)
        def checked(self):
            test(self)
            made = {name for name, _, _ in self.admin.method_calls}
            self.assertEqual(set(calls) - made, set(), "declared, but not called")

        return checked

    return decorate


class Admin(ConfluentCase):
    def setUp(self):
        super().setUp()
        self.server.start()
        self.login = {}
        self.connect()

    def settings(self, more=None):
        return super().settings(self.login | (more or {}))

    def connect(self):
        self.admin = mock.Mock(wraps=AdminClient(self.settings()))

    def log_in_as_admin(self):
        command = [*self.server.command, "user", "add", "root", "--admin"]
        subprocess.run(command, input=b"root's password\n", check=True, capture_output=True)
        self.login = {
            "security.protocol": "SASL_PLAINTEXT",
            "sasl.mechanism": "SCRAM-SHA-256",
            "sasl.username": "root",
            "sasl.password": "root's password",
        }
        self.connect()

    def described(self, kind, name):
        return result(self.admin.describe_configs([ConfigResource(kind, name)]))

    def own_settings(self, topic):
        own = ConfigSource.DYNAMIC_TOPIC_CONFIG.value
        return {n: it.value for n, it in self.described("topic", topic).items() if it.source == own}

    def test_every_call_is_exercised_or_listed_in_the_docs(self):
        public = {name for name in dir(AdminClient) if not name.startswith("_")}
        listed = set(re.findall(r"^\| `AdminClient\.(\w+)` \| \w", DOCS.read_text(), re.MULTILINE))
        self.assertEqual(public - EXERCISED, listed)

    @exercises("describe_cluster", "cluster_id", "poll")
    def test_the_cluster_is_one_broker(self):
        cluster = self.admin.describe_cluster(include_authorized_operations=True).result(PATIENCE)
        (node,) = cluster.nodes
        self.assertEqual(f"{node.host}:{node.port}", self.server.address)
        self.assertEqual((cluster.controller.id, cluster.cluster_id), (node.id, "lastword"))
        self.assertIn(AclOperation.ALTER, cluster.authorized_operations)
        self.assertEqual(self.admin.cluster_id(PATIENCE), "lastword")
        self.assertEqual(self.admin.poll(0), 0)

    @exercises(
        "create_topics", "create_partitions", "describe_topics", "list_topics", "delete_topics"
    )
    def test_a_topic_is_created_grown_described_with_its_id_and_deleted(self):
        def describe():
            topics = TopicCollection(["jobs"])
            return result(self.admin.describe_topics(topics, include_authorized_operations=True))

        result(self.admin.create_topics([NewTopic("jobs", 2)], validate_only=True))
        self.assertEqual(self.admin.list_topics(timeout=PATIENCE).topics, {})
        result(self.admin.create_topics([NewTopic("jobs", 2)]))
        result(self.admin.create_partitions([NewPartitions("jobs", 3)]))
        first = describe()
        self.assertEqual([it.leader.id for it in first.partitions], [1, 1, 1])
        self.assertIn(AclOperation.WRITE, first.authorized_operations)
        self.assertEqual([*self.admin.list_topics(timeout=PATIENCE).topics], ["jobs"])

        result(self.admin.delete_topics(["jobs"]))
        self.assertEqual(self.refusal(describe).code(), KafkaError.UNKNOWN_TOPIC_OR_PART)
        self.create("jobs", 1)
        self.assertNotEqual(str(describe().topic_id), str(first.topic_id))

    @exercises("describe_configs", "alter_configs")
    def test_settings_are_replaced_unless_that_could_lose_data(self):
        def replace(settings):
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                result(self.admin.alter_configs([ConfigResource("topic", "table", settings)]))

        compact = {"cleanup.policy": "compact"}
        self.create("table", 1, config=compact | {"segment.ms": "5000"})
        refused = self.refusal(lambda: replace({"retention.ms": "1"}))
        self.assertIn("would reset cleanup.policy", refused.str())
        replace(compact | {"segment.bytes": "4096"})
        self.assertEqual(self.own_settings("table"), compact | {"segment.bytes": "4096"})

    @exercises("incremental_alter_configs")
    def test_the_brokers_settings_are_changed_and_shape_topics_and_groups(self):
        settings = {"num.partitions": "3", "group.consumer.session.timeout.ms": "60000"}
        changes = [
            ConfigEntry(name, value, incremental_operation=AlterConfigOpType.SET)
            for name, value in settings.items()
        ]
        broker = ConfigResource("broker", "1", incremental_configs=changes)
        result(self.admin.incremental_alter_configs([broker]))
        self.create("wide", -1)
        self.assertEqual(len(self.admin.list_topics("wide", PATIENCE).topics["wide"].partitions), 3)
        of_group = self.described("group", "readers")
        self.assertEqual(of_group["consumer.session.timeout.ms"].value, "60000")

    @exercises("list_offsets", "delete_records")
    def test_offsets_are_found_by_each_spec_and_records_are_deleted(self):
        def find(spec):
            asked, committed = {TopicPartition("log", 0): spec}, IsolationLevel.READ_COMMITTED
            return result(self.admin.list_offsets(asked, isolation_level=committed)).offset

        self.create("log", 1)
        for timestamp in (1000, 2000, 9000, 3000):
            self.produce("log", [(b"k", b"v")], timestamp=timestamp)
        trimmed = result(self.admin.delete_records([TopicPartition("log", 0, 1)]))
        self.assertEqual(trimmed.low_watermark, 1)
        specs = [OffsetSpec.earliest(), OffsetSpec.latest(), OffsetSpec.max_timestamp()]
        self.assertEqual([find(it) for it in specs], [1, 4, 2])
        self.assertEqual(find(OffsetSpec.for_timestamp(2001)), 2)

    @exercises("elect_leaders")
    def test_no_partition_needs_an_election(self):
        self.create("jobs", 1)
        asked = [TopicPartition("jobs", 0), TopicPartition("jobs", 1)]
        elected = self.admin.elect_leaders(ElectionType.PREFERRED, asked).result(PATIENCE)
        self.assertEqual(
            [elected[it].code() for it in asked],
            [KafkaError.ELECTION_NOT_NEEDED, KafkaError.UNKNOWN_TOPIC_OR_PART],
        )
        self.assertEqual(self.admin.elect_leaders(ElectionType.UNCLEAN).result(PATIENCE), {})

    @exercises("list_consumer_groups", "describe_consumer_groups", "list_groups")
    def test_groups_of_both_protocols_are_listed_and_described(self):
        self.server.cli("config", "--set", "group.initial.rebalance.delay.ms=0")
        self.create("jobs", 2)
        kinds = {"classic": ConsumerGroupType.CLASSIC, "consumer": ConsumerGroupType.CONSUMER}
        members = []
        for name in kinds:
            consumer = Consumer(self.settings({"group.id": name, "group.protocol": name}))
            self.addCleanup(consumer.close)
            members.append(Member(consumer, "jobs"))
        until(lambda: all([it.step() and it.assigned() for it in members]), "the assignments")

        for name, kind in kinds.items():

            def stable(kind=kind):
                asked = {"types": {kind}, "states": {ConsumerGroupState.STABLE}}
                return self.admin.list_consumer_groups(**asked).result(PATIENCE).valid

            self.assertEqual([it.group_id for it in until(stable, "a stable group")], [name])
            group = result(self.admin.describe_consumer_groups([name]))
            (member,) = group.members
            self.assertEqual(group.type, kind)
            self.assertEqual({it.partition for it in member.assignment.topic_partitions}, {0, 1})
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            (group,) = self.admin.list_groups("classic", PATIENCE)
        self.assertEqual((group.state, len(group.members)), ("Stable", 1))

    @exercises(
        "alter_consumer_group_offsets", "list_consumer_group_offsets", "delete_consumer_groups"
    )
    def test_a_groups_offsets_are_set_listed_and_deleted_with_it(self):
        def offsets():
            asked = [ConsumerGroupTopicPartitions("readers")]
            listed = result(self.admin.list_consumer_group_offsets(asked, require_stable=True))
            return [(it.topic, it.partition, it.offset) for it in listed.topic_partitions]

        self.create("jobs", 2)
        given = ConsumerGroupTopicPartitions("readers", [TopicPartition("jobs", 1, 7)])
        (altered,) = result(self.admin.alter_consumer_group_offsets([given])).topic_partitions
        self.assertIsNone(altered.error)
        self.assertEqual(offsets(), [("jobs", 1, 7)])
        result(self.admin.delete_consumer_groups(["readers"]))
        self.assertEqual(offsets(), [])

    @exercises("create_acls", "describe_acls", "delete_acls")
    def test_an_entry_is_created_found_and_deleted(self):
        self.log_in_as_admin()
        fields = [ResourceType.TOPIC, "jobs", ResourcePatternType.LITERAL, "User:root", "*"]
        fields += [AclOperation.READ, AclPermissionType.ALLOW]
        entry, same = AclBinding(*fields), AclBindingFilter(*fields)
        result(self.admin.create_acls([entry]))
        self.assertEqual(self.admin.describe_acls(same).result(PATIENCE), [entry])
        self.assertEqual(result(self.admin.delete_acls([same])), [entry])
        self.assertEqual(self.admin.describe_acls(same).result(PATIENCE), [])

    @exercises(
        "alter_user_scram_credentials", "describe_user_scram_credentials", "set_sasl_credentials"
    )
    def test_a_user_is_made_logs_in_and_is_removed(self):
        def users():
            return self.admin.describe_user_scram_credentials().result(PATIENCE)

        self.log_in_as_admin()
        self.create("jobs", 1)
        mechanism = ScramMechanism.SCRAM_SHA_256
        info = ScramCredentialInfo(mechanism, 4096)
        made = UserScramCredentialUpsertion("ann", info, b"ann's password")
        result(self.admin.alter_user_scram_credentials([made]))
        (stored,) = users()["ann"].scram_credential_infos
        self.assertEqual((stored.mechanism, stored.iterations), (mechanism, 4096))

        # The credentials count from the next connection on. Ann may see no topic.
        self.admin.set_sasl_credentials("ann", "ann's password")
        self.server.stop()
        self.server.start()
        self.assertEqual(self.admin.list_topics(timeout=PATIENCE).topics, {})

        root = AdminClient(self.settings())
        result(root.alter_user_scram_credentials([UserScramCredentialDeletion("ann", mechanism)]))
        self.assertEqual([*root.describe_user_scram_credentials().result(PATIENCE)], ["root"])


class KafkaPythonAdmin(Case):
    def test_features_pages_and_sizes_are_read_and_a_topic_is_deleted_by_its_id(self):
        self.server.start()
        admin = KafkaAdminClient(bootstrap_servers=self.server.address)
        self.addCleanup(admin.close)
        self.assertEqual(admin.describe_cluster()["cluster_id"], "lastword")
        self.assertEqual(admin.describe_features()["transaction.version"]["finalized"], (2, 2))
        (created,) = admin.create_topics({"jobs": {"num_partitions": 3}})["topics"]
        self.assertEqual(created["configs"]["routing"]["value"], "manual")

        cursor = admin.describe_topic_partitions(["jobs"], 2)["next_cursor"]
        (rest,) = admin.describe_topic_partitions(["jobs"], 2, cursor)["topics"]
        self.assertEqual([it["partition_index"] for it in rest["partitions"]], [2])
        (directory,) = admin.describe_log_dirs()[0]["log_dirs"]
        self.assertEqual(len(directory["topics"][0]["partitions"]), 3)
        self.assertEqual(admin.list_partition_reassignments(), {})

        admin.delete_topics([uuid.UUID(created["topic_id"])])
        self.assertEqual(admin.list_topics(), [])
