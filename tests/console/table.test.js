// Topics, the table, and one key.

import assert from "node:assert/strict";
import { test } from "node:test";
import { base64, open, server, times } from "./harness.js";
import { Server } from "./server.js";

const user = (index) => `user/${String(index).padStart(3, "0")}`;
const users = (start, end) => times(end - start, (index) => user(start + index));
const rowsOf = (keys) => keys.map((key) => ({ key, value: `of ${key}` }));

await server.topic("users", { queues: 3, messages: rowsOf(["admin", ...users(0, 120), "zed"]) });
await server.append("users", [{ key: "zed", value: null }]);
await server.topic("events", { set: { "cleanup.policy": "delete", "retention.ms": "36h" } });

test("an empty store says how to begin, and a server that is gone says so", async (t) => {
  const own = await new Server().start();
  t.after(() => own.remove());
  const tab = await open(t, "", { url: own.url });
  assert.match(await tab.text(), /no topics yet.*lastword topic create/);
  await tab.follow("Groups");
  assert.match(await tab.text(), /no groups yet/);
  await own.stop();
  await tab.submit("Refresh");
  assert.equal(await tab.text("[role=alert]"), "the server cannot be reached");
});

test("topics are listed with their stored messages, and are filtered and sorted", async (t) => {
  const tab = await open(t, "topics");
  assert.deepEqual(await tab.column("Topic"), ["events", "users"]);
  assert.deepEqual(await tab.column("Health"), ["no known error", "no known error"]);
  await tab.follow("Stored messages");
  assert.deepEqual(await tab.column("Stored messages"), ["123", "0"]);
  await tab.field("Filter").fill("EVE");
  assert.deepEqual(await tab.column("Topic"), ["events"]);
  await tab.follow("events");
  assert.equal(await tab.text(".tabs [aria-current]"), "Messages");
  await tab.back();
  assert.deepEqual(await tab.column("Topic"), ["events"]);
});

test("a prefix is paged both ways, and Back returns to the page before", async (t) => {
  const tab = await open(t, "topics/users");
  await tab.field("Key").fill("user/");
  await tab.submit("Search prefix");
  assert.deepEqual(await tab.column("Key"), users(0, 50));
  assert.equal(await tab.link("Previous").count(), 0);
  await tab.follow("Next");
  await tab.follow("Next");
  assert.deepEqual(await tab.column("Key"), users(100, 120));
  assert.equal(await tab.link("Next").count(), 0);
  await tab.follow("Previous");
  assert.deepEqual(await tab.column("Key"), users(50, 100));
  await tab.follow("Last");
  assert.deepEqual(await tab.column("Key"), users(70, 120));
  await tab.back();
  assert.deepEqual(await tab.column("Key"), users(50, 100));
  await tab.goto("topics/users/table?prefix=zed");
  assert.match(await tab.text(), /No live key has this prefix/);
});

test("under manual routing no row is lost where a key's queues meet a page's end", async (t) => {
  await server.topic("manual", { queues: 3, set: { routing: "manual" } });
  for (const queue of [0, 1, 2]) {
    await server.append(
      "manual",
      users(0, 30).map((key) => ({ key, value: `in ${queue}` })),
      queue,
    );
  }
  const tab = await open(t, "topics/manual");
  const all = users(0, 30).flatMap((key) => [key, key, key]);
  const first = await tab.column("Key");
  await tab.follow("Next");
  assert.deepEqual([...first, ...(await tab.column("Key"))], all);
  await tab.follow("Previous");
  assert.deepEqual(await tab.column("Key"), first);

  const [queue] = await tab.column("Queue");
  await tab.follow(user(0));
  assert.equal(await tab.card("Value").locator("pre").textContent(), `in ${queue}`);
  await tab.submit("Exact key");
  assert.match(await tab.text("[role=alert]"), /the key is in queues/);
  await tab.field("Queue").fill("1");
  await tab.submit("Look there");
  assert.equal(await tab.card("Value").locator("pre").textContent(), "in 1");
});

test("a key shows its latest message, with JSON indented and otherwise unchanged", async (t) => {
  const value = '{"id":18446744073709551615,"n":1.50,"n":[1e400,{}],"s" : "a\\":{,\\u0041"}';
  const headers = [
    ["trace", "abc"],
    ["none", null],
    ["blank", ""],
    ["raw", { base64: "/wA=" }],
  ];
  const latest = { key: "k", value, headers, tag: "eu", timestamp: 86_400_001, expires: 4e12 };
  await server.topic("json", {
    messages: [{ key: "k", value: "old" }, { key: "k", value: null }, latest],
  });
  const tab = await open(t, "topics/json");
  await tab.field("Key").fill("k");
  await tab.submit("Exact key");
  const shown = tab.card("Value").locator("pre");
  const lines = [
    "{",
    '  "id": 18446744073709551615,',
    '  "n": 1.50,',
    '  "n": [',
    "    1e400,",
    "    {}",
    "  ],",
    '  "s": "a\\":{,\\u0041"',
    "}",
  ];
  assert.equal(await shown.textContent(), lines.join("\n"));
  await tab.card("Value").getByRole("button", { name: "Text" }).click();
  assert.equal(await shown.textContent(), value);
  const facts = await tab.facts();
  assert.deepEqual(
    [facts.Offset, facts.Tag, facts["Time (UTC)"], facts["Expires (UTC)"]],
    ["2", "eu", "1970-01-02 00:00:00.001", "2096-10-02 07:06:40.000"],
  );
  assert.deepEqual(await tab.column("Value", tab.card("Headers")), [
    "abc",
    "null",
    "empty",
    "hexff 00",
  ]);
  assert.deepEqual(await tab.column("Value", tab.card("History")), [value, "tombstone", "old"]);
  await tab.step(() => tab.card("History").getByRole("link", { name: "0" }).click());
  assert.equal(await shown.textContent(), "old");
});

