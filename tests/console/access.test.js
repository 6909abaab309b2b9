// The console by keyboard, in a narrow window, in the dark and behind a proxy.

import assert from "node:assert/strict";
import { test } from "node:test";
import { base64, eventually, open, server, times } from "./harness.js";
import { prefixProxy } from "./sites.js";

const keys = times(120, (n) => `user/${String(n).padStart(3, "0")}`);
await server.topic("users", { messages: keys.map((key) => ({ key, value: `of ${key}` })) });

/** Presses Tab until the focus is on what has this text, and checks that it can be seen. */
async function tabTo(tab, text, key = "Tab") {
  for (let presses = 0; (await tab.focused()) !== text; presses++) {
    assert.ok(presses < 100, `Tab does not reach ${text}`);
    await tab.page.keyboard.press(key);
  }
  const isSeen = () => {
    const focused = document.activeElement;
    const { x, y, height } = focused.getBoundingClientRect();
    const isOnTop = focused.contains(document.elementFromPoint(x + 4, y + height / 2));
    return isOnTop && getComputedStyle(focused).outlineStyle === "solid";
  };
  assert.ok(await tab.page.evaluate(isSeen), `the focus on ${text} cannot be seen`);
}

test("the keyboard alone finds a key, and Back returns the focus to its link", async (t) => {
  const tab = await open(t, "");
  const { keyboard } = tab.page;
  await keyboard.type("/use");
  await keyboard.press("Enter");
  await tab.press("Enter");
  assert.equal(await tab.focused(), "users");
  assert.equal(await tab.page.title(), "users · lastword");

  await keyboard.type("/user/");
  await tab.press("Enter");
  assert.equal(await tab.field("Key").inputValue(), "user/");
  await tabTo(tab, "Next");
  await tab.press("Enter");
  assert.equal(await tab.focused(), "Next");
  await tabTo(tab, "user/080");
  await tab.press("Enter");
  assert.equal(await tab.card("Value").locator("pre").textContent(), "of user/080");
  await tab.back();
  assert.equal(await tab.focused(), "user/080");
  await tabTo(tab, "user/080");
  await tabTo(tab, "user/055", "Shift+Tab");
});

test("the keyboard alone reaches each tab, and pauses the tail", async (t) => {
  const tab = await open(t, "topics/users");
  for (const name of ["Messages", "Queues", "Settings"]) {
    await tabTo(tab, name);
    await tab.press("Enter");
    assert.deepEqual([await tab.focused(), await tab.text(".tabs [aria-current]")], [name, name]);
  }
  await tabTo(tab, "Tail", "Shift+Tab");
  await tab.press("Enter");
  await eventually(() => tab.text("[role=status]"), "live");
  await tabTo(tab, "Pause");
  await tab.page.keyboard.press("Space");
  assert.equal(await tab.text("[role=status]"), "paused");
});

test("no page scrolls sideways, however narrow the window and long the names", async (t) => {
  const [topic, group, long] = ["T".repeat(249), "G".repeat(5000), "W".repeat(65_536)];
  const messages = [
    { key: long, value: long, tag: "t".repeat(255), headers: [["h".repeat(999), long]] },
    { key_base64: base64(times(999, () => 255)), value: `${"[".repeat(99)}${"]".repeat(99)}` },
  ];
  await server.topic(topic, { messages, set: { "cleanup.policy": "compact,delete" } });
  await server.group(group, { topic, to: "earliest" });
  const pages = [
    "table",
    `key?key=${long}`,
    "messages",
    "message?queue=0&offset=1",
    "queues",
    "queue?queue=0",
    "settings",
    "messages?queue=9",
  ];
  const addresses = [
    "topics",
    "groups",
    `groups/group?name=${group}`,
    ...pages.map((page) => `topics/${topic}/${page}`),
  ];
  const tab = await open(t, `topics/${topic}/tail`);
  const assertFits = async () => {
    // The second is the narrowest that still has tables.
    for (const width of [360, 860]) {
      await tab.page.setViewportSize({ width, height: 740 });
      await tab.assertFitsWindow();
    }
  };
  await eventually(() => tab.text("[role=status]"), "live");
  await server.append(topic, messages);
  await eventually(() => tab.page.locator("tbody tr").count(), 2);
  await assertFits();
  for (const address of addresses) {
    await tab.goto(address);
    await assertFits();
  }
});

test("the colours follow the system's scheme", async (t) => {
  const tab = await open(t, "topics");
  const isLightOnDark = () => {
    const { color, backgroundColor } = getComputedStyle(document.body);
    const red = (rgb) => Number(rgb.match(/\d+/)[0]);
    return red(color) > red(backgroundColor);
  };
  assert.equal(await tab.page.evaluate(isLightOnDark), false);
  await tab.page.emulateMedia({ colorScheme: "dark" });
  assert.equal(await tab.page.evaluate(isLightOnDark), true);
});

test("it works behind a proxy that adds a prefix", async (t) => {
  const tab = await open(t, "topics", { url: await prefixProxy(t, "/ops/store/", server.url) });
  await tab.follow("users");
  assert.deepEqual(await tab.column("Key"), keys.slice(0, 50));
});
