"""A server on free loopback ports, in a directory of its own."""

import os
import re
import subprocess
import tempfile
import threading
import unittest
from pathlib import Path

LASTWORD = os.environ["LASTWORD"]


class ServerTest(unittest.TestCase):
    def setUp(self):
        directory = tempfile.TemporaryDirectory()
        self.addCleanup(directory.cleanup)
        self.directory = Path(directory.name)
        self.server = subprocess.Popen(
            [LASTWORD, "--dir=store", "serve", "--listen=127.0.0.1:0", "--http=127.0.0.1:0"],
            cwd=self.directory,
            stderr=subprocess.PIPE,
            text=True,
        )
        self.addCleanup(self.server.stderr.close)
        self.addCleanup(self.server.kill)
        self.log = []
        while not (found := re.search(r"console at http://([^/]+)/", "".join(self.log))):
            self.log.append(self.server.stderr.readline())
            self.assertTrue(self.log[-1], self.log)
        self.address = found[1]
        self.drain = threading.Thread(target=self.log.extend, args=[self.server.stderr])
        self.drain.start()

    def tearDown(self):
        self.server.terminate()
        self.assertEqual(self.server.wait(60), 0)
        self.drain.join()
        self.assertEqual([line for line in self.log if "panicked" in line], [])
