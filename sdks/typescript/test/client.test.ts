import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { buffer } from "node:stream/consumers";
import { test } from "node:test";
import * as hailwire from "hailwire";
import { Agent, type AgentEvent, connect, PromptKind } from "hailwire";
import { ControlService } from "hailwire/v1/control_pb";
import { KeyService } from "hailwire/v1/key_pb";
import { RegistryService } from "hailwire/v1/registry_pb";
import { ToolService } from "hailwire/v1/tool_pb";
import { z } from "zod";
import { gate, meshForFile, promptOf, serving } from "./support.js";

const agent = new Agent("desk", { description: "Greets people.", capabilities: ["greeting"] });
const name = z.string().refine((name) => name !== "Nobody", "must be somebody");
agent.tool(
  "greet",
  { input: z.object({ name, mark: z.string().default("!") }), effect: "read-only" },
  ({ name, mark }, call) => `Hello, ${name}${mark} (${call.caller} in ${call.space})`,
);
agent.tool("echo", {}, (args) => args);
agent.tool("relay", {}, (_, call) => call.mesh.call("desk.greet", { name: 7 }));
agent.tool("own_fault", {}, () => {
  throw new RangeError("out of tea");
});
agent.tool("library_fault", {}, () => new URL("secret-token"));
const double = agent.task("double", { input: z.number() }, async (_, number) => 2 * number);
agent.task("talk", async (task) => {
  await task.emit("one ");
  await task.progress("halfway");
  await task.emit((await task.ask("And then?")).text);
});
agent.task("idle", (task) => task.receive("never"));
agent.task("decline", (task) => task.reject("not today"));
agent.task("flood", async (task) => {
  for (const letter of "abcdef") await task.emit(letter.repeat(1_000_000));
});

const mesh = await meshForFile([agent]);

test("a tool gets parsed arguments and knows its caller", async () => {
  assert.equal(await mesh.call("desk.greet", { name: "Ada" }), "Hello, Ada! (owner in default)");
  assert.match(await mesh.space("shop").call("desk.greet", { name: "Bo" }), /in shop/);
});

test("bad arguments name their field, whether the server or a refinement finds them", async () => {
  for (const name of [7, "Nobody"]) {
    const error = await mesh.call("desk.greet", { name }).catch((error) => error);
    assert.ok(error instanceof hailwire.InvalidArgument);
    assert.deepEqual(Object.keys(error.fields), ["name"]);
  }
  await assert.rejects(mesh.call("desk.gret"), hailwire.NotFound);
});

test("an integer beyond 2^53 is a bigint, and keeps its digits", async () => {
  const input = { case: "argumentsJson", value: '{"id":[9007199254740993]}' } as const;
  const { resultJson } = await mesh.service(ToolService).callTool({ tool: "desk.echo", input });
  assert.equal(resultJson, input.value);

  const exact = {
    ids: [-(2n ** 53n) - 1n, 2n ** 63n, 2 ** 53 - 1],
    text: '"9007199254740993',
    large: [1e20, 2 ** 60],
    fraction: 0.12345678901234566,
  };
  assert.deepEqual(await mesh.call("desk.echo", exact), exact);
  await assert.rejects(mesh.run("desk.double", 2n ** 53n + 1n), /received bigint/);
});

