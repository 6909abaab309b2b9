"""Quix Streams, a stream processor that makes its own topics and keeps its state in one."""

import json
import os
import shutil
import subprocess
from collections import defaultdict
from pathlib import Path

from confluent_kafka import OFFSET_BEGINNING, Producer, TopicPartition

from harness import PATIENCE, until
from test_confluent import ConfluentCase

USERS = [f"user-{n}" for n in range(50)]
UNCOMMITTED = {"isolation.level": "read_uncommitted"}


class Processor:
    """`quix_exactly_once.py`, under a supervisor that starts it again whenever it has ended."""

    def __init__(self, server):
        self.state, self.log = Path(server.folder.name, "state"), Path(server.folder.name, "quix")
        self.command = [os.environ["QUIX_PYTHON"], "quix_exactly_once.py", server.address]
        self.process = None

    def keep_running(self):
        if not self.process or self.process.poll() is not None:
            with self.log.open("a") as log:
                self.process = subprocess.Popen([*self.command, self.state], stderr=log)

    def kill(self):
        self.process.kill()
        self.process.wait()


class Quix(ConfluentCase):
    def click(self, times):
        """Sends this many events for each user, and returns how many that makes."""
        producer = Producer({"bootstrap.servers": self.server.address})
        for user in USERS * times:
            producer.produce("clicks", json.dumps({"user": user}), user)
        self.assertEqual(producer.flush(PATIENCE), 0)
        return len(USERS) * times

    def count(self, state, events):
        command = [os.environ["QUIX_PYTHON"], "quix_count.py", self.server.address]
        done = subprocess.run(
            [*command, state, str(events)], capture_output=True, text=True, timeout=3 * PATIENCE
        )
        self.assertEqual(done.returncode, 0, done.stderr)
        return json.loads(done.stdout.splitlines()[-1])

    def test_a_count_is_right_after_its_state_directory_is_wiped(self):
        state = Path(self.server.folder.name, "state")
        self.server.start()
        self.assertEqual(self.count(state, self.click(20)), dict.fromkeys(USERS, 20))

        shutil.rmtree(state)
        self.assertEqual(self.count(state, self.click(40)), dict.fromkeys(USERS, 60))

        # The counts must also be right after the unread events and the changelog are compacted.
        events = self.click(20)
        self.server.stop()
        topics = self.server.cli("topic", "list").decode().split()
        (changelog,) = [topic for topic in topics if topic.startswith("changelog__")]
        for topic in topics:
            self.server.cli("compact", topic)
        self.assertEqual(len(self.server.cli("consume", changelog).splitlines()), len(USERS))
        self.server.start()
        shutil.rmtree(state)
        self.assertEqual(self.count(state, events), dict.fromkeys(USERS, 80))

    def test_an_exactly_once_count_is_exact_although_server_and_processor_are_killed(self):
        self.server.start()
        self.create("clicks", 2)
        self.create("counts", 1)
        processor = Processor(self.server)
        processor.keep_running()
        self.addCleanup(processor.kill)
        outputs = {"read_committed": [], "read_uncommitted": []}
        readers = {level: self.consumer({"isolation.level": level}) for level in outputs}
        for reader in readers.values():
            reader.assign([TopicPartition("counts", 0, OFFSET_BEGINNING)])
        committed, written = outputs.values()

        def run_until(condition, what):
            def step():
                processor.keep_running()
                for level, reader in readers.items():
                    outputs[level] += [json.loads(it.value()) for it in reader.consume(1000, 0.01)]
                return condition()

            try:
                until(step, what)
            except AssertionError as error:
                raise AssertionError(f"{error}:\n{processor.log.read_text()[-4000:]}") from None

        def kill_server():
            self.server.kill()
            self.server.start()

        def kill_processor_and_its_state():
            processor.kill()
            shutil.rmtree(processor.state)

        kills = [processor.kill, kill_server, kill_processor_and_its_state, kill_server]
        events = 0
        for kill in [*kills, processor.kill, kill_server]:
            # Each kill comes while there is work, and after some of it has been committed.
            goal = events + len(USERS)
            events += self.click(10)
            run_until(lambda goal=goal: len(committed) >= goal, "a commit")
            seen = len(written)
            events += self.click(4)
            run_until(lambda seen=seen: len(written) > seen, "more output")
            kill()

        def is_drained():
            partitions = [TopicPartition("clicks", partition) for partition in (0, 1)]
            return sum(it.offset for it in group.committed(partitions, PATIENCE)) == events

        group = self.consumer({"group.id": "counter"} | UNCOMMITTED)
        run_until(lambda: len(committed) >= events and is_drained(), "the last commit")
        counts = defaultdict(list)
        for message in self.messages("counts", None):
            output = json.loads(message.value())
            counts[output["user"]].append(output["count"])
        self.assertEqual(counts, dict.fromkeys(USERS, [*range(1, events // len(USERS) + 1)]))
        self.assertGreater(len(self.messages("counts", None, UNCOMMITTED)), events)
