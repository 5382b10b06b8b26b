// E2B's JavaScript SDK. The argument is the folder in which it is installed.
import assert from "node:assert/strict";
import { createRequire } from "node:module";

const { Sandbox, CommandExitError, NotFoundError, TimeoutError } = createRequire(`${process.argv[2]}/`)("e2b");

const box = await Sandbox.create({ metadata: { by: "node" }, envs: { WORD: "hi" } });
const said = async (command, options) => (await box.commands.run(command, options)).stdout;
assert.equal(await said("echo $WORD; pwd"), "hi\n/home/user\n");
await assert.rejects(said("exit 3"), (error) => error instanceof CommandExitError && error.exitCode === 3);
await assert.rejects(said("sleep 60", { timeoutMs: 300 }), TimeoutError);

const cat = await box.commands.run("head -1", { background: true, stdin: true });
await box.commands.sendStdin(cat.pid, "typed\n");
assert.equal((await cat.wait()).stdout, "typed\n");

let screen = "";
const terminal = await box.pty.create({ cols: 91, rows: 20, onData: (data) => (screen += Buffer.from(data)) });
await box.pty.sendInput(terminal.pid, Buffer.from("stty size; exit\n"));
await terminal.wait();
assert.match(screen, /20 91/);

assert.equal(await box.files.makeDir("top"), true);
let resolve;
const written = new Promise((given) => (resolve = given));
const watch = await box.files.watchDir("top", (event) => event.type === "write" && resolve(event.name));
await box.files.write("top/é.bin", new Uint8Array([0, 255]).buffer);
assert.equal(await written, "é.bin");
await watch.stop();
assert.deepEqual([...(await box.files.read("top/é.bin", { format: "bytes" }))], [0, 255]);
await said("ln -s é.bin top/link");
assert.equal((await box.files.getInfo("top/link")).symlinkTarget, "/home/user/top/é.bin");
await assert.rejects(box.files.read("absent"), NotFoundError);

const listed = await Sandbox.list({ query: { metadata: { by: "node" } } }).nextItems();
assert.deepEqual(listed.map((each) => each.sandboxId), [box.sandboxId]);
await box.pause();
const resumed = await Sandbox.connect(box.sandboxId);
assert.deepEqual((await resumed.files.list("top")).map((each) => each.name), ["link", "é.bin"]);
await resumed.kill();
assert.equal(await resumed.isRunning(), false);
console.log("done");
