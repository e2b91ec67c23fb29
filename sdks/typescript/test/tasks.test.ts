/** What the worker kit cannot see, because it is particular to JavaScript or to this API. */
import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer } from "node:http";
import type { AddressInfo } from "node:net";
import { mock, test } from "node:test";
import { Agent, PromptKind, StepFailed, type Task } from "hailwire";
import { z } from "zod";
import { gate, meshForFile, promptOf, reached, serving } from "./support.js";

mock.method(console, "error", () => {});
const mesh = await meshForFile();
let agentCount = 0;
const circular: { self?: object } = {};
circular.self = circular;

function agentOf(handler: (task: Task) => unknown, name = `agent${++agentCount}`): Agent {
  const agent = new Agent(name);
  agent.task("run", handler);
  return agent;
}

function resultOf(handler: (task: Task) => unknown) {
  const agent = agentOf(handler);
  return serving(mesh, agent, async () => (await mesh.run(agent.name)).value);
}

/** Runs `before` up to its question, and then has `after` replay it and go on. */
async function redeploy(before: Agent, after = before, input?: unknown) {
  const run = await serving(mesh, before, async () => {
    const run = await mesh.start(before.name, input);
    await promptOf(run, PromptKind.QUESTION);
    return run;
  });
  await run.answer("go");
  return serving(mesh, after, () => run.wait());
}

test("a step's value comes back exactly, live and on replay", async () => {
  const value = {
    when: new Date(5),
    big: 2n ** 70n,
    tags: new Set(["a"]),
    byId: new Map([[1, undefined]]),
    bytes: [new Uint8Array([1]), Buffer.from("b")],
    odd: Number.NaN,
  };
  const seen: unknown[] = [];
  const body = mock.fn(() => value);
  await redeploy(
    agentOf(async (task) => {
      seen.push([
        await task.step("rich", body),
        await task.step("nothing", () => {}),
        await task.step("keys", () => ({ constructor: "half \ud83d" })),
      ]);
      await task.ask("Go on?");
    }),
  );
  const expected = [value, undefined, { constructor: "half \ufffd" }];
  assert.deepEqual([seen, body.mock.callCount()], [[expected, expected], 1]);
});

test("Promise.race and Promise.all replay in the order in which they ran", async () => {
  const orders: string[][] = [];
  const slow = gate();
  await redeploy(
    agentOf(async (task) => {
      const order: string[] = [];
      const note = (name: string) => order.push(name);
      // These two look alike to replay, and the second ends first.
      const read = (body: () => unknown) =>
        task.withOptions({ effect: "read-only" }).step("read", body);
      const first = read(() => slow.opened.then(() => "slow"))
        .then(String)
        .then(note);
      const second = read(() => "quick")
        .then(String)
        .then(note);
      await Promise.race([first, second]);
      await Promise.all([first, task.step("release", () => slow.open())]);
      orders.push(order);
      await task.ask("Go on?");
    }),
  );
  assert.deepEqual(orders, [
    ["quick", "slow"],
    ["quick", "slow"],
  ]);
});

test("what has lost a Promise.race cannot be begun again, which would lose a signal or repeat an effect", async () => {
  const bank = gate();
  const pay = mock.fn(() => bank.opened);
  const errors = await resultOf(async (task) => {
    const begin = [() => task.receive("paid").then(String), () => task.step("pay", pay)];
    await Promise.race([...begin.map((each) => each()), task.sleep(1)]);
    const again = Promise.all(begin.map((each) => each().catch((error) => error.message)));
    await task.step("open", () => bank.open());
    return again;
  });
  assert.match(String(errors), /miss the signal.*use task.race.*repeat its effect/);
  assert.equal(pay.mock.callCount(), 1);
});

test("a handler may await a loser of Promise.race after all, and may race steps in a pool", async () => {
  const ping = mock.fn(() => {});
  await resultOf(async (task) => {
    const signal = () => task.step("signal", () => mesh.task(task.id).signal("paid"));
    const paid = task.receive("paid");
    await Promise.race([paid, task.sleep(1)]);
    await signal();
    await paid;
    await Promise.all([task.receive("paid"), task.sleep(1), signal()]);
    await Promise.all([task.receive("paid"), signal()]);
    await Promise.race([task.step("ping", ping), task.step("ping", ping)]);
    await task.step("ping", ping);
  });
  assert.equal(ping.mock.callCount(), 3);
});

