"""Three nodes of a cluster on loopback."""

import http.client
import json
import os
import random
import signal
import socket
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from confluent_kafka import KafkaError, KafkaException, TopicPartition

from harness import PATIENCE, until

# Each means that a node is down or paused.
NO_ANSWER = (OSError, http.client.HTTPException)


def free_addresses():
    """They are below the ports that the system hands out, so they stay free across a restart."""
    for port in random.SystemRandom().sample(range(10_000, 30_000), 1000):
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        yield f"127.0.0.1:{port}"


def committed_offset(consumer, topic):
    """The group's in partition 0. librdkafka reports a coordinator that has moved, and finds it."""

    def ask():
        try:
            return consumer.committed([TopicPartition(topic, 0)], PATIENCE)
        except KafkaException as failure:
            assert failure.args[0].code() == KafkaError.NOT_COORDINATOR, failure

    return until(ask, "the group's coordinator")[0].offset


class Answer(NamedTuple):
    status: int | None
    body: bytes = b""
    etag: str | None = None

    def lines(self):
        assert self.status == 200, self
        return [json.loads(line) for line in self.body.splitlines()]


class Node:
    def __init__(self, number, folder, addresses):
        self.id, self.process = number, None
        self.peer, self.kafka, self.http = next(addresses), next(addresses), next(addresses)
        self.dir, self.log = Path(folder, f"n{number}"), Path(folder, f"n{number}.log")

    def start(self, peers):
        command = [os.environ["LASTWORD"], "--dir", self.dir, "serve", "--node-id", str(self.id)]
        command += ["--listen", self.kafka, "--http", self.http, "--peers", peers]
        with self.log.open("a") as log:
            self.process = subprocess.Popen(command, stderr=log)

    def request(self, method, path, body=None, headers=None, timeout=PATIENCE):
        """The status is `None` if there was no answer."""
        body = json.dumps(body) if isinstance(body, dict) else body
        connection = http.client.HTTPConnection(self.http, timeout=timeout)
        try:
            connection.request(method, f"/v1/{path}", body, headers or {})
            response = connection.getresponse()
            return Answer(response.status, response.read(), response.getheader("ETag"))
        except NO_ANSWER:
            return Answer(None)
        finally:
            connection.close()

    def status(self):
        """What it says of the cluster, or `None` until it serves."""
        assert self.process.poll() is None, f"node {self.id} has ended:\n{self.log.read_text()}"
        answer = self.request("GET", "cluster")
        return answer.lines()[0] if answer.status == 200 else None

    def stop(self):
        self.process.terminate()
        assert self.process.wait(PATIENCE) == 0, self.log.read_text()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def pause(self):
        self.process.send_signal(signal.SIGSTOP)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)


class Cluster:
    def __init__(self):
        self.folder = tempfile.TemporaryDirectory(prefix="lastword-cluster-")
        addresses = free_addresses()
        self.nodes = [Node(number, self.folder.name, addresses) for number in (1, 2, 3)]
        self.peers = ",".join(f"{node.id}={node.peer}" for node in self.nodes)
        self.address = ",".join(node.kafka for node in self.nodes)

    def node(self, number):
        return self.nodes[number - 1]

    def form(self):
        self.start(*self.nodes)
        self.await_health()
        # Otherwise each new group would wait three seconds for further members.
        self.cli("config", "--set", "group.initial.rebalance.delay.ms=0")

    def start(self, *nodes):
        for node in nodes:
            node.start(self.peers)

    def cli(self, *arguments):
        command = [os.environ["LASTWORD"], "--dir", self.nodes[0].dir, *arguments]
        return subprocess.run(command, check=True, capture_output=True).stdout

    def await_health(self):
        """Waits until each node finds all nodes up, and all queues led and fully replicated."""

        def is_healthy(status):
            if not status or len(status["nodes"]) < len(self.nodes):
                return False
            is_short = status["leaderless"] or status["short_of_replicas"]
            return (
                status["has_majority"] and all(it["up"] for it in status["nodes"]) and not is_short
            )

        until(lambda: all(is_healthy(node.status()) for node in self.nodes), "a healthy cluster")

    def leader(self, topic, queue=0):
        self.await_health()
        queues = self.nodes[0].status()["queues"]
        (found,) = [it for it in queues if (it["topic"], it["queue"]) == (topic, queue)]
        return self.node(found["leader"]) if found["leader"] else self.leader(topic, queue)

    def close(self):
        for node in self.nodes:
            if node.process:
                node.kill()
        self.folder.cleanup()