test("a tool's error quotes its own code only, and never says that nothing ran", async (t) => {
  t.mock.method(console, "error", () => {});
  await assert.rejects(mesh.call("desk.own_fault"), /threw RangeError: out of tea/);
  await assert.rejects(mesh.call("desk.library_fault"), /threw TypeError; the agent's log/);
  await assert.rejects(mesh.call("desk.relay"), { code: hailwire.Code.UNKNOWN });
});

test("a deadline and an AbortSignal both reach the tool", async () => {
  let [begun, aborted] = [gate(), gate()];
  const slow = new Agent("slow").tool("hang", {}, async (_, call) => {
    begun.open();
    await once(call.abortSignal, "abort");
    aborted.open();
  });
  await serving(mesh, slow, async () => {
    const leaving = new AbortController();
    const call = mesh.call("slow.hang", {}, { signal: leaving.signal });
    await begun.opened;
    leaving.abort();
    await assert.rejects(call, { name: "AbortError" });
    await aborted.opened;

    [begun, aborted] = [gate(), gate()];
    await assert.rejects(mesh.call("slow.hang", {}, { timeoutMs: 300 }), hailwire.DeadlineExceeded);
  });
});

test("large calls share a connection, and one that is too large harms no other", async () => {
  const text = "x".repeat(3_000_000);
  const calls = [text, text.repeat(2), text].map((text) => mesh.call("desk.echo", { text }));
  const outcomes = await Promise.all(calls.map((call) => call.catch((error) => error)));
  assert.ok(outcomes[1] instanceof hailwire.ResourceExhausted);
  assert.deepEqual([outcomes[0], outcomes[2]], [{ text }, { text }]);
});

test("tools and agents can be found", async () => {
  const greet = (await mesh.tools("desk")).find((tool) => tool.name === "desk.greet");
  assert.deepEqual(JSON.parse(greet?.inputSchemaJson ?? "").required, ["name"]);
  const found = await mesh.discover({ capability: "greeting" });
  assert.deepEqual(
    found.map(({ card }) => card?.name),
    ["desk"],
  );
});

test("memory is saved and searched", async () => {
  await mesh.memory.saveMemory({ content: "Ada drinks green tea" });
  const { results } = await mesh.memory.searchMemories({ query: "tea" });
  assert.equal(results[0]?.memory?.content, "Ada drinks green tea");
});

test("a file of several parts reads back", async () => {
  for (const size of [0, 3 * 2 ** 20 + 5]) {
    const bytes = randomBytes(size);
    const file = await mesh.upload(bytes, { name: "noise.bin" });
    assert.equal(file.name, "noise.bin");
    assert.ok(bytes.equals(await buffer(mesh.download(file.id))));
  }
});

test("an event reaches the handlers that match, and comes again after a failure", async () => {
  const second = gate<AgentEvent>();
  const others: string[] = [];
  const listener = new Agent("listener")
    .on("orders.*", ({ topic }) => others.push(topic))
    .on("#.paid", (event) => {
      if (event.attempt === 1) throw new hailwire.Aborted("not yet");
      second.open(event);
    });
  await serving(mesh, listener, async () => {
    const id = await mesh.publish("orders.eu.paid", { euros: 7 });
    const event = await second.opened;
    assert.deepEqual([event.id, event.data, event.attempt, others], [id, { euros: 7 }, 2, []]);
  });
});

test("a task is typed, found by its labels, and started once for a request id", async () => {
  const options = { labels: { customer: "c7" }, requestId: "r1" };
  const { value, task } = await mesh.run(double, 21, options);
  assert.equal(value satisfies number, 42);
  assert.equal((await mesh.start(double, 21, options)).id, task.id);
  const ids = [];
  for await (const run of mesh.tasks({ ...options, state: "completed" })) ids.push(run.info.id);
  assert.deepEqual(ids, [task.id]);
  // @ts-expect-error The input must be a number.
  await assert.rejects(mesh.start(double, { a: 1 }), hailwire.InvalidArgument);
});

test("a watcher sees output, progress and a prompt that it can answer", async () => {
  const run = await mesh.start("desk.talk");
  const seen = [];
  for await (const { kind, text, needsInput } of run) {
    if (["output", "progress", "prompted"].includes(kind)) seen.push(text);
    if (needsInput) await run.answer("two");
  }
  assert.deepEqual(seen, ["one ", "halfway", "And then?", "two"]);
  assert.equal((await run.result()).text, "one two");
});

test("output that is too large for one message is put together from the journal", async () => {
  const { output } = await mesh.run("desk.flood");
  assert.ok(output === [..."abcdef"].map((letter) => letter.repeat(1_000_000)).join(""));
});

test("a wait for a result can end early, and a task that does not complete rejects", async () => {
  const run = await mesh.start("desk.idle");
  await assert.rejects(run.result({ timeoutMs: 50 }), hailwire.DeadlineExceeded);
  await assert.rejects(run.result({ signal: AbortSignal.timeout(50) }), { name: "TimeoutError" });
  await run.cancel({ reason: "enough" });
  await assert.rejects(run.result(), { name: "TaskFailed", state: "canceled", message: /enough/ });
  await assert.rejects(mesh.run("desk.decline"), { state: "rejected", message: /not today/ });
});

test("stopping lets a step in flight finish, and the next process goes on from it", async () => {
  const [begun, release] = [gate(), gate()];
  let payCount = 0;
  const payer = new Agent("payer");
  payer.task("pay", async (task) => {
    await task.step("pay", () => {
      payCount++;
      begun.open();
      return release.opened;
    });
    return (await task.ask("Done?")).text;
  });
  const running = await payer.serve(mesh);
  const run = await mesh.start("payer");
  await begun.opened;
  const stopped = running.stop();
  while ((await mesh.discover()).some(({ card }) => card?.name === "payer"));
  release.open();
  await stopped;

  await serving(mesh, payer, async () => {
    await promptOf(run, PromptKind.QUESTION);
    await run.answer("yes");
    assert.deepEqual([(await run.result()).value, payCount], ["yes", 1]);
  });
});

test("an agent can be configured and shut down", async () => {
  const tuned = new Agent("tuned").onConfig((config) => {
    if (!config.tone) throw new hailwire.InvalidArgument("it needs a tone");
  });
  const running = await tuned.serve(mesh);
  const control = mesh.service(ControlService);
  await control.configureAgent({ agent: "tuned", configJson: '{"tone": "dry"}' });
  await assert.rejects(control.configureAgent({ agent: "tuned", configJson: "{}" }), /a tone/);
  assert.deepEqual(tuned.config, { tone: "dry" });
  await control.shutDownAgent({ agent: "tuned" });
  await running.stopped;
});

test("a handler's examples and tags are on the card", async () => {
  const desk = new Agent("trips");
  desk.task("book", { examples: ["Get me to Lisbon"], tags: ["flights"] }, async () => "booked");
  const running = await desk.serve(mesh);
  const { agent: found } = await mesh.service(RegistryService).getAgent({ name: "trips" });
  await running.stop();
  const handler = found?.card?.handlers[0];
  assert.deepEqual([handler?.examples, handler?.tags], [["Get me to Lisbon"], ["flights"]]);
});

test("a revoked key stops its agent and is refused from then on", async (t) => {
  t.mock.method(console, "warn", () => {});
  const keys = mesh.service(KeyService);
  const { secret } = await keys.createKey({ name: "temp", grants: ["agent:temp"] });
  const theirs = await connect({ url: mesh.url, key: secret });
  const running = await new Agent("temp").serve(theirs);
  await keys.revokeKey({ key: "temp" });
  await assert.rejects(running.stopped, hailwire.Unauthenticated);
  await assert.rejects(connect({ url: mesh.url, key: secret }), hailwire.Unauthenticated);
  await theirs.close();
  await assert.rejects(theirs.tools(), hailwire.FailedPrecondition);
});

test("mistakes in a definition or an address are named at once", async () => {
  assert.throws(() => agent.tool("greet", {}, () => 1), /already has desk.greet/);
  assert.throws(() => agent.tool("a", { rate: "often" }, () => 1), /not a rate/);
  assert.throws(() => agent.tool("b", { effect: "safe" as never }, () => 1), /not an effect/);
  assert.throws(() => agent.tool("c", { input: {} as never }, () => 1), /Standard Schema/);
  await assert.rejects(new Agent("no spaces").serve(mesh), hailwire.InvalidArgument);
  await assert.rejects(connect({ url: "127.0.0.1:1", key: mesh.key }), /SCHEME/);
  await assert.rejects(connect({ url: mesh.url, key: "" }), /key is empty/);
});