test("replay tells apart steps whose arguments are instances of a class with only fields", async () => {
  class Order {
    constructor(readonly id: string) {}
  }
  class Client {
    callCount = 0;
    read(order: Order) {
      this.callCount++;
      return order instanceof Order && order.id;
    }
  }
  const client = new Client();
  const version = (ids: string[]) => async (task: Task) => {
    const read = (id: string) =>
      task.step("read", (c, order) => c.read(order), client, new Order(id));
    const seen = await Promise.all(ids.map(async (id) => [id, await read(id)]));
    await task.ask("Go on?");
    return Object.fromEntries(seen);
  };
  const [before, after] = [version(["a", "b"]), version(["b", "a"])];
  const { resultJson } = await redeploy(agentOf(before, "orders"), agentOf(after, "orders"));
  assert.deepEqual(JSON.parse(resultJson), { a: "a", b: "b" });
});

test("a wait that loses task.race uses up no signal", async () => {
  const agent = agentOf(async (task) => {
    await task.race([() => task.receive("paid"), () => task.sleep(1)]);
    await task.ask("Go on?");
    return task.receive("paid");
  });
  await serving(mesh, agent, async () => {
    const run = await mesh.start(agent.name);
    await promptOf(run, PromptKind.QUESTION);
    await run.signal("paid", "visa");
    await run.answer("go");
    assert.equal((await run.result()).value, "visa");
  });
});

test("a step that loses task.race and is made again has its effect once", async () => {
  const release = gate();
  const pay = mock.fn((order: string) => release.opened.then(() => `paid ${order}`));
  const value = await resultOf(async (task) => {
    await task.race([() => task.step("pay", pay, "A7"), () => task.sleep(1)]);
    const again = task.step("pay", pay, "A7");
    release.open();
    return again;
  });
  assert.deepEqual([value, pay.mock.callCount()], ["paid A7", 1]);
});

test("a cut connection reaches no catch, finally or allSettled", async () => {
  const bank = createServer((request) => request.socket.destroy()).listen(0, "127.0.0.1");
  await once(bank, "listening");
  const url = `http://127.0.0.1:${(bank.address() as AddressInfo).port}`;
  const pay = (order: string, apiKey: string) =>
    fetch(url, { method: "POST", body: order + apiKey }).then((reply) => reply.text());
  const swallowed = mock.fn();
  const agent = agentOf(async (task) => {
    const [paid] = await Promise.allSettled([
      task.step("pay", pay, "A7", "hush").catch(swallowed).finally(swallowed),
    ]);
    return paid;
  });
  await serving(mesh, agent, async () => {
    const run = await mesh.start(agent.name);
    const prompt = await promptOf(run, PromptKind.UNKNOWN_OUTCOME);
    assert.equal(swallowed.mock.callCount(), 0);
    assert.deepEqual(JSON.parse(prompt.argumentsJson), { order: "A7", apiKey: "**********" });
    await run.resolve(prompt.id, "done", "receipt");
    assert.deepEqual((await run.result()).value, { status: "fulfilled", value: "receipt" });
  }).finally(() => bank.close());
});

test("an unsafe step whose result cannot be stored waits for a person", async () => {
  const agent = agentOf((task) =>
    task.step("pay", () => "x".repeat(5_000_000)).catch(() => "again"),
  );
  await serving(mesh, agent, async () =>
    promptOf(await mesh.start(agent.name), PromptKind.UNKNOWN_OUTCOME),
  );
});

test("a step's error keeps its class and HTTP status, and a refusal is not retried", async () => {
  class Declined extends Error {}
  const bodies = [
    mock.fn(() => Promise.reject(new Declined("no"))),
    mock.fn(() => Promise.reject(Object.assign(new Error("no"), { statusCode: 402 }))),
    mock.fn(() => Promise.reject(Object.assign(new Error("no"), { status: 429 }))),
  ];
  const value = await resultOf((task) => {
    const retry = { tries: 3, firstMs: 1, never: [Declined] };
    const patient = task.withOptions({ effect: "idempotent", retry });
    const describe = (error: unknown) =>
      error instanceof StepFailed && [error.kind, error.httpStatus];
    return Promise.all(bodies.map((body) => patient.step("try", body).catch(describe)));
  });
  assert.deepEqual(value, [
    ["Declined", 0],
    ["Error", 402],
    ["Error", 429],
  ]);
  assert.deepEqual(
    bodies.map((body) => body.mock.callCount()),
    [1, 1, 3],
  );
});

test("a step that fails before it is awaited does not end the process", async () => {
  const value = await resultOf(async (task) => {
    const early = task.step("early", () => Promise.reject(new Error("no")));
    await task.sleep(20);
    return early.catch(() => "caught");
  });
  assert.equal(value, "caught");
});

test("a parked handler that goes on by itself gets its claim back", async () => {
  const outside = gate();
  const agent = agentOf(async (task) => {
    void task.receive("never");
    await outside.opened;
    return task.step("late", () => "done");
  });
  await serving(mesh, agent, async () => {
    const run = await mesh.start(agent.name);
    await reached(run, "parked");
    outside.open();
    assert.equal((await run.result()).value, "done");
  });
});

