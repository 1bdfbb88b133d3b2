import assert from "node:assert/strict";
import { test } from "node:test";
import { app, busybox, create, isOld, modal, sdk, sh, testNew, testOld, unique } from "./support.js";

const withFile = (text) => busybox().dockerfileCommands([`RUN echo ${text} > /file`]);
const fileOf = async (image) => (await sh(await create({}, image), "cat /file")).trim();

test("Dockerfile commands build with secrets that the sandbox does not get", async () => {
  const secrets = [await modal.secrets.fromObject({ A: "secret" })];
  const image = busybox().dockerfileCommands(["RUN echo $A > /file"], { secrets });
  assert.equal(await sh(await create({}, image), "cat /file; echo $A"), "secret\n\n");
  await assert.rejects(busybox().dockerfileCommands(["RUN exit 3"]).build(app), /exit 3/);
});

test("a built image is found by its id until it is deleted", async () => {
  const text = unique();
  const { imageId } = await withFile(text).build(app);
  assert.equal(await fileOf(await modal.images.fromId(imageId)), text);
  await modal.images.delete(imageId);
  await assert.rejects(modal.images.fromId(imageId), sdk.NotFoundError);
});

testNew("a published image is found by its name", async () => {
  const name = unique();
  await (await withFile(name).build(app)).publish(name);
  assert.equal(await fileOf(await modal.images.fromName(name)), name);
});

test("a key for Google's registry is accepted, and AWS keys are refused by name", async () => {
  const google = await modal.secrets.fromObject({ SERVICE_ACCOUNT_JSON: "{}" });
  const aws = await modal.secrets.fromObject({ AWS_REGION: "us-east-1" });
  for (const images of isOld ? [modal.images, sdk.Image] : [modal.images]) {
    const sb = await create({}, images.fromGcpArtifactRegistry("test-busybox", google));
    assert.equal(await sh(sb, "echo up"), "up\n");
    await assert.rejects(images.fromAwsEcr("test-busybox", aws).build(app), /AWS keys for ECR/);
  }
});

test("a snapshot of the filesystem outlives its sandbox", async () => {
  const sb = await create();
  await sh(sb, "echo snapshot > /file");
  const image = await sb.snapshotFilesystem();
  await sb.terminate({ wait: true });
  assert.equal(await fileOf(image), "snapshot");
});

testNew("an exit snapshot is taken when the sandbox ends", async () => {
  const experimentalOptions = { enable_exit_snapshot: true };
  const sb = await create({ command: ["sh", "-c", "echo last > /file"], experimentalOptions });
  assert.equal(await fileOf(await sb.experimentalGetExitSnapshot()), "last");
});

test("a folder becomes an image that can be mounted and unmounted", async () => {
  const sb = await create();
  await sh(sb, "mkdir /data; touch /data/saved /tmp/hidden");
  await sb.mountImage("/tmp", await sb.snapshotDirectory("/data"));
  await sb.mountImage("/empty");
  assert.equal(await sh(sb, "ls /tmp; ls /empty"), "saved\n");
  await sb.unmountImage("/tmp");
  assert.equal(await sh(sb, "ls /tmp"), "hidden\n");
});

testOld("the deprecated static calls work", async () => {
  const [name, found] = [unique(), await sdk.App.lookup(app.name)];
  const image = await sdk.Image.fromRegistry("test-busybox").dockerfileCommands([`ENV B=${name}`]).build(found);
  const sb = await found.createSandbox(await sdk.Image.fromId(image.imageId), {
    name,
    tags: { name },
    secrets: [await sdk.Secret.fromObject({ A: "a" })],
    volumes: { "/v": await sdk.Volume.fromName(name, { createIfMissing: true }) },
  });
  assert.equal(await sh(await sdk.Sandbox.fromId(sb.sandboxId), "echo $A $B"), `a ${name}\n`);
  assert.equal((await sdk.Sandbox.fromName(app.name, name)).sandboxId, sb.sandboxId);
  assert.equal((await sdk.Sandbox.list({ tags: { name } }).next()).value.sandboxId, sb.sandboxId);
  await sb.terminate({ wait: true });
  await sdk.Image.delete(image.imageId);
  await assert.rejects(sdk.Secret.fromName(name), sdk.NotFoundError);
  (await sdk.Volume.ephemeral()).closeEphemeral();
});
