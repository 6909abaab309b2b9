"""A server on a free loopback port, and the checks that every client must pass."""

import json
import os
import re
import subprocess
import tempfile
import time
import unittest
import warnings
from pathlib import Path

PATIENCE = 40
CODECS = ["none", "gzip", "snappy", "lz4", "zstd"]


def until(condition, what):
    """Calls `condition` until it gives something true, and returns that."""
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"gave up waiting for {what}")
        time.sleep(0.01)
    return result


class Server:
    def __init__(self):
        self.folder = tempfile.TemporaryDirectory(prefix="lastword-clients-")
        self.log = Path(self.folder.name, "log")
        self.command = [os.environ["LASTWORD"], "--dir", f"{self.folder.name}/store"]
        self.address = "127.0.0.1:0"
        self.process = None
        # Otherwise each new group would wait three seconds for further members.
        self.cli("config", "--set", "group.initial.rebalance.delay.ms=0")

    def cli(self, *arguments):
        """Runs a command on the store, through the server if that is running."""
        return subprocess.run([*self.command, *arguments], check=True, capture_output=True).stdout

    def start(self, *options):
        """Starts it, on the same port as before if it has run."""
        with self.log.open("w") as log:
            command = [*self.command, "serve", "--listen", self.address, *options]
            self.process = subprocess.Popen(command, stderr=log)

        def listening():
            assert self.process.poll() is None, self.log.read_text()
            return re.search(r"listening on (\S+)\n", self.log.read_text())

        self.address = until(listening, "the server to listen")[1]

    def logged(self, text):
        until(lambda: text in self.log.read_text(), f"{text!r} in the log")

    def stop(self):
        self.process.terminate()
        assert self.process.wait(PATIENCE) == 0, self.log.read_text()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def close(self):
        if self.process:
            self.kill()
        self.folder.cleanup()


class Case(unittest.TestCase):
    def setUp(self):
        # kafka-python leaves the sockets to a killed server for the garbage collector.
        warnings.filterwarnings("ignore", "unclosed <socket", ResourceWarning)
        self.server = Server()
        self.addCleanup(self.server.close)


class EveryClient:
    """Needs `produce(topic, pairs)` and `read_to_end(topic, offset)`, for partition 0.

    The second returns (offset, key, value) triples, once the client itself knows that it is at
    the end.
    """

    def test_a_compacted_topic_reads_from_the_beginning_from_a_gap_and_to_its_end(self):
        self.server.cli("topic", "create", "prices", "--set", "delete.retention.ms=0")
        self.server.start("--no-compactor")
        pairs = [(b"gone", b"0"), (b"first", b"1")]
        pairs += [(b"busy", b"%d" % offset) for offset in range(2, 500)]
        pairs += [(b"last", b"500"), (b"tail", b"501"), (b"tail", None), (b"gone", None)]
        self.produce("prices", pairs)
        everything = [(offset, *pair) for offset, pair in enumerate(pairs)]
        self.assertEqual(self.read_to_end("prices", None), everything)

        self.server.stop()
        self.server.cli("compact", "prices")
        self.server.start()
        survivors = [everything[1], everything[499], everything[500]]
        self.assertEqual(self.read_to_end("prices", None), survivors)
        self.assertEqual(self.read_to_end("prices", 250), survivors[1:])
        self.assertEqual(self.read_to_end("prices", 502), [])

        self.produce("prices", [(b"next", b"504")])
        self.assertEqual(self.read_to_end("prices", 501), [(504, b"next", b"504")])


