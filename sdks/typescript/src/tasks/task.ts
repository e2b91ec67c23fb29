/** What a handler is given. */
import { create, isMessage } from "@bufbuild/protobuf";
import type { Mesh } from "../client/mesh.js";
import {
  type Allowance,
  DEFAULT_ARTIFACT,
  dataJsonOf,
  nameOfTarget,
  type Said,
  said,
  type Target,
  textOf,
  toAllowance,
  toLimitMs,
  toMessage,
  toMs,
  toParts,
} from "../content.js";
import { DataLoss, FailedPrecondition, messageOf, NotFound } from "../errors.js";
import { EntryKind, type JournalEntry, PromptKind } from "../gen/hailwire/v1/journal_pb.js";
import {
  ArtifactSchema,
  type Message,
  MessageSchema,
  Role,
} from "../gen/hailwire/v1/message_pb.js";
import type { Task as TaskInfo } from "../gen/hailwire/v1/task_pb.js";
import { fromJson, toJson } from "../json.js";
import { handled } from "../promises.js";
import { newEntry } from "./entries.js";
import type { Execution, Operation } from "./execution.js";
import { checkOptions, type StepOptions, toRetryPolicy } from "./options.js";
import type { Patches } from "./patches.js";
import { perform, race } from "./perform.js";
import { type Attempt, currentAttempt, currentBranches } from "./scope.js";
import { Step } from "./step.js";
import { snapshot } from "./values.js";
import { Wait } from "./wait.js";
import { checkSize } from "./writer.js";

const STEP_NAME = /^\P{Cc}{1,200}$/u;

export interface ChildOptions {
  allowance?: Allowance;
  labels?: Record<string, string>;
  priority?: number;
}

export interface JournaledTool {
  /** Such as "greeter.greet". */
  name: string;
  description: string;
  /** A JSON Schema. */
  inputSchema: Record<string, unknown>;
  /** Works as `task.call` does. */
  call(args?: object): Promise<unknown>;
}

/** What a handler returns to end its task in another way than with a result. */
export class Ending {
  /** @internal */
  constructor(
    readonly how: "reply" | "restart" | "reject",
    readonly message: Message,
  ) {}
}

/** What all the views that `withOptions` makes of one task share. */
export interface TaskParts {
  execution: Execution;
  patches: Patches;
  created: JournalEntry;
  /** Changes when a parked task is claimed again. */
  mesh(): Mesh;
}

/**
 * After a crash or a long wait the handler runs again from the top, and each method here gives what
 * the journal recorded. So do everything that is slow, random or has an effect inside a step.
 */
export class Task<Undone = unknown> {
  readonly id: string;
  /** What it was started with. */
  readonly message: Message;
  readonly #parts: TaskParts;
  readonly #options: StepOptions;

  /** @internal */
  constructor(parts: TaskParts, options: StepOptions = {}) {
    this.id = parts.execution.info.id;
    this.message = parts.created.payload?.message ?? create(MessageSchema);
    this.#parts = parts;
    this.#options = options;
  }

  get text(): string {
    return textOf(this.message.parts);
  }

  /** The message's first data part, or null. */
  get data(): unknown {
    return fromJson(dataJsonOf(this.message));
  }

