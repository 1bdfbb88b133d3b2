// Runs every suite in one process, then checks that together they called every public method.

import assert from "node:assert/strict";
import { readdirSync } from "node:fs";
import { test } from "node:test";
import { sdk } from "./support.js";

const CLASSES = /^(Sandbox|Sidecar|ContainerProcess|Image|Volume|Secret|Queue)(?!.*Error$)/;
// Only the legacy `open`, which is refused, could make a SandboxFile.
const UNREACHABLE = /^SandboxFile\./;

const uncalled = new Set();

function watch(owner, label) {
  for (const [name, property] of Object.entries(Object.getOwnPropertyDescriptors(owner))) {
    const kind = property.get ? "get" : "value";
    const original = property[kind];
    if (typeof original !== "function" || name === "constructor" || name.startsWith("_")) continue;
    uncalled.add(label + name);
    Object.defineProperty(owner, name, {
      [kind](...args) {
        uncalled.delete(label + name);
        return original.apply(this, args);
      },
    });
  }
}

for (const [name, exported] of Object.entries(sdk)) {
  if (!CLASSES.test(name) || !exported.prototype) continue;
  watch(exported, `static ${name}.`);
  watch(exported.prototype, `${name}.`);
}
assert.ok(uncalled.size > 50);

const suites = readdirSync(new URL(".", import.meta.url)).filter((name) => name.endsWith(".test.js"));
await Promise.all(suites.map((name) => import(`./${name}`)));

test("every public method was called", () => {
  assert.deepEqual([...uncalled].filter((name) => !UNREACHABLE.test(name)), []);
});
