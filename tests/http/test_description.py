"""The OpenAPI description, against its specification and against the server."""

import os
import subprocess
import sys
from pathlib import Path

import requests
from openapi_spec_validator import validate

from harness import LASTWORD, ServerTest

CHECKS = [
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_headers_conformance",
    "response_schema_conformance",
]
# A single node refuses these, and tests/cluster has them succeed.
NEED_A_CLUSTER = {"cluster_status", "add_node", "remove_node"}


class Description(ServerTest):
    def setUp(self):
        super().setUp()
        self.api = f"http://{self.address}/v1"
        self.description = requests.get(f"{self.api}/openapi.json").json()

    def test_it_is_valid_openapi(self):
        validate(self.description)

    def test_schemathesis_finds_no_server_error_and_no_answer_that_is_not_described(self):
        # It adds and removes users, so it needs one of its own.
        admin = "fuzzer"
        add = [LASTWORD, "--dir=store", "user", "add", admin, "--admin"]
        subprocess.run(add, cwd=self.directory, input=admin.encode(), check=True)
        command = [Path(sys.executable).with_name("schemathesis"), "run"]
        options = {
            "auth": f"{admin}:{admin}",
            "checks": ",".join(CHECKS),
            "phases": "examples,coverage,fuzzing",
            "seed": os.environ.get("SEED", 1),
            "max-examples": os.environ.get("EXAMPLES", 20),
            "generation-database": "none",
            "generation-with-security-parameters": "false",
            "request-timeout": 60,
            "suppress-health-check": "all",
        }
        hooks = Path(__file__).with_name("hooks.py")
        done = subprocess.run(
            [*command, f"{self.api}/openapi.json", *(f"--{k}={v}" for k, v in options.items())],
            cwd=self.directory,
            env={**os.environ, "API": self.api, "ADMIN": admin, "SCHEMATHESIS_HOOKS": str(hooks)},
        )
        self.assertEqual(done.returncode, 0)

        # A run that gets only refusals would prove little.
        paths = self.description["paths"].values()
        operations = {it["operationId"] for path in paths for it in path.values()}
        succeeded = set((self.directory / "succeeded").read_text().split())
        self.assertEqual(operations - succeeded, NEED_A_CLUSTER)
