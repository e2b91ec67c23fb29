import assert from "node:assert/strict";
import { mock, test } from "node:test";
import { setImmediate } from "node:timers/promises";
import { APICallError, Output, ToolLoopAgent, tool } from "ai";
import { Agent, PromptKind } from "hailwire";
import { durable, meshTools, run } from "hailwire/ai";
import { z } from "zod";
import { scriptedModel } from "./scripted-model.js";
import { meshForFile, promptOf, serving } from "./support.js";

mock.method(console, "error", () => {});
export const mesh = await meshForFile();
const inputSchema = z.object({ order: z.string() });
const tools = {
  lookup: tool({ inputSchema, execute: ({ order }) => `found ${order}` }),
  refund: tool({
    inputSchema,
    needsApproval: ({ order }) => order === "A7",
    execute: () => "paid",
  }),
  broken: tool({
    inputSchema,
    execute: (): Promise<string> => Promise.reject(new Error("no stock")),
  }),
  stream: tool({
    inputSchema,
    async *execute() {
      yield* ["so far", "at last"];
    },
  }),
};

test("the model hears of results, errors and denials, and its tokens are counted", async () => {
  const agent = durable(new ToolLoopAgent({ model: scriptedModel(), tools }), { name: "plain" });
  await serving(mesh, agent, async () => {
    const run = await mesh.start("plain", "lookup broken stream refund");
    const prompt = await promptOf(run, PromptKind.APPROVAL);
    assert.deepEqual([prompt.subject, prompt.argumentsJson], ["plain.refund", '{"order":"A7"}']);
    await run.deny(prompt.id);
    const { text, output, task } = await run.result();
    assert.match(text, /found A7.*no stock.*at last.*It was not run/);
    assert.deepEqual([output, task.tokenCount], [text, 50n]);
  });
});

test("a conversation carries earlier tool calls to the next task", async () => {
  const model = scriptedModel();
  await serving(mesh, durable(new ToolLoopAgent({ model, tools }), { name: "chat" }), async () => {
    await mesh.run("chat", "lookup", { conversation: "c1" });
    await mesh.run("chat", "stream", { conversation: "c1" });
  });
  const roles = model.doGenerateCalls[2]?.prompt.map(({ role }) => role);
  assert.deepEqual(roles, ["user", "assistant", "tool", "assistant", "user"]);
});

test("a turn too large to keep whole still carries its tool calls", async () => {
  const model = scriptedModel();
  const dump = tool({ inputSchema, execute: () => "x".repeat(300_000) });
  const agent = new ToolLoopAgent({ model, tools: { ...tools, dump } });
  await serving(mesh, durable(agent, { name: "large" }), async () => {
    await mesh.run("large", "dump", { conversation: "c2" });
    await mesh.run("large", "lookup", { conversation: "c2" });
  });
  const results = model.doGenerateCalls[2]?.prompt.filter(({ role }) => role === "tool");
  assert.match(JSON.stringify(results), /"dump".*too large to keep/);
});

test("the server retries an overloaded model, but not a request that is wrong", async () => {
  const statuses = [529, 400];
  const model = scriptedModel(() => {
    const statusCode = statuses.shift();
    throw new APICallError({ message: "no", url: "", requestBodyValues: {}, statusCode });
  });
  await serving(mesh, durable(new ToolLoopAgent({ model }), { name: "refused" }), () =>
    assert.rejects(mesh.run("refused", "hello"), /AI_APICallError/),
  );
  assert.equal(model.doGenerateCalls.length, 2);
});

test("run gives typed output inside a handler, and records a model that prepareStep picks", async () => {
  const picked = scriptedModel();
  const output = Output.object({ schema: z.array(z.string()) });
  const prepareStep = () => ({ model: picked });
  const inner = new ToolLoopAgent({ model: scriptedModel(), tools, output, prepareStep });
  const agent = new Agent("outer");
  agent.task("run", async (task) => {
    const found: string[] = await run(task, inner, "lookup");
    await task.ask("Go on?");
    return found;
  });
  const started = await serving(mesh, agent, async () => {
    const started = await mesh.start("outer");
    await promptOf(started, PromptKind.QUESTION);
    return started;
  });
  await started.answer("go");
  const { value } = await serving(mesh, agent, () => started.result());
  assert.deepEqual([value, picked.doGenerateCalls.length], [["found A7"], 2]);
});

test("a misspelt tool or option is refused, since it would guard nothing", () => {
  const agent = new ToolLoopAgent({ model: scriptedModel(), tools });
  assert.throws(() => durable(agent, { name: "a", approve: ["refnud"] }), /"refnud" is not a tool/);
  assert.throws(() => durable(agent, { name: "a", aprove: [] } as never), /no option aprove/);
});

test("runs on two views of a task keep their own replies on replay", async () => {
  const isFirstRun = [true, false];
  const agent = new Agent("views");
  agent.task("run", async (task) => {
    const slowPrompt = isFirstRun.shift() ? "lookup" : "stream";
    const ask = (prompt: string) => {
      const prepareStep = () => (prompt === slowPrompt ? setImmediate(undefined) : undefined);
      const inner = new ToolLoopAgent({ model: scriptedModel(), tools, prepareStep });
      return run(task.withOptions({ timeoutMs: 60_000 }), inner, prompt);
    };
    const replies = await Promise.all(["lookup", "stream"].map(ask));
    await task.ask("Go on?");
    return replies;
  });
  const started = await serving(mesh, agent, async () => {
    const started = await mesh.start("views");
    await promptOf(started, PromptKind.QUESTION);
    return started;
  });
  await started.answer("go");
  const { resultJson } = await serving(mesh, agent, () => started.wait());
  assert.equal(resultJson, JSON.stringify(['["found A7"]', '["at last"]']));
});

test("the server makes the calls of meshTools, with their approval and their trust", async () => {
  const refund = mock.fn(() => "paid");
  const agent = new Agent("desk", { modelDriven: true })
    .tool("read", { input: inputSchema, effect: "read-only", untrusted: true }, () => "a letter")
    .tool("refund", { input: inputSchema, needsApproval: true }, refund);
  agent.task("run", async (task) => {
    const tools = await meshTools(task, "desk.read", "desk.refund");
    return run(task, new ToolLoopAgent({ model: scriptedModel(), tools }), "desk_read desk_refund");
  });
  await serving(mesh, agent, async () => {
    const started = await mesh.start("desk");
    const prompt = await promptOf(started, PromptKind.APPROVAL);
    assert.deepEqual([prompt.subject, refund.mock.callCount()], ["desk.refund", 0]);
    await started.approve(prompt.id);
    const { value, task } = await started.result();
    assert.deepEqual([value, task.isUntrusted], ['["a letter","paid"]', true]);
  });
});
