// What the suites share. MODAL_JS names the SDK version, and test_javascript.py starts the daemon.

import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { afterEach, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";

assert.match(process.env.MODAL_SERVER_URL ?? "", /^http:\/\/127\.0\.0\.1:/, "run under sandlot");

export const sdk = await import(`modal-${process.env.MODAL_JS}`);
export const isOld = process.env.MODAL_JS === "0.7.6";
export const modal = new sdk.ModalClient();
export const unique = () => `test-${randomUUID()}`;
export const app = await modal.apps.fromName(unique(), { createIfMissing: true });
export const busybox = () => modal.images.fromRegistry("test-busybox");

/** Declare a test of calls that only one of the two SDKs has. */
export const testNew = isOld ? () => {} : test;
export const testOld = isOld ? test : () => {};

const made = [];

/** A sandbox that ends with the test. */
export async function create(params = {}, image = busybox()) {
  const sb = await modal.sandboxes.create(app, image, params);
  made.push(sb);
  return sb;
}

afterEach(async () => {
  for (const sb of made.splice(0)) {
    await (await modal.sandboxes.fromId(sb.sandboxId)).terminate();
    sb.detach();
  }
});

/** The output of a shell script, which has to succeed. */
export async function sh(container, script, params = {}) {
  const process = await container.exec(["sh", "-c", script], params);
  const [out, err] = await Promise.all([process.stdout.readText(), process.stderr.readText()]);
  assert.equal(await process.wait(), 0, err);
  return out;
}

export async function collect(items) {
  const all = [];
  for await (const item of items) all.push(item);
  return all;
}

/** Try until `attempt` stops throwing, and give its result. */
export async function eventually(attempt) {
  for (let tries = 600; tries > 0; tries--) {
    try {
      return await attempt();
    } catch {
      await sleep(50);
    }
  }
  return attempt();
}
