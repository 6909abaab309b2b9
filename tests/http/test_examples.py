"""Runs the curl commands of the README and of docs/http.md, as they are written there."""

import json
import re
import subprocess
from pathlib import Path

from harness import LASTWORD, ServerTest

ROOT = Path(__file__).parents[2]
ADDRESS = "127.0.0.1:8080"
SERVE = f"lastword serve --http {ADDRESS} &\n"

# curl also notes each status, and a line end keeps the outputs apart.
PRELUDE = """
set -euo pipefail
lastword() { "$LASTWORD" "$@"; }
curl() {
    command curl -q -sS --max-time 60 -D head "$@"
    grep ^HTTP head | tail -n 1 | cut -d ' ' -f 2 >>statuses
    echo >&2
}
"""


class Examples(ServerTest):
    def script(self, page):
        """The page's shell blocks, for the server that is already running."""
        script = "".join(re.findall(r"```sh\n(.*?)```", page, re.S))
        self.assertTrue(script.startswith(SERVE), script)
        return script.removeprefix(SERVE).replace(ADDRESS, self.address)

    def run_script(self, script):
        """Each curl must succeed, or get the status that starts its comment."""
        done = subprocess.run(
            ["bash", "-c", f"LASTWORD='{LASTWORD}'\n{PRELUDE}{script}"],
            cwd=self.directory,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.assertEqual(done.returncode, 0, done.stdout)
        commands = [line for line in script.splitlines() if line.startswith("curl ")]
        statuses = (self.directory / "statuses").read_text().split()
        for command, status in zip(commands, statuses, strict=True):
            stated = re.search(r" # (\d{3})\b", command)
            self.assertIn(status, [stated[1]] if stated else ["200", "201"], command)
        return done.stdout.splitlines()

    def test_the_readme_puts_puts_on_a_condition_and_watches(self):
        section = (ROOT / "README.md").read_text().split("## Over HTTP")[1].split("\n## ")[0]
        variable, *commands, watch = self.script(section).splitlines()
        printed = self.run_script("\n".join([variable, *commands]))
        self.assertIn("alpha", printed)
        self.assertTrue(any("condition_failed" in line for line in printed), printed)

        with subprocess.Popen(
            ["bash", "-c", f"{variable}\nexec {watch}"],
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        ) as watcher:
            try:
                data = (json.loads(line[6:]) for line in watcher.stdout if line[:6] == "data: ")
                self.assertEqual([next(data)["value"], next(data)], ["beta", {}])
                (self.directory / "statuses").unlink()
                self.run_script(f"{variable}\ncurl -X PUT $topic/keys/db/port -d 5432")
                self.assertEqual(next(data)["value"], "5432")
            finally:
                watcher.kill()

    def test_the_reference_runs_from_top_to_bottom(self):
        printed = self.run_script(self.script((ROOT / "docs/http.md").read_text()))
        events = [line[7:] for line in printed if line.startswith("event: ")]
        self.assertEqual(events, ["put", "caught-up", "removed", "caught-up"])
        self.assertIn("alpha", printed)
        self.assertEqual(printed[-1], "delta")
