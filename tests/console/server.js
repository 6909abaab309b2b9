// The real binary, serving a temporary store on loopback.

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { existsSync, mkdtempSync, rmSync, statfsSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";

/** Thousands of queues take thousands of syncs, which cost nothing in memory. */
function storeParent() {
  const memory = existsSync("/dev/shm") && statfsSync("/dev/shm");
  return memory && memory.bavail * memory.bsize > 2 ** 30 ? "/dev/shm" : tmpdir();
}

export class Server {
  dir = mkdtempSync(join(storeParent(), "lastword-console-"));
  #process;
  #exit;

  /** Nothing is compacted unless a test asks for it. */
  async start(...flags) {
    const addresses = ["--listen", "127.0.0.1:0", "--http", "127.0.0.1:0"];
    this.#process = spawn(process.env.LASTWORD, [
      "--dir",
      this.dir,
      "--no-compactor",
      "serve",
      ...addresses,
      ...flags,
    ]);
    this.#exit = once(this.#process, "exit");
    const output = [];
    this.url = await new Promise((resolve, reject) => {
      for (const input of [this.#process.stdout, this.#process.stderr]) {
        createInterface({ input }).on("line", (line) => {
          output.push(line);
          const [, url] = line.match(/^console at (\S+)/) ?? [];
          if (url) resolve(url);
        });
      }
      this.#exit.then(
        () => reject(new Error(`the server has ended:\n${output.join("\n")}`)),
        reject,
      );
    });
    return this;
  }

  async stop(signal = "SIGTERM") {
    this.#process.kill(signal);
    await this.#exit;
  }

  async remove() {
    await this.stop("SIGKILL");
    rmSync(this.dir, { recursive: true });
  }

  /** The body of a request under `/v1` that must succeed. */
  async call(method, path, body) {
    const response = await fetch(`${this.url}v1/${path}`, { method, body: JSON.stringify(body) });
    const text = await response.text();
    assert.ok(response.ok, `${method} ${path}: ${text}`);
    return text;
  }

  async topic(name, { queues, set, messages } = {}) {
    await this.call("PUT", `topics/${name}`, { queues, set });
    if (messages) await this.append(name, messages);
  }

  append(topic, messages, queue) {
    return this.call(
      "POST",
      `topics/${topic}/messages${queue === undefined ? "" : `?queue=${queue}`}`,
      messages,
    );
  }

  compact(topic) {
    return this.call("POST", `topics/${topic}/compact`);
  }

  /** Makes a group, and with `reset` gives it offsets. */
  async group(name, reset) {
    const query = `?name=${encodeURIComponent(name)}`;
    await this.call("PUT", `groups/-${query}`);
    if (reset) await this.call("POST", `groups/-/reset${query}`, reset);
  }

  /** How many consumers and watches are being served. */
  async streams() {
    const metrics = await (await fetch(`${this.url}metrics`)).text();
    return Number(metrics.match(/^lastword_http_streams (\d+)/m)[1]);
  }
}