test("a long history is shown a part at a time", async (t) => {
  await server.topic("counter", { messages: times(60, (n) => ({ key: "n", value: `${n}` })) });
  const tab = await open(t, "topics/counter/key?key=n");
  assert.deepEqual(
    await tab.column("Value"),
    times(50, (n) => `${59 - n}`),
  );
  await tab.follow("Show older ones");
  assert.deepEqual(
    await tab.column("Value"),
    times(60, (n) => `${59 - n}`),
  );
});

test("a deleted key, an unknown one and an empty one are told apart", async (t) => {
  const tab = await open(t, "topics/users/key?key=zed");
  assert.match(await tab.text(".notice"), /no value.*tombstone/);
  assert.deepEqual(await tab.column("Value"), ["tombstone", "of zed"]);
  await tab.goto("topics/users/key?key=nobody");
  assert.match(await tab.text(), /No message has this key/);
  await server.topic("blank", { messages: [{ key: "", value: "" }] });
  await tab.goto("topics/blank");
  await tab.follow("empty");
  assert.equal(await tab.card("Value").locator(".absent").textContent(), "empty");
});

test("binary keys are shown and typed as hex, and every byte survives a link", async (t) => {
  const everyByte = times(256, (byte) => 255 - byte);
  const keys = [[0, 1], [0xff, 0x2b, 0x26], everyByte];
  await server.topic("binary", {
    messages: keys.map((key, n) => ({ key_base64: base64(key), value_base64: base64([0xfe, n]) })),
  });
  const tab = await open(t, "topics/binary");
  await tab.field("Hex").check();
  await tab.field("Key").fill("f");
  await tab.button("Search prefix").click();
  assert.match(
    await tab.field("Key").evaluate((it) => it.validationMessage),
    /pairs of hex digits/,
  );
  await tab.field("Key").fill("0xFF");
  await tab.submit("Search prefix");
  assert.deepEqual(await tab.column("Value"), ["hexfe 01", "hexfe 02"]);
  await tab.step(() => tab.page.locator("td.key a").last().click());
  assert.equal(await tab.card("Value").locator("pre").textContent(), "fe 02 ");
  await tab.field("Key").fill("00 01");
  await tab.submit("Exact key");
  assert.equal(await tab.card("Value").locator("pre").textContent(), "fe 00 ");
});

test("keys of 64 KiB are clamped, paged by, and opened whole", async (t) => {
  const long = (index) => `${"é".repeat(32_764)}${user(index)}`;
  await server.topic("long", { messages: times(52, (n) => ({ key: long(n), value: `${n}` })) });
  const tab = await open(t, "topics/long");
  assert.equal((await tab.column("Key"))[0], `${"é".repeat(100)}…64 KiB`);
  await tab.follow("Next");
  assert.deepEqual(await tab.column("Value"), ["50", "51"]);
  await tab.step(() => tab.page.locator("td.key a").last().click());
  const key = tab.card("Key");
  assert.equal((await key.locator("pre").textContent()).length, 256);
  await tab.button("Show more").click();
  await tab.button("Show more").click();
  assert.equal(await key.locator("pre").textContent(), long(51));
  assert.equal(await tab.button("Show more").count(), 0);
});

test("a value of several megabytes is drawn a part at a time", async (t) => {
  const value = `x${"🙂".repeat(1_500_000)}`;
  await server.topic("large", {
    set: { "max.message.bytes": "8MiB" },
    messages: [{ key: "k", value }],
  });
  const tab = await open(t, "topics/large/key?key=k");
  assert.match(await tab.card("Value").textContent(), /5\.7 MiB \(6,000,001 bytes\)/);
  const shown = () => tab.card("Value").locator("pre").textContent();
  const first = await shown();
  await tab.button("Show more").click();
  const second = await shown();
  assert.ok(first.length < 5000 && second.length > first.length && second.length < 100_000);
  assert.ok(value.startsWith(second) && second.isWellFormed());
});

test("settings are shown with their units, and those that were set are marked", async (t) => {
  const tab = await open(t, "topics/events/settings");
  const value = (name) =>
    tab.column("Value", tab.page.locator("tr", { has: tab.page.getByText(name, { exact: true }) }));
  assert.deepEqual(await value("retention.ms"), ["1296000001 d 12 hset"]);
  assert.deepEqual(await value("segment.bytes"), ["6710886464 MiB"]);
});

test("a slow table does not keep the other tabs from being reached", async (t) => {
  const tab = await open(t, "topics");
  await tab.page.route("**/keys", () => {});
  await tab.link("users").click();
  await tab.page.getByText("Reading…").waitFor();
  await tab.follow("Settings");
  assert.match(await tab.text(), /cleanup\.policy/);
});

test("a bad address shows the server's reason, or the console's", async (t) => {
  const tab = await open(t, "topics/missing");
  const { detail } = await (await fetch(`${server.url}v1/topics/missing`)).json();
  assert.equal(await tab.text("[role=alert]"), detail);
  for (const address of ["nowhere", "topics/users/constructor"]) {
    await tab.goto(address);
    assert.equal(await tab.text("[role=alert]"), "there is no such page");
  }
  await tab.goto("topics/%2e%2e/table");
  assert.equal(await tab.text("[role=alert]"), "no topic can have that name");
});