test("a replay that was reported as stuck goes on if its slow branch comes", async () => {
  const slow = gate();
  let runCount = 0;
  const agent = agentOf(async (task) => {
    void task.receive("never");
    if (runCount++) await slow.opened;
    return (await task.ask("Go on?")).text;
  });
  const run = await serving(mesh, agent, async () => {
    const run = await mesh.start(agent.name);
    await promptOf(run, PromptKind.QUESTION);
    return run;
  });
  await run.answer("go");
  await serving(mesh, agent, async () => {
    await promptOf(run, PromptKind.CHANGED_CODE);
    slow.open();
    assert.deepEqual([(await run.result()).value, runCount], ["go", 2]);
  });
});

test("task.patched changes a loop over, and the places that ask agree", async () => {
  const version = (isNew: boolean) => async (task: Task) => {
    const sides = [];
    for (const round of [1, 2]) {
      const name = isNew && task.patched("v2") ? "new" : "old";
      sides.push(await task.step(name, () => name));
      if (round === 1) await task.ask("Go on?");
      sides.push(isNew && task.patched("v2"));
    }
    return sides;
  };
  const task = await redeploy(agentOf(version(false), "loop"), agentOf(version(true), "loop"));
  assert.deepEqual(JSON.parse(task.resultJson), ["old", false, "new", true]);
});

test("input that fails a refinement fails the task, and input for an old schema stalls it", async () => {
  const typed = (input: z.ZodType) => {
    const agent = new Agent("typed");
    agent.task("run", { input }, (task) => task.ask("Go on?"));
    return agent;
  };
  const even = typed(z.number().refine((number) => number % 2 === 0, "must be even"));
  await serving(mesh, even, () => assert.rejects(mesh.run("typed", "3"), /must be even/));
  const { prompts } = await redeploy(even, typed(z.object({ count: z.number() })), 4);
  assert.equal(prompts[0]?.kind, PromptKind.CHANGED_CODE);
});

test("a retry goes on from the failed step, even if its error was wrapped", async () => {
  const reserve = mock.fn(() => "held");
  let isDown = true;
  const ship = () => (isDown ? Promise.reject(new Error("down")) : "shipped");
  const agent = agentOf(async (task) => {
    await task.step("reserve", reserve);
    return task.step("ship", ship).catch((cause) => {
      throw new Error("could not ship", { cause });
    });
  });
  await serving(mesh, agent, async () => {
    const run = await mesh.start(agent.name);
    await assert.rejects(run.result(), /could not ship/);
    isDown = false;
    assert.equal((await (await run.retry()).result()).value, "shipped");
    assert.equal(reserve.mock.callCount(), 1);
  });
});

test("a cancel aborts the running step, and the clean-up follows", async () => {
  const [begun, cleaned] = [gate(), gate<string>()];
  const agent = agentOf((task) =>
    task.step("hang", () => {
      begun.open();
      return once(task.abortSignal, "abort").then(() => "stopped");
    }),
  ).onCancel((task) => cleaned.open(task.text));
  await serving(mesh, agent, async () => {
    const run = await mesh.start(agent.name);
    await begun.opened;
    await run.cancel();
    assert.equal(await cleaned.opened, run.id);
  });
});

test("a task can run more children at once than the server starts", async () => {
  const agent = agentOf(async (task) => {
    if (task.text) return task.reply(task.text);
    const numbers = Array.from({ length: 1100 }, (_, number) => String(number));
    return new Set(await Promise.all(numbers.map((each) => task.delegate(agent.name, each)))).size;
  });
  await serving(mesh, agent, async () => assert.equal((await mesh.run(agent.name)).value, 1100));
});

test("task.tools lists tools whose calls are journaled", async () => {
  const count = mock.fn(() => 3);
  const agent = agentOf(async (task) => {
    const [tool] = await task.tools("counter.count");
    const counted = await tool?.call({ text: "tea" });
    await task.ask("Go on?");
    return [counted, tool?.inputSchema.required];
  }, "counter").tool("count", { input: z.object({ text: z.string() }) }, count);
  const { resultJson } = await redeploy(agent);
  assert.deepEqual([JSON.parse(resultJson), count.mock.callCount()], [[3, ["text"]], 1]);
});

