"""The clients of `chaos.py`. Each checks the cluster against what it was told."""

import itertools
import json
import logging
import threading
import time

from confluent_kafka import (
    OFFSET_BEGINNING,
    Consumer,
    KafkaError,
    KafkaException,
    Producer,
    TopicPartition,
)

from cluster import committed_offset
from harness import PATIENCE, until

QUEUES = 3
# What librdkafka logs is kept for a run that fails.
LOG = logging.getLogger("chaos")
LOG.setLevel(logging.DEBUG)


def settings(cluster, more):
    own = {"bootstrap.servers": cluster.address, "reconnect.backoff.max.ms": 500}
    own |= {"logger": LOG, "debug": "eos"}
    # After librdkafka has bootstrapped again, its next TxnOffsetCommit can hang unsent.
    return own | {"metadata.recovery.strategy": "none"} | more


def read_log(cluster, topic):
    """For each partition, its committed numbers by offset."""
    consumer = Consumer(settings(cluster, {"group.id": "check", "enable.partition.eof": True}))
    consumer.assign([TopicPartition(topic, queue, OFFSET_BEGINNING) for queue in range(QUEUES)])
    logs, ended = [{} for _ in range(QUEUES)], set()
    while len(ended) < QUEUES:
        for message in until(lambda: consumer.consume(10_000, 0.1), "messages"):
            if not message.error():
                logs[message.partition()][message.offset()] = int(message.value())
                continue
            assert message.error().code() == KafkaError._PARTITION_EOF, message.error()
            ended.add(message.partition())
    consumer.close()
    return logs


class Client:
    """Repeats `step` on each of its threads. `check` returns a summary."""

    THREADS = 1

    def __init__(self, cluster, chance):
        self.cluster, self.chance = cluster, chance
        self.successes, self.failure, self.is_stopping = 0, None, False
        self.lock = threading.Lock()
        self.prepare()
        self.threads = [threading.Thread(target=self.run, daemon=True) for _ in range(self.THREADS)]
        for thread in self.threads:
            thread.start()

    def run(self):
        try:
            while not self.is_stopping:
                self.step()
                time.sleep(0.01)
        except Exception as failure:
            self.failure = failure

    def progress(self):
        if self.failure:
            raise self.failure
        return self.successes

    def stop(self):
        self.is_stopping = True
        until(
            lambda: not any(it.is_alive() for it in self.threads), f"{type(self).__name__} to stop"
        )
        self.progress()


class IdempotentProducer(Client):
    def prepare(self):
        self.producer = Producer(settings(self.cluster, {"enable.idempotence": True}))
        self.sent, self.errors = 0, []
        self.acknowledged = [{} for _ in range(QUEUES)]

    def delivered(self, error, message):
        if error:
            self.errors.append(error)
        else:
            # The offset of a batch that was sent twice may be unknown to the client.
            self.acknowledged[message.partition()][int(message.value())] = message.offset()
            self.successes += 1

    def step(self):
        for queue in range(QUEUES):
            self.producer.produce(
                "orders", b"%d" % self.sent, b"k", queue, on_delivery=self.delivered
            )
        self.sent += 1
        self.producer.poll(0)
        assert not self.errors, self.errors[0]

    def stop(self):
        super().stop()
        assert self.producer.flush(PATIENCE) == 0 and not self.errors, self.errors[:1]

    def check(self, logs):
        for log, acknowledged in zip(logs["orders"], self.acknowledged, strict=True):
            pairs = itertools.zip_longest(log.items(), range(self.sent))
            first = next((n for n, (it, due) in enumerate(pairs) if not it or it[1] != due), None)
            assert first is None, (
                f"lost, repeated or reordered at message {first}, with {self.sent} sent and "
                f"{len(log)} read: {list(log.items())[max(first - 3, 0) : first + 9]}"
            )
            moved = [
                it for it in acknowledged.items() if it[1] is not None and log.get(it[1]) != it[0]
            ]
            assert not moved, f"not at the offset that was acknowledged: {moved[:5]}"
        return f"{self.successes} messages"


class TransactionalProducer(Client):
    """Each transaction has its number in each partition, and as a group's offset."""

    def prepare(self):
        self.producer, self.numbers = None, itertools.count()
        self.committed, self.in_doubt, self.aborted = [], [], 0
        self.ledger = Consumer(settings(self.cluster, {"group.id": "ledger"}))

    def retried(self, call, *arguments):
        while True:
            try:
                return call(*arguments, PATIENCE)
            except KafkaException as failure:
                if not failure.args[0].retriable():
                    raise

    def step(self):
        if self.producer is None:
            self.producer = Producer(settings(self.cluster, {"transactional.id": "payments"}))
            self.retried(self.producer.init_transactions)
        producer, number = self.producer, next(self.numbers)
        try:
            producer.begin_transaction()
            for queue in range(QUEUES):
                producer.produce("payments", b"%d" % number, b"k", queue)
            offsets, group = (
                [TopicPartition("orders", 0, number)],
                self.ledger.consumer_group_metadata(),
            )
            self.retried(producer.send_offsets_to_transaction, offsets, group)
            if self.chance.random() < 0.2:
                producer.flush(PATIENCE)
                self.retried(producer.abort_transaction)
                self.aborted += 1
                return
            self.in_doubt.append(number)
            self.retried(producer.commit_transaction)
            self.committed.append(self.in_doubt.pop())
            self.successes += 1
        except KafkaException as failure:
            # Only a timeout of its transaction may end a producer.
            error = failure.args[0]
            assert error.txn_requires_abort() or error.code() == KafkaError._FENCED, error
            self.producer = None

    def stop(self):
        super().stop()
        # That aborts whatever the last instance has left open.
        last = Producer(settings(self.cluster, {"transactional.id": "payments"}))
        self.retried(last.init_transactions)

    def check(self, logs):
        first, *others = [list(log.values()) for log in logs["payments"]]
        assert all(it == first for it in others), "a transaction shows in only some partitions"
        assert first == sorted(set(first)), "repeated or reordered"
        assert [it for it in first if it not in self.in_doubt] == self.committed, "lost or aborted"
        stored = committed_offset(self.ledger, "orders")
        assert stored == first[-1], f"the group is at {stored}, not {first[-1]}"
        self.ledger.close()
        return f"{self.successes} committed, {self.aborted} aborted, {len(self.in_doubt)} in doubt"


