"""Each client over TLS with SCRAM, on a server that is set up as docs/security.md says."""

import logging
import os
import re
import signal
import socket
import subprocess
import tempfile
import unittest
from pathlib import Path

from confluent_kafka import Consumer, KafkaError, KafkaException, Producer
from kafka import KafkaConsumer, KafkaProducer
from kafka.errors import TopicAuthorizationFailedError

from harness import PATIENCE, until

logging.getLogger("kafka").setLevel(logging.CRITICAL)

MECHANISMS = ["SCRAM-SHA-256", "SCRAM-SHA-512", "PLAIN"]
PASSWORDS = {"ann": "an admin's", "billing": "pässword, =2C"}

# These answer the questions for passwords. `exec` makes the server the process that is started.
PRELUDE = """
set -euo pipefail
lastword() {
    case "$*" in
        serve*) exec "$LASTWORD" "$@" ;;
        *"user add ann"*) printenv LASTWORD_PASSWORD | "$LASTWORD" "$@" ;;
        *"user add billing"*) printenv BILLING | "$LASTWORD" "$@" ;;
        *) "$LASTWORD" "$@" ;;
    esac
}
curl() { command curl -q -fsS "${@/#billing/billing:$BILLING}"; }
"""


def free_ports():
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        return a.getsockname()[1], b.getsockname()[1]


