"""kcat, which in Debian is built on an old librdkafka."""

import json
import subprocess
from pathlib import Path

from harness import CODECS, PATIENCE, Case, EveryClient


def encode(text):
    return None if text is None else text.encode()


class Kcat(Case, EveryClient):
    def kcat(self, *arguments, input=None, check=True):
        command = ["kcat", "-b", self.server.address, "-X", "fetch.wait.max.ms=50", *arguments]
        done = subprocess.run(command, input=input, capture_output=True, timeout=PATIENCE)
        if check:
            self.assertEqual(done.returncode, 0, done.stderr.decode())
        return done

    def produce(self, topic, pairs, *options, check=True):
        lines = b"".join(b"%s:%s\n" % (key, value or b"") for key, value in pairs)
        return self.kcat("-P", "-t", topic, "-K:", "-Z", *options, input=lines, check=check)

    def read_to_end(self, topic, offset):
        start = "beginning" if offset is None else str(offset)
        lines = self.kcat("-C", "-t", topic, "-o", start, "-e", "-J").stdout.splitlines()
        messages = [json.loads(line) for line in lines]
        return [(m["offset"], encode(m["key"]), encode(m["payload"])) for m in messages]

    def test_each_codec_is_really_used(self):
        self.server.start()
        pairs = [(b"%d" % n, b"the same words " * 10) for n in range(200)]
        for codec in CODECS[1:]:
            with self.subTest(codec):
                log = self.produce(
                    codec, pairs, "-X", f"compression.codec={codec}", "-d", "msg"
                ).stderr
                self.assertRegex(log.decode(), rf"Produce MessageSet with .*{codec}\)")
                self.assertEqual([pair[1:] for pair in self.read_to_end(codec, None)], pairs)

    def test_its_json_is_produced_again_with_nothing_lost(self):
        messages = [
            {
                "key": "text",
                "value": 'é 键 "q" \\ \n\0\x1b',
                "headers": [["h", "1"], ["h", None], ["e", ""]],
            },
            {"key": "gone", "value": None},
            {"key": "", "value": ""},
            {"key": None, "value": '{"a":1}'},
            {
                "key_base64": "/wA=",
                "value_base64": "gP7DqQ==",
                "headers": [["b", {"base64": "/2EA"}]],
            },
        ]
        file = Path(self.server.folder.name, "messages.json")
        file.write_text(json.dumps(messages))
        for topic in ("original", "copy"):
            self.server.cli("topic", "create", topic, "--set", "cleanup.policy=delete")
        self.server.cli("produce", "original", file)
        self.server.start()
        file.write_bytes(self.kcat("-C", "-t", "original", "-e", "-J").stdout)
        self.server.stop()

        self.server.cli("produce", "copy", file)
        copy = self.server.cli("consume", "copy")
        self.assertEqual(len(copy.splitlines()), len(messages))
        self.assertEqual(copy, self.server.cli("consume", "original"))

    def test_its_input_is_one_transaction(self):
        self.server.start()
        for key in (b"first", b"second"):
            done = self.produce("orders", [(key, b"v")], "-X", "transactional.id=kcat")
            self.assertIn(b"successfully committed", done.stderr)
        expected = [(0, b"first", b"v"), (2, b"second", b"v")]
        self.assertEqual(self.read_to_end("orders", None), expected)

    def test_a_group_resumes_where_it_stopped(self):
        self.server.start()
        for value in (b"one", b"two"):
            self.produce("jobs", [(value, value)])
            read = self.kcat("-G", "g1", "-X", "auto.offset.reset=earliest", "-e", "jobs")
            self.assertEqual(read.stdout, value + b"\n")

    def test_a_key_routed_topic_needs_the_murmur2_partitioner(self):
        self.server.cli("topic", "create", "keyed", "--queues", "4")
        self.server.start()
        pairs = [(b"key-%d" % n, b"v") for n in range(100)]
        self.assertNotEqual(self.produce("keyed", pairs, check=False).returncode, 0)
        self.server.logged("murmur2")

        self.produce("keyed", pairs, "-X", "partitioner=murmur2_random")
        self.assertEqual({pair[1:] for pair in self.read_to_end("keyed", None)}, set(pairs))