test("misuse fails the task with a message that says what to do", async () => {
  const misuses: [(task: Task) => unknown, RegExp][] = [
    [(task) => task.step("outer", () => task.sleep(1)), /sleep cannot be inside step outer#1/],
    [(task) => task.idempotencyKey, /only inside a step/],
    [(task) => task.step("pay", "pay" as never), /a name and a function/],
    [(task) => task.withOptions({ timeout: 5 } as never), /timeout is not an option/],
    [(task) => task.race([task.sleep(1)] as never), /takes functions/],
    [(task) => task.tools("no.such"), /there is no tool no.such/],
    [() => circular, /cannot write the task's result as JSON/],
  ];
  for (const [handler, message] of misuses) await assert.rejects(resultOf(handler), message);
});

test("a step runs with its arguments as they were when it was made", async () => {
  const bank = {
    paid: [] as string[],
    pay(to: string) {
      this.paid.push(to);
    },
  };
  await resultOf(async (task) => {
    const payment = { to: [""] };
    const steps = ["Ada", "Bo"].map((name) => {
      payment.to[0] = name;
      return task.step("pay", (client, { to }) => client.pay(to.join()), bank, payment);
    });
    await Promise.all(steps);
  });
  assert.deepEqual(bank.paid, ["Ada", "Bo"]);
});

test("an approval shows what is in a set or a map", async () => {
  const agent = agentOf((task) =>
    task.approval("pay", { to: new Set(["Ada"]), euros: new Map([["Ada", 7]]) }),
  );
  await serving(mesh, agent, async () => {
    const { argumentsJson } = await promptOf(await mesh.start(agent.name), PromptKind.APPROVAL);
    assert.deepEqual(JSON.parse(argumentsJson), { to: ["Ada"], euros: { Ada: 7 } });
  });
});

test("the timeouts and lost connections of common libraries are unknown outcomes", async () => {
  const faults = [
    new Error("Connection terminated unexpectedly"), // pg
    new Error("Command timed out"), // ioredis
    Object.assign(new Error("lost"), { code: "PROTOCOL_CONNECTION_LOST" }), // mysql2
    Object.assign(new Error("14 UNAVAILABLE: read ECONNRESET"), { code: 14 }), // grpc-js
    new Error("MCP error -32000: Connection closed"),
    "timeout",
  ];
  const refused = Object.assign(new Error("connect ECONNREFUSED"), { code: "ECONNREFUSED" });
  const kinds = await resultOf((task) => {
    const handling = task.withOptions({ handlesUnknown: true });
    const pay = (fault: unknown) => handling.step("pay", () => Promise.reject(fault));
    return Promise.all([...faults, refused].map((each) => pay(each).catch(({ name }) => name)));
  });
  assert.deepEqual(kinds, [...faults.map(() => "OutcomeUnknown"), "StepFailed"]);
});

test("bad input that is not awaited at once does not end the process", async () => {
  const names = await resultOf(async (task) => {
    const early = [
      task.call("a.b", circular),
      task.emit(circular),
      task.charge(0.5),
      task.tools("a.b"),
    ];
    await task.step("later", () => {});
    await task.tools();
    return Promise.all(early.map((each) => each.catch(({ name }) => name)));
  });
  assert.deepEqual(names, ["InvalidArgument", "InvalidArgument", "RangeError", "NotFound"]);
});

test("a read-only step that has lost task.race adds no more output", async () => {
  const [lost, emitted] = [gate(), gate()];
  const agent = agentOf(async (task) => {
    const talk = () => lost.opened.then(() => task.emit("late")).then(emitted.open);
    const reading = task.withOptions({ effect: "read-only" });
    await task.race([() => reading.step("talk", talk), () => task.sleep(1)]);
    lost.open();
    await emitted.opened;
    await task.emit("kept");
  });
  await serving(mesh, agent, async () => assert.equal((await mesh.run(agent.name)).output, "kept"));
});

test("replay tells apart children whose inputs are instances of a class", async () => {
  class Order {
    constructor(readonly id: string) {}
  }
  const version = (ids: string[]) => async (task: Task) => {
    if (task.data) return task.data;
    const echo = async (id: string) => [id, await task.delegate("echo", new Order(id))];
    const echoes = await Promise.all(ids.map(echo));
    await task.ask("Go on?");
    return Object.fromEntries(echoes);
  };
  const [before, after] = [version(["a", "b"]), version(["b", "a"])];
  const { resultJson } = await redeploy(agentOf(before, "echo"), agentOf(after, "echo"));
  assert.deepEqual(JSON.parse(resultJson), { a: { id: "a" }, b: { id: "b" } });
});

test("a quick task with one effect costs two journal writes, and reads nothing", async (t) => {
  const { dial } = mesh.connection;
  let sent = "";
  t.mock.method(mesh.connection, "dial", ((key, listener) => {
    const pipe = dial(key, listener);
    const send = (frame: Uint8Array) => {
      sent += Buffer.from(frame).toString("latin1");
      pipe.send(frame);
    };
    return { ...pipe, send };
  }) satisfies typeof dial);
  await resultOf(async (task) => {
    const reading = task.withOptions({ effect: "read-only" });
    await reading.step("plan", () => 1);
    await task.step("act", () => 2);
    await reading.step("answer", () => 3);
  });
  assert.deepEqual(sent.match(/[A-Z][a-z]+Journal/g), ["AppendJournal", "AppendJournal"]);
});