class Secured(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory(prefix="lastword-security-")
        self.addCleanup(folder.cleanup)
        self.folder, (kafka, http) = Path(folder.name), free_ports()
        self.address, self.certificate = f"localhost:{kafka}", str(self.folder / "cert.pem")
        page = (Path(__file__).parents[2] / "docs/security.md").read_text()
        own = {"0.0.0.0": "127.0.0.1", "db.example": "localhost", "9092": kafka, "8443": http}
        page = re.sub("|".join(map(re.escape, own)), lambda found: str(own[found[0]]), page)
        start, grant = re.findall(r"```sh\n(.*?)```", page, re.S)

        self.log = self.folder / "log"
        with self.log.open("w") as log:
            self.server = subprocess.Popen(**self.shell(start.removesuffix("&\n")), stderr=log)
        self.addCleanup(self.server.wait)
        self.addCleanup(self.server.kill)
        self.logged("listening on")
        subprocess.run(**self.shell(grant), check=True, stdout=subprocess.DEVNULL)

    def shell(self, script):
        secrets = {"LASTWORD_PASSWORD": PASSWORDS["ann"], "BILLING": PASSWORDS["billing"]}
        env = os.environ | secrets | {"LASTWORD_DIR": "store"}
        return {"args": ["bash", "-c", PRELUDE + script], "cwd": self.folder, "env": env}

    def cli(self, line):
        subprocess.run(**self.shell(f"lastword {line}"), check=True)

    def logged(self, text):
        def has_it():
            assert self.server.poll() is None, self.log.read_text()
            return text in self.log.read_text()

        until(has_it, f"{text!r} in the log")

    def librdkafka(self, mechanism="SCRAM-SHA-512", password=PASSWORDS["billing"]):
        return {
            "bootstrap.servers": self.address,
            "broker.address.family": "v4",
            "security.protocol": "SASL_SSL",
            "ssl.ca.location": self.certificate,
            "sasl.mechanism": mechanism,
            "sasl.username": "billing",
            "sasl.password": password,
        }

    def kcat(self, settings, *arguments, input=None):
        options = [it for pair in settings.items() for it in ("-X", "=".join(pair))]
        command = ["kcat", *options, "-X", "fetch.wait.max.ms=50", *arguments]
        return subprocess.run(command, input=input, capture_output=True, timeout=PATIENCE)

    def test_kcat(self):
        for mechanism in MECHANISMS:
            line = f"{mechanism}:v\n".encode()
            done = self.kcat(self.librdkafka(mechanism), "-P", "-t", "invoices", "-K:", input=line)
            self.assertEqual(done.returncode, 0, done.stderr)
        group = ["-G", "billing-1", "-o", "beginning", "-e", "-f", "%k\n", "invoices"]
        self.cli("config --set group.initial.rebalance.delay.ms=0 >/dev/null")
        read = self.kcat(self.librdkafka(), *group)
        self.assertEqual(read.stdout.decode().split(), ["1001", *MECHANISMS], read.stderr)

        self.cli("topic create salaries")
        self.assertNotIn(b"salaries", self.kcat(self.librdkafka(), "-L").stdout)
        denied = self.kcat(self.librdkafka(), "-C", "-t", "salaries", "-e")
        self.assertIn(b"Topic authorization failed", denied.stderr)
        wrong = self.kcat(self.librdkafka(password="wrong"), "-L", "-m", "1")
        self.assertIn(b"the user or the password is wrong", wrong.stderr)

    def confluent(self, kind, more, mechanism="SCRAM-SHA-512"):
        client = kind(self.librdkafka(mechanism) | {"log_level": 2} | more)
        if kind is Consumer:
            self.addCleanup(client.close)
        return client

    def test_confluent_kafka_processes_exactly_once_with_the_permissions_that_the_page_names(self):
        self.cli("config --set group.initial.rebalance.delay.ms=0 >/dev/null")
        with self.assertRaises(KafkaException) as refused:
            self.confluent(Producer, {"transactional.id": "billing"}).init_transactions(PATIENCE)
        code = KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED
        self.assertEqual(refused.exception.args[0].code(), code)

        self.cli("acl add billing write --transactional-id billing")
        own = {"auto.offset.reset": "earliest", "enable.auto.commit": False}
        for count, protocol in enumerate(["classic", "consumer"]):
            mechanism = MECHANISMS[count]
            group = {"group.id": f"billing-{protocol}", "group.protocol": protocol}
            consumer = self.confluent(Consumer, own | group, mechanism)
            producer = self.confluent(Producer, {"transactional.id": "billing"}, mechanism)
            consumer.subscribe(["invoices"])
            messages = consumer.consume(count + 1, PATIENCE)
            self.assertEqual([it.value() for it in messages], [b"paid", b"sent"][: count + 1])

            producer.init_transactions(PATIENCE)
            producer.begin_transaction()
            producer.produce("invoices", "sent", "1001")
            positions = consumer.position(consumer.assignment())
            producer.send_offsets_to_transaction(positions, consumer.consumer_group_metadata())
            producer.commit_transaction(PATIENCE)
            self.assertEqual(consumer.committed(positions, PATIENCE)[0].offset, positions[0].offset)

    def test_confluent_kafka_outlasts_a_new_certificate_and_is_shut_out_with_its_user(self):
        errors, reports = [], []
        own = {"enable.idempotence": True, "error_cb": errors.append}
        producer = self.confluent(Producer, own)

        def send():
            producer.produce("invoices", "v", "k", on_delivery=lambda it, _: reports.append(it))
            self.assertEqual(producer.flush(PATIENCE), 0)

        send()
        self.server.send_signal(signal.SIGHUP)
        self.logged("read the certificate again")
        send()
        self.assertEqual((errors, reports), ([], [None, None]))

        self.cli("user remove billing")
        producer.produce("invoices", "v", "k", on_delivery=lambda it, _: reports.append(it))

        def is_refused():
            producer.poll(0.05)
            return any(it.code() == KafkaError._AUTHENTICATION for it in errors) or reports[2:]

        until(is_refused, "a refusal")
        self.assertNotIn(None, reports[2:])
        producer.purge()

    def kafka_python(self, kind, mechanism, **more):
        client = kind(
            bootstrap_servers=self.address,
            security_protocol="SASL_SSL",
            ssl_cafile=self.certificate,
            sasl_mechanism=mechanism,
            sasl_plain_username="billing",
            sasl_plain_password=PASSWORDS["billing"],
            **more,
        )
        self.addCleanup(client.close)
        return client

    def test_kafka_python(self):
        for mechanism in MECHANISMS:
            producer = self.kafka_python(KafkaProducer, mechanism, enable_idempotence=True)
            producer.send("invoices", b"v", mechanism.encode()).get(PATIENCE)
        with self.assertRaises(TopicAuthorizationFailedError):
            producer.send("salaries", b"v", b"k").get(PATIENCE)

        own = {"group_id": "billing-1", "auto_offset_reset": "earliest", "fetch_max_wait_ms": 50}
        consumer, keys = self.kafka_python(KafkaConsumer, "SCRAM-SHA-256", **own), []
        consumer.subscribe(["invoices"])

        def has_all():
            keys.extend(it.key.decode() for batch in consumer.poll(50).values() for it in batch)
            return len(keys) > len(MECHANISMS)

        until(has_all, "the messages")
        consumer.commit()
        self.assertEqual(keys, ["1001", *MECHANISMS])
