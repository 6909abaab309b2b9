// A server and a browser for each file of tests, and the checks that hold in every test.

import assert from "node:assert/strict";
import { createRequire } from "node:module";
import { after } from "node:test";
import { setTimeout } from "node:timers/promises";
import { isDeepStrictEqual } from "node:util";
import { Server } from "./server.js";

// Unlike an import, `require` looks in NODE_PATH.
const { chromium } = createRequire(import.meta.url)("playwright-core");

const TIMEOUT_MS = 30_000;

export const browser = await chromium.launch({
  executablePath: process.env.CHROMIUM,
  args: ["--disable-gpu", "--disable-quic"],
});
/** A new page for each test would take most of the time. */
const sharedPage = await browser.newPage();
sharedPage.setDefaultTimeout(TIMEOUT_MS);
export const server = await new Server().start();
after(() => Promise.all([browser.close(), server.remove()]));

export const times = (length, make) => Array.from({ length }, (_, index) => make(index));

export const base64 = (bytes) => Buffer.from(bytes).toString("base64");

/** Waits until `read` gives what is expected. */
export async function eventually(read, expected) {
  const deadline = Date.now() + TIMEOUT_MS;
  while (!isDeepStrictEqual(await read(), expected)) {
    if (Date.now() > deadline) return assert.deepEqual(await read(), expected);
    await setTimeout(20);
  }
}

function isRead(request) {
  const { pathname, search } = new URL(request.url());
  if (request.method() === "GET") return !/[?&]group=/.test(search);
  return (
    request.method() === "POST" && /\/v1\/topics\/[^/]+\/(keys|lookup|history)$/.test(pathname)
  );
}

/** The console in a browser's tab. Each step returns once the new view is drawn. */
class Tab {
  constructor(page, url) {
    this.page = page;
    this.url = url;
  }

  /** Runs `action`, which must lead to a new view. */
  async step(action) {
    const old = await this.page.evaluateHandle(() => document.querySelector("h1"));
    await action();
    await this.page.waitForFunction(
      (title) => !title.isConnected && document.querySelector("main").ariaBusy === "false",
      old,
    );
  }

  goto(address) {
    return this.step(() => this.page.goto(`${this.url}#/${address}`));
  }

  follow(name) {
    return this.step(() => this.link(name).first().click());
  }

  submit(name) {
    return this.step(() => this.button(name).click());
  }

  press(key) {
    return this.step(() => this.page.keyboard.press(key));
  }

  back() {
    return this.step(() => this.page.goBack());
  }

  link(name) {
    return this.page.getByRole("link", { name, exact: true });
  }

  button(name) {
    return this.page.getByRole("button", { name, exact: true });
  }

  field(name) {
    return this.page
      .locator("label", { has: this.page.getByText(name, { exact: true }) })
      .locator("input");
  }

  card(name) {
    return this.page.getByRole("region", { name, exact: true });
  }

  text(selector = "main") {
    return this.page.locator(selector).first().textContent();
  }

  /** The text of each cell of a column. */
  column(title, within = this.page) {
    return within.locator(`td[data-title="${title}"]`).allTextContents();
  }

  /** The named figures on the page. */
  async facts() {
    const pair = (name) => [name.textContent, name.nextSibling.textContent];
    const pairs = await Promise.all(
      (await this.page.locator("dt").all()).map((it) => it.evaluate(pair)),
    );
    return Object.fromEntries(pairs);
  }

  focused() {
    return this.page.evaluate(
      () => document.activeElement.textContent || document.activeElement.name,
    );
  }

  async assertFitsWindow() {
    const overflow = () =>
      document.documentElement.scrollWidth - document.documentElement.clientWidth;
    assert.ok(
      (await this.page.evaluate(overflow)) <= 0,
      `${this.page.url().slice(0, 200)} scrolls sideways`,
    );
  }
}

/**
 * Opens the console for the test `t`. That fails if the page sends anything but reads to its own
 * server, throws, opens a dialog, or has the browser log an error, as a breach of its policy does.
 */
export async function open(t, address, { url = server.url } = {}) {
  const page = sharedPage;
  const faults = [];
  const listeners = Object.entries({
    request(request) {
      const isAllowed = request.url().startsWith(url) && isRead(request);
      if (!isAllowed) faults.push(`${request.method()} ${request.url()}`);
    },
    console(message) {
      // The browser logs each request that fails, even for a key that is just absent.
      const isFailedRead =
        message.text().startsWith("Failed to load resource") &&
        message.location().url.startsWith(`${url}v1/`);
      if (!isFailedRead) faults.push(message.text());
    },
    pageerror: (error) => faults.push(error.stack),
    dialog(dialog) {
      faults.push(`a dialog: ${dialog.message()}`);
      dialog.dismiss();
    },
  });
  for (const [event, listener] of listeners) page.on(event, listener);
  t.after(async () => {
    await page.goto("about:blank");
    await page.unrouteAll({ behavior: "ignoreErrors" });
    for (const [event, listener] of listeners) page.off(event, listener);
    assert.deepEqual(faults, []);
  });
  await page.setViewportSize({ width: 1280, height: 720 });
  await page.emulateMedia({ colorScheme: "light" });
  await page.goto(`${url}#/${address}`);
  await page.locator("main[aria-busy=false]").waitFor();
  return new Tab(page, url);
}