  get metadata(): Record<string, unknown> {
    return fromJson(this.#parts.created.payload?.json || "{}");
  }

  /** As it stood when the task last got a worker: `caller`, `space`, `labels` and so on. */
  get info(): TaskInfo {
    return this.#parts.execution.info;
  }

  /** Acts for the task's caller, within its allowance. It is not journaled, so use it inside steps. */
  get mesh(): Mesh {
    return this.#parts.mesh();
  }

  /** Inside a step: a key that is the same for each of its tries. */
  get idempotencyKey(): string {
    return `${this.id}/${runningStep("idempotencyKey").step}`;
  }

  /** Inside a step: aborts when the step times out or the task is cancelled. */
  get abortSignal(): AbortSignal {
    return runningStep("abortSignal").controller.signal;
  }

  /** The same task, with these options for the steps, calls and children that are made through it. */
  withOptions<Result = Undone>(options: StepOptions<Result>): Task<Result> {
    checkOptions(options);
    const given = Object.entries(options).filter(([, value]) => value !== undefined);
    return new Task(this.#parts, { ...this.#options, ...Object.fromEntries(given) });
  }

  /** Runs `body(...args)`, and records its result or its error. Replay compares the arguments. */
  step<Args extends unknown[], Value extends Undone>(
    name: string,
    body: (...args: Args) => Value | PromiseLike<Value>,
    ...args: Args
  ): Promise<Value> {
    return this.#perform(() => {
      if (typeof name !== "string" || !STEP_NAME.test(name) || typeof body !== "function") {
        throw new TypeError(
          'a step takes a name and a function, as in task.step("pay", pay, order)',
        );
      }
      if (this.#options.effect === "read-only" && this.#options.undo) {
        throw new TypeError(`step ${name} is read-only, so it has nothing to undo`);
      }
      // It starts only after a commit, and by then the handler may have reused an object.
      return new Step<Value>(name, body as () => unknown, snapshot(args), this.#options);
    });
  }

  /** Has the server call a tool, once a person has approved it if the tool needs that. */
  call<Value extends Undone = Undone>(tool: string, args: object = {}): Promise<Value> {
    return this.#perform(() => {
      const { timeoutMs, retry } = this.#options;
      const json = toJson(args, `the arguments for ${tool}`);
      const fields = { target: tool, waitMs: toLimitMs(timeoutMs), retry: toRetryPolicy(retry) };
      const entry = newEntry(EntryKind.CALL, { ...fields, payload: { json } });
      return new Wait(`call:${tool}`, fromJson(json), entry, jsonIn<Value>, this.#options);
    });
  }

