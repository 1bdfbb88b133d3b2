import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { test } from "node:test";
import { create, modal, sdk, sh, unique } from "./support.js";

test("a command gives its streams, and its exit code or 128 plus its signal", async () => {
  const sb = await create();
  const process = await sb.exec(["sh", "-c", "pwd; echo $A >&2; exit 3"], { workdir: "/etc", env: { A: "a" } });
  assert.equal(await process.wait(), 3);
  assert.equal(await process.stdout.readText(), "/etc\n");
  assert.equal(await process.stderr.readText(), "a\n");
  assert.equal(await process.stdout.readText(), "");
  assert.equal(await (await sb.exec(["sh", "-c", "kill $$"])).wait(), 143);
  assert.equal(await (await sb.exec(["nope"])).wait(), 128);
});

test("any bytes pass unchanged in both directions", async () => {
  const data = randomBytes(1 << 20);
  const process = await (await create()).exec(["cat"], { mode: "binary" });
  await process.stdin.writeBytes(data);
  await process.stdin.close();
  assert.ok(data.equals(await process.stdout.readBytes()));
});

test("closeStdin ends the input after what was written", async () => {
  const process = await (await create()).exec(["cat"]);
  await process.stdin.writeText("written");
  await process.closeStdin();
  assert.equal(await process.stdout.readText(), "written");
});

test("ignored output is discarded", async () => {
  const script = "head -c 20000000 /dev/zero";
  assert.equal(await sh(await create(), script, { stdout: "ignore" }), "");
});

test("a timeout gives 137 or a deadline error, and the sandbox lives", async () => {
  const sb = await create();
  const process = await sb.exec(["sleep", "600"], { timeoutMs: 1000 });
  assert.match(await process.wait().then(String, (error) => error.message), /^137$|deadline exceeded/i);
  assert.equal(await sh(sb, "echo alive"), "alive\n");
});

test("a terminal is 24 by 80 and merges stderr into stdout", async () => {
  const output = await sh(await create(), "stty size; echo $TERM >&2", { pty: true });
  assert.equal(output, "24 80\r\nxterm-256color\r\n");
});

test("inline secrets reach a sandbox or one command", async () => {
  const secret = (entries) => modal.secrets.fromObject(entries);
  const sb = await create({ secrets: [await secret({ A: "a", B: "a" })] });
  assert.equal(await sh(sb, "echo $A $B", { secrets: [await secret({ B: "b" })] }), "a b\n");
});

test("a named secret is found with its keys until it is deleted", async () => {
  // This SDK has no call that makes a named secret.
  const name = unique();
  const createIfMissing = 1;
  await modal.cpClient.secretGetOrCreate({
    deploymentName: name,
    objectCreationType: createIfMissing,
    envDict: { A: "named" },
  });
  const secret = await modal.secrets.fromName(name, { requiredKeys: ["A"] });
  assert.equal(await sh(await create({ secrets: [secret] }), "echo $A"), "named\n");
  await assert.rejects(modal.secrets.fromName(name, { requiredKeys: ["MISSING"] }), /MISSING/);

  await modal.secrets.delete(name);
  await assert.rejects(modal.secrets.fromName(name), sdk.NotFoundError);
  await modal.secrets.delete(name, { allowMissing: true });
});