class EveryLibrary(EveryClient):
    """Also needs `create(topic, partitions)`, and `member(topic)` for a consumer in a group."""

    def test_an_idempotent_producer_stores_each_message_once_with_each_codec(self):
        self.server.start()
        for codec in CODECS:
            with self.subTest(codec):
                self.create(codec, 1)
                pairs = [(b"key-%d" % n, b"value %d " % n * 20) for n in range(1000)]
                self.produce(codec, pairs, codec)
                stored = self.read_to_end(codec, None)
                self.assertEqual(stored, [(n, *pair) for n, pair in enumerate(pairs)])

    def test_an_idempotent_producer_repeats_and_loses_nothing_when_the_server_is_killed(self):
        self.server.start()
        self.create("orders", 1)
        pairs = [(b"%d" % n, b"v") for n in range(3000)]

        def interrupted():
            for n, pair in enumerate(pairs):
                if n in (1000, 2000):
                    until(lambda: self.server.cli("consume", "orders", "--max", "1"), "a write")
                    self.server.kill()
                    self.server.start()
                yield pair

        self.produce("orders", interrupted())
        self.assertEqual(
            [(key, value) for _, key, value in self.read_to_end("orders", None)], pairs
        )

    def test_the_command_line_shows_members_and_resets_their_group_once_they_have_left(self):
        self.server.start()
        self.server.cli("topic", "create", "jobs", "--queues", "2", "--set", "routing=manual")
        self.produce("jobs", [(b"k", b"v")])
        member = self.member("jobs")
        until(lambda: member.step() and member.keys, "the message")
        member.commit()
        group = json.loads(self.server.cli("group", "list", "--json"))["group"]

        def describe():
            return json.loads(self.server.cli("group", "describe", group, "--json"))

        (shown,) = describe()["members"]
        self.assertEqual((shown["host"], shown["assignment"]), ("127.0.0.1", {"jobs": [0, 1]}))
        self.assertIn("kafka", shown["client_id"])
        text = self.server.cli("group", "describe", group).decode()
        self.assertRegex(text, rf"{re.escape(shown['client_id'])} +127\.0\.0\.1 +jobs 0")
        reset = ["group", "reset", group, "jobs", "--to", "earliest"]
        with self.assertRaises(subprocess.CalledProcessError) as refused:
            self.server.cli(*reset)
        self.assertIn(b"in use", refused.exception.stderr)

        member.close()
        until(lambda: not describe()["members"], "the member to leave")
        self.server.cli(*reset)
        again = self.member("jobs")
        until(lambda: again.step() and again.keys, "the message again")

    def test_two_consumers_rebalance_commit_and_resume_after_a_kill(self):
        self.server.start()
        self.create("jobs", 4)
        partitions = {0, 1, 2, 3}

        def send(wave):
            keys = {b"%s-%d-%d" % (wave, p, n): p for p in partitions for n in range(10)}
            for partition in partitions:
                own = [(key, b"v") for key in keys if keys[key] == partition]
                self.produce("jobs", own, partition=partition)
            return keys

        def drive(members, condition, what):
            until(lambda: all([member.step() for member in members]) and condition(), what)

        first = self.member("jobs")
        drive([first], lambda: first.assigned() == partitions, "the first assignment")
        second = self.member("jobs")
        both = [first, second]
        drive(both, lambda: [len(m.assigned()) for m in both] == [2, 2], "a rebalance")
        self.assertEqual(first.assigned() | second.assigned(), partitions)

        sent = send(b"before")
        drive(both, lambda: len(first.keys) + len(second.keys) >= len(sent), "the messages")
        for member in both:
            self.assertCountEqual(member.keys, [k for k in sent if sent[k] in member.assigned()])
            member.commit()
            member.keys.clear()
        second.close()
        drive([first], lambda: first.assigned() == partitions, "the leaver's partitions")
        first.close()

        sent = send(b"after")
        self.server.kill()
        self.server.start()
        third = self.member("jobs")
        drive([third], lambda: set(third.keys) >= set(sent), "the messages after the commit")
        self.assertCountEqual(third.keys, sent)

        # A member that outlives the server joins again by itself.
        third.commit()
        third.keys.clear()
        self.server.kill()
        self.server.start()
        sent = send(b"again")
        drive([third], lambda: set(third.keys) >= set(sent), "the messages after the restart")
        self.assertEqual(set(third.keys), set(sent))