class GroupConsumer(Client):
    def prepare(self):
        own = {"group.id": "readers", "enable.auto.commit": False, "auto.offset.reset": "earliest"}
        self.consumer = Consumer(settings(self.cluster, own | {"heartbeat.interval.ms": 500}))
        # By topic and partition: what it has seen, where it is, and what it has committed.
        self.seen, self.next, self.committed = {}, {}, {}
        self.consumer.subscribe(["orders", "payments"], on_assign=lambda *_: self.next.clear())

    def step(self):
        messages = self.consumer.consume(1000, 0.1)
        for message in messages:
            assert not message.error(), message.error()
            place, offset = (message.topic(), message.partition()), message.offset()
            floor = max(self.next.get(place, 0), self.committed.get(place, 0))
            assert offset >= floor, f"{place} has gone back from {floor} to {offset}"
            number = self.seen.setdefault(place, {}).setdefault(offset, int(message.value()))
            assert number == int(message.value()), f"two messages at {place} {offset}"
            self.next[place] = offset + 1
        if messages and self.next:
            self.commit()

    def commit(self):
        offsets = [TopicPartition(*place, offset) for place, offset in self.next.items()]
        try:
            done = self.consumer.commit(offsets=offsets, asynchronous=False)
        except KafkaException:
            return
        self.committed |= {(it.topic, it.partition): it.offset for it in done if not it.error}
        self.successes += 1

    def check(self, logs):
        stored = {(topic, queue): logs[topic][queue] for topic in logs for queue in range(QUEUES)}

        def has_all():
            self.step()
            return all(max(self.seen.get(place, [-1])) >= max(log) for place, log in stored.items())

        until(has_all, "the consumer to catch up")
        assert self.seen == stored, "it has missed a message, or seen one that is lost or aborted"
        self.consumer.close()
        return f"{sum(map(len, self.seen.values()))} messages, {self.successes} commits"


class HttpCounter(Client):
    """Raises a count in all its keys, on the condition that each is as it was read."""

    THREADS = 2

    def prepare(self):
        self.acknowledged, self.in_doubt = [], 0

    def request(self, *arguments):
        answer = self.chance.choice(self.cluster.nodes).request(*arguments, timeout=10)
        assert answer.status in (None, 200, 201, 204, 404, 412, 503), answer
        return answer

    def read(self, key):
        """The count and its ETag, or `None` if the node cannot tell."""
        answer = self.request("GET", f"topics/accounts/keys/{key}")
        if answer.status in (200, 404):
            return (int(answer.body), answer.etag) if answer.status == 200 else (0, None)

    def step(self):
        with self.lock:
            count, etags = max(self.acknowledged[-10:], default=0), {}
        for key in self.KEYS:
            if not (found := self.read(key)):
                return
            assert found[0] >= count, f"{key} is {found[0]} after {count} was seen"
            count, etags[key] = found
        answer = self.write(count + 1, etags)
        with self.lock:
            if answer.status in (200, 201, 204):
                self.acknowledged.append(count + 1)
                self.successes += 1
            elif answer.status is None or json.loads(answer.body).get("outcome_unknown"):
                self.in_doubt += 1

    def check(self, _):
        acknowledged = sorted(self.acknowledged)
        assert len(set(acknowledged)) == len(acknowledged), "two writes have met one condition"
        (count,) = {until(lambda key=key: self.read(key), "a look-up")[0] for key in self.KEYS}
        assert acknowledged[-1] <= count <= len(acknowledged) + self.in_doubt, (
            f"the count is {count}"
        )
        return (
            f"{len(acknowledged)} acknowledged, {count - len(acknowledged)} more written in doubt"
        )


class ConditionalWriter(HttpCounter):
    KEYS = ["counter"]

    def write(self, count, etags):
        condition = {"If-Match": etags["counter"]} if etags["counter"] else {"If-None-Match": "*"}
        return self.request("PUT", "topics/accounts/keys/counter", str(count), condition)


class OneShotWriter(HttpCounter):
    # Each falls in another queue.
    KEYS = ["ada", "bob", "cy"]

    def write(self, count, etags):
        writes = [
            {"topic": "accounts", "key": key, "value": str(count)}
            | ({"if_match": etag} if etag else {"if_absent": True})
            for key, etag in etags.items()
        ]
        return self.request("POST", "transactions", {"writes": writes})


CLIENTS = [
    IdempotentProducer,
    TransactionalProducer,
    GroupConsumer,
    ConditionalWriter,
    OneShotWriter,
]
