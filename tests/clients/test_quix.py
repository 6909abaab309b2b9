"""Quix Streams, a stream processor that makes its own topics and keeps its state in one."""

import json
import os
import shutil
import subprocess
from pathlib import Path

from confluent_kafka import Producer

from harness import PATIENCE, Case

USERS = [f"user-{n}" for n in range(50)]


class Quix(Case):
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