  /** These tools, or all that the task may call, in a form for another framework. */
  tools(...names: string[]): Promise<JournaledTool[]> {
    const list = async (names: string[]) => {
      const all = await this.mesh.tools();
      const missing = names.find((name) => !all.some((tool) => tool.name === name));
      if (missing) throw new NotFound(`there is no tool ${missing} that this task may call`);
      return all
        .filter(({ name }) => !names.length || names.includes(name))
        .map(({ name, description, inputSchemaJson }) => ({ name, description, inputSchemaJson }));
    };
    const listing = this.#perform(
      () =>
        new Step<Awaited<ReturnType<typeof list>>>("tools", list, [names], { effect: "read-only" }),
    );
    return handled(
      listing.then((listed) =>
        listed.map(({ name, description, inputSchemaJson }) => ({
          name,
          description,
          inputSchema: JSON.parse(inputSchemaJson || '{"type": "object"}'),
          call: (args) => this.call(name, args),
        })),
      ),
    );
  }

  /** Waits until a person allows what the handler is about to do, or rejects with `PermissionDenied`. */
  approval(name: string, args: object = {}): Promise<void> {
    return this.#perform(() => {
      const json = toJson(args, `the arguments for ${name}`);
      const entry = newEntry(EntryKind.APPROVAL, { target: name, payload: { json } });
      return new Wait(`approval:${name}`, fromJson(json), entry, () => {});
    });
  }

  /** Waits for a person's answer. It rejects with `DeadlineExceeded` after `timeoutMs`. */
  ask(question: unknown, options: { timeoutMs?: number; signIn?: boolean } = {}): Promise<Said> {
    return this.#perform(() => {
      const entry = newEntry(EntryKind.ASK, {
        waitMs: toLimitMs(options.timeoutMs),
        prompt: { kind: options.signIn ? PromptKind.SIGN_IN : PromptKind.QUESTION },
        payload: { message: toMessage(question, Role.AGENT) },
      });
      return new Wait("ask", contentIn(entry), entry, ({ payload }) => said(payload?.message));
    });
  }

  /**
   * Gives the data of the oldest signal of this name that the task has not received, and waits if
   * there is none. It rejects with `DeadlineExceeded` after `timeoutMs`.
   */
  receive<Data = unknown>(name: string, options: { timeoutMs?: number } = {}): Promise<Data> {
    return this.#perform(() => {
      const entry = newEntry(EntryKind.RECEIVE, {
        target: name,
        waitMs: toLimitMs(options.timeoutMs),
      });
      return new Wait(`receive:${name}`, null, entry, jsonIn<Data>);
    });
  }

  /** A secret URL to which a system with no key can POST the signal of this name. */
  signalUrl(name: string): Promise<string> {
    const fetch = (name: string) => this.mesh.task(this.id).signalUrl(name);
    // It is recorded, so that a replay has the same one even if the server's address has changed.
    if (currentAttempt()) return fetch(name);
    return this.#perform(() => new Step("signal_url", fetch, [name], { effect: "read-only" }));
  }

  /** Waits, through restarts. */
  sleep(ms: number): Promise<void> {
    const wait = () =>
      new Wait("sleep", null, newEntry(EntryKind.SLEEP, { waitMs: toMs(ms) }), () => {});
    return handled(
      this.#perform(wait).catch((error) => {
        if (!(error instanceof DataLoss)) throw error; // It has no result, so erasure loses nothing.
      }),
    );
  }

  /** Runs a child task, and gives what it returns or replies. */
  delegate<Input, Output extends Undone = Undone>(
    target: Target<Input, Output>,
    input?: NoInfer<Input>,
    options: ChildOptions = {},
  ): Promise<Output> {
    return this.#startChild("delegate", nameOfTarget(target), input, options);
  }

  /** Starts a child that may outlive this task, and gives its id. */
  spawn<Input>(target: Target<Input, unknown>, input?: NoInfer<Input>, options: ChildOptions = {}) {
    return this.#startChild<string>("spawn", nameOfTarget(target), input, options);
  }

  /**
   * Like `Promise.race`, but it stops the branches that lose. Their waits are withdrawn, so they use
   * up no signal, and their children are cancelled. A step with an effect still runs to its end. If
   * the handler then makes the same step or call again, it gets the result of that first try.
   */
  race<const Branches extends (() => unknown)[]>(branches: Branches) {
    if (!branches.every((each) => typeof each === "function")) {
      throw new TypeError(
        "task.race takes functions, as in task.race([() => task.sleep(50), pay])",
      );
    }
    const first = race(this.#parts.execution, branches);
    return handled(first as Promise<Awaited<ReturnType<Branches[number]>>>);
  }

  /** Adds text, bytes, a stored file, data or parts to an artifact, which watchers see as it grows. */
  emit(
    content: unknown,
    options: { artifact?: string; replace?: boolean; close?: boolean } = {},
  ): Promise<void> {
    return this.#note(() => {
      const artifact = isMessage(content, ArtifactSchema)
        ? { ...content }
        : create(ArtifactSchema, { parts: toParts(content) });
      artifact.id ||= options.artifact ?? DEFAULT_ARTIFACT;
      artifact.isClosed ||= options.close ?? false;
      return newEntry(EntryKind.OUTPUT, { replaces: options.replace, payload: { artifact } });
    });
  }

  /** Tells watchers how it is going. */
  progress(note: unknown): Promise<void> {
    return this.#note(() =>
      newEntry(EntryKind.PROGRESS, { payload: { message: toMessage(note, Role.AGENT) } }),
    );
  }

  /** Counts model tokens against the allowance. The server fails a task that passes it. */
  charge(tokens: number): Promise<void> {
    return this.#note(() => newEntry(EntryKind.USAGE, { tokenCount: BigInt(tokens) }));
  }

  /** Waits until the results so far are on disk. Only a read-only step would start sooner. */
  async saved(): Promise<void> {
    const { execution } = this.#parts;
    if (!execution.isReplaying) await execution.writer.committed();
  }

  /** Inside a step: names the memories or turns in its result, so that forgetting them erases it. */
  cite(...sourceIds: string[]): void {
    runningStep("cite").sourceIds.push(...sourceIds);
  }

  /** False where the task passed this point before the change of this name, and otherwise true. */
  patched(name: string): boolean {
    const trace: { stack?: string } = {};
    Error.captureStackTrace(trace, this.patched);
    return this.#parts.patches.isPatched(name.slice(0, 200), trace.stack?.split("\n")[1]);
  }

  /** Return this to end the task with a message, in place of a result. */
  reply(content: unknown): Ending {
    return new Ending("reply", toMessage(content, Role.AGENT));
  }

  /** Return this to go on as a new task with an empty journal, and with this input or the same. */
  restart(input: unknown = this.message): Ending {
    return new Ending("restart", toMessage(input, Role.USER));
  }

  /** Declines the task. */
  reject(reason: string): never {
    throw new Ending("reject", toMessage(reason, Role.AGENT));
  }

  #startChild<Value>(
    verb: "delegate" | "spawn",
    target: string,
    input: unknown,
    options: ChildOptions,
  ) {
    return this.#perform(() => {
      if (this.#options.retry || this.#options.timeoutMs) {
        throw new TypeError(
          `retry and timeoutMs are for steps and calls, not for ${verb}; ` +
            "a child retries its own steps, and its allowance limits its time",
        );
      }
      const entry = newEntry(verb === "spawn" ? EntryKind.SPAWN : EntryKind.DELEGATE, {
        target,
        labels: options.labels,
        priority: options.priority,
        allowance: toAllowance(options.allowance),
        payload: { message: toMessage(input, Role.USER) },
      });
      return new Wait(
        `${verb}:${target}`,
        contentIn(entry),
        entry,
        resultOfChild<Value>,
        this.#options,
      );
    });
  }

  #perform<Value>(make: () => Operation<Value>): Promise<Value> {
    try {
      const { execution } = this.#parts;
      const operation = make();
      execution.plainRaces.refuseRepeat(operation);
      // A handler may begin several, and await a later one only after it has failed.
      return execution.plainRaces.watch(handled(perform(execution, operation)), operation);
    } catch (error) {
      return handled(Promise.reject(error));
    }
  }

  /** A note is often not awaited, so its failure is logged, and does not end the process. */
  #note(make: () => JournalEntry): Promise<void> {
    const noting = this.#write(make);
    noting.catch((error) => console.error(`hailwire: task ${this.id}: ${messageOf(error)}`));
    return noting;
  }

  async #write(make: () => JournalEntry): Promise<void> {
    const entry = checkSize(make(), "the output");
    const attempt = currentAttempt();
    // A compensation runs in another execution than the handler that defined it.
    const { history, writer, hasEnded } = attempt?.execution ?? this.#parts.execution;
    if (attempt) {
      if (attempt.isOver || attempt.isStopped) return;
      entry.step = attempt.step;
      if (entry.kind === EntryKind.OUTPUT) history.withOutput.add(attempt.step);
    } else if (
      hasEnded ||
      currentBranches().some((each) => each.hasLost) ||
      history.hasNoted(entry)
    ) {
      return;
    }
    writer.add(entry);
    if (writer.isFull) await writer.committed();
  }
}

function runningStep(what: string): Attempt {
  const attempt = currentAttempt();
  if (!attempt) throw new FailedPrecondition(`task.${what} works only inside a step`);
  return attempt;
}

/** Replay compares what was sent, since the fields of a class's instance would not count. */
function contentIn({ payload }: JournalEntry): unknown {
  return payload?.message?.parts.map(({ content }) =>
    content.case === "dataJson" ? fromJson(content.value) : content.value,
  );
}

function jsonIn<Value>({ payload }: JournalEntry): Value {
  return fromJson(payload?.json);
}

function resultOfChild<Value>(outcome: JournalEntry): Value {
  const parts = outcome.payload?.message?.parts ?? [];
  return (jsonIn(outcome) ?? (parts.length ? textOf(parts) : null)) as Value;
}
