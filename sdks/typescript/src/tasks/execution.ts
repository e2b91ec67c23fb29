/**
 * One run of a handler: gives it the recorded results in the recorded order, then goes on live.
 *
 * Live results take the same road as recorded ones, one in each turn of the event loop. So all that
 * a result sets off has happened before the next comes, and a replay meets the same interleaving.
 * A run parks when it has an open wait and no running step. Its handler stays in memory, and
 * whatever that does next is held until the claim is granted again.
 */
import { Cancelled } from "../errors.js";
import { EntryKind, type JournalEntry, PromptKind } from "../gen/hailwire/v1/journal_pb.js";
import type { Task as TaskInfo } from "../gen/hailwire/v1/task_pb.js";
import { Effect } from "../gen/hailwire/v1/tool_pb.js";
import { type Deferred, deferred } from "../promises.js";
import {
  changedCode,
  type Description,
  errorIn,
  failedResult,
  isUnknownOutcome,
  newEntry,
  stall,
  unknownOutcome,
} from "./entries.js";
import { type History, nameOf } from "./history.js";
import type { StepOptions } from "./options.js";
import { PlainRaces } from "./plain-races.js";
import type { JournalWriter } from "./writer.js";

// How long a handler must have been waiting before it parks, which costs two commits.
const PARK_MS: Partial<Record<EntryKind, number>> = {
  [EntryKind.ASK]: 5,
  [EntryKind.APPROVAL]: 5,
  [EntryKind.CALL]: 500,
  [EntryKind.TRY_FAILED]: 2000, // A brief fault should not cost it its conversation's turn.
};
const OTHER_PARK_MS = 100;
// A replay is stuck once it has not moved for this long.
const STUCK_MS = 500;

/** A step or a wait. */
export interface Operation<Value = unknown> {
  readonly name: string;
  readonly digest: Uint8Array;
  readonly likeness: string;
  readonly options: StepOptions;
  readonly mayHaveEffect: boolean;
  /** Is called if the journal has no result for it. */
  start(execution: Execution, step: string): void;
  describe(execution: Execution): Description;
  /** Makes its successful result into what the handler is given. */
  read(result: JournalEntry): Value;
}

/** An operation that the handler has begun. Each gets a result, even if nothing waits for it. */
export interface Pending {
  readonly step: string;
  readonly operation: Operation;
  readonly delivery: Deferred<JournalEntry>;
  result?: JournalEntry;
  isAbandoned?: boolean;
}

export interface RunningStep {
  /** Asks the step's function to stop. */
  stop(): void;
}

export class Execution {
  info: TaskInfo;
  readonly history: History;
  readonly writer: JournalWriter;
  /** The entry that ends the claim, or nothing if the claim has been lost. */
  readonly ending = deferred<JournalEntry | undefined>();
  /** Operations with effects that lost a race. One that is begun again gets the first's result. */
  readonly givenUp: Pending[] = [];
  readonly plainRaces = new PlainRaces();
  /** The stall that asks about the first unknown outcome, which a failure turns into. */
  unknownOutcome?: JournalEntry;
  onPark = () => {};
  hasEnded = false;
  isParked = false;
  isLost = false;

  readonly #open = new Map<string, Pending>();
  readonly #begun = new Set<string>();
  /** Those that cannot start yet, because the run is replaying, parked or yielding. */
  readonly #held = new Set<Pending>();
  readonly #running = new Map<string, RunningStep>();
  /** The server's waits, with those that an earlier run began and this one has not reached. */
  readonly #outstanding = new Map<string, EntryKind>();
  readonly #onServer = new Map<string, EntryKind>();
  /** By likeness, the open read-only steps of which the journal has no trace. */
  readonly #unrecorded = new Map<string, string>();
  readonly #ready: JournalEntry[] = [];
  #seenSequence: bigint;
  #activityCount = 0;
  #isPumping = false;
  #isYielding = false;
  #idleTimer?: NodeJS.Timeout;
  #news?: Deferred<void>;

  constructor(info: TaskInfo, history: History, writer: JournalWriter) {
    this.info = info;
    this.history = history;
    this.writer = writer;
    this.#seenSequence = info.lastSequence;
    for (const [step, { kind }] of history.beginnings) {
      if (kind !== EntryKind.INTENT && !history.results.has(step))
        this.#outstanding.set(step, kind);
    }
  }

  get isReplaying(): boolean {
    return this.history.script.length > 0;
  }

  begin(operation: Operation): Pending {
    const step = this.history.identify(operation.name, operation.likeness);
    const pending = { step, operation, delivery: deferred<JournalEntry>() };
    this.#begun.add(step);
    this.#open.set(step, pending);
    this.#activityCount++;
    if (this.isReplaying || this.#isYielding || this.isParked) {
      this.#held.add(pending);
      this.#askToResume();
      this.pumpSoon();
    } else this.launch(pending);
    return pending;
  }

  /** The handler no longer waits for it. A step that may have an effect still runs to its end. */
  abandon(pending: Pending): void {
    const { step, operation } = pending;
    if (operation.mayHaveEffect) this.givenUp.push(pending);
    if (pending.isAbandoned || this.hasEnded) return;
    pending.isAbandoned = true;
    if (this.#onServer.has(step)) this.#withdraw(step);
    else if (!operation.mayHaveEffect && this.#dropStep(step)) this.#settleUnwanted(pending);
  }

  /** Has the server wait for something, unless an earlier run has already asked it to. */
  leaveToServer(step: string, entry: JournalEntry): void {
    this.#onServer.set(step, entry.kind);
    this.#outstanding.set(step, entry.kind);
    if (!this.history.beginnings.has(step)) this.writer.add({ ...entry, step }, true);
    if (this.#open.get(step)?.isAbandoned) this.#withdraw(step);
    this.#watchForIdleness();
  }

  /** `result` gives a RESULT or a TRY_FAILED, or nothing if the step was stopped. */
  run(step: string, running: RunningStep, result: Promise<JournalEntry | undefined>): void {
    this.#running.set(step, running);
    void result.then((entry) => {
      if (!this.#running.delete(step)) return;
      if (entry?.kind === EntryKind.TRY_FAILED && !this.#open.get(step)?.isAbandoned) {
        this.history.beginnings.delete(step);
        this.history.failedTries.set(step, entry.tryNumber);
        this.leaveToServer(step, entry);
      } else if (entry) this.#ready.push(Object.assign(entry, { kind: EntryKind.RESULT }));
      this.#news?.resolve();
      this.pumpSoon();
    });
  }

  /** A read-only step needs an INTENT only if replay could not tell it from one that is alike. */
  noteReadOnly(step: string, { likeness, digest }: Operation): void {
    const twin = this.#unrecorded.get(likeness);
    this.#unrecorded.set(likeness, step);
    if (!twin || twin === step || this.history.failedTries.has(twin)) return;
    this.writer.add(newEntry(EntryKind.INTENT, { step: twin, digest, effect: Effect.READ_ONLY }));
  }

  receive(outcome: JournalEntry): void {
    const { step, sequence, triesAgain } = outcome;
    if (sequence > this.#seenSequence) this.#seenSequence = sequence;
    this.#outstanding.delete(step);
    this.#news?.resolve();
    const pending = this.#onServer.delete(step) && this.#open.get(step);
    if (!pending || triesAgain) this.history.addOutcome(outcome);
    if (!pending) return;
    this.#activityCount++;
    if (triesAgain) this.#held.add(pending);
    else this.#ready.push(outcome);
    this.pumpSoon();
  }

  /** Gives up the claim as soon as no step is running. */
  yieldSoon(): void {
    this.#isYielding = true;
    this.pumpSoon();
  }

  resume(info: TaskInfo): void {
    this.info = info;
    if (info.lastSequence > this.#seenSequence) this.#seenSequence = info.lastSequence;
    this.isParked = false;
    this.#activityCount++;
    this.writer.resume();
    this.pumpSoon();
  }

  /** The task is being cancelled, but the results of its running steps are still wanted. */
  stop(): void {
    if (this.isParked) this.lose(true);
    this.end(newEntry(EntryKind.YIELDED));
    this.#outstanding.clear(); // The server sees to its calls.
    this.#news?.resolve();
    for (const [step, running] of this.#running) {
      if (!this.#open.get(step)?.operation.options.undo) running.stop();
    }
  }

  /** Unless the task was cancelled, a step that is running is better finished than cut off. */
  lose(stopsSteps: boolean): void {
    this.isLost = true;
    this.writer.close();
    this.end(undefined);
    this.#news?.resolve();
    if (stopsSteps) for (const running of this.#running.values()) running.stop();
  }

  end(last: JournalEntry | undefined): void {
    if (this.hasEnded) return;
    this.hasEnded = true;
    this.ending.resolve(last);
    this.#stopWatching();
    for (const step of this.#running.keys()) {
      if (!this.#open.get(step)?.operation.mayHaveEffect) this.#dropStep(step);
    }
    // If it is parked in a replay, it has already been reported as stuck.
    if (last && this.isParked && this.isReplaying) this.lose(false);
    else if (last) this.#askToResume();
  }

  diverge(fault: string): void {
    this.end(changedCode(this.info.id, fault));
  }

  /** A recorded step that the handler has not begun in this run, if there is one. */
  missingStep(): string | undefined {
    return this.history.script.findLast(({ step }) => !this.#begun.has(step))?.step;
  }

  /** After the end: keeps the results of running steps, which came too late for the handler. */
  async settleSteps(): Promise<void> {
    for (this.#recordRest(); this.#running.size; this.#recordRest()) await this.#nextNews();
  }

  /** Before the task finishes: a call that has left must end, and one that has not must not leave. */
  async settleCalls(): Promise<void> {
    const calls = [...this.#outstanding].filter(([, kind]) => kind === EntryKind.CALL);
    // The newest first, or each that ends would make room for a queued one to start.
    for (const [step] of calls.reverse()) this.#withdraw(step);
    for (const [step] of calls) {
      while (this.#outstanding.has(step) && !this.isLost) await this.#nextNews();
    }
    this.#recordRest();
  }

  /** Before a restart: the signals that came just as the handler stopped waiting for them. */
  keepUnreadSignals(): void {
    for (const { step, result } of this.givenUp) if (result?.signalSequence) this.#withdraw(step);
  }

  protected launch(pending: Pending): void {
    const { step, operation, isAbandoned } = pending;
    const recorded = this.history.results.get(step);
    const begun = this.history.beginnings.get(step);
    if (recorded) this.#settle(recorded);
    else if (
      isAbandoned &&
      (!begun || (begun.kind === EntryKind.INTENT && !operation.mayHaveEffect))
    ) {
      this.#settleUnwanted(pending);
    } else {
      const earlier = this.history.takeEarlierEffect(step, this.#begun);
      if (earlier) this.#doubt(pending, earlier);
      else operation.start(this, step);
    }
  }

  /** The replay is over, and there is nothing to start or to deliver. */
  protected idle(): void {
    if (this.#isYielding && !this.#running.size) this.end(newEntry(EntryKind.YIELDED));
    else if (this.#onServer.size) this.#watchForIdleness();
  }

  protected park(entry: JournalEntry): void {
    this.isParked = true;
    this.writer.pauseAfter(entry);
    this.onPark();
  }

  protected pumpSoon(): void {
    if (this.#isPumping) return;
    this.#isPumping = true;
    setImmediate(() => this.#pump());
  }

  #pump(): void {
    this.#isPumping = false;
    if (this.hasEnded || this.isParked) return;
    if (this.isReplaying) this.#replay();
    else if (this.#held.size && !this.#isYielding) this.#launchHeld();
    else if (this.#ready.length) {
      const result = this.#ready.shift() as JournalEntry;
      this.#record(result);
      this.#deliver(result);
    } else this.idle();
  }

  #hasNextCue(): boolean {
    const cue = this.history.script.at(-1);
    return cue !== undefined && this.#begun.has(cue.step) && cue.begunCount <= this.#begun.size;
  }

  #replay(): void {
    const { script, results } = this.history;
    while (this.#hasNextCue()) {
      const cue = script.pop();
      const result = cue?.isDelivery && results.get(cue.step);
      if (!result) continue;
      this.#deliver(result);
      if (result.isErased) script.length = 0; // The handler cannot do what it did before.
      break;
    }
    if (!this.isReplaying) {
      this.#stopWatching();
      this.#launchHeld();
    } else if (this.#isYielding) this.end(newEntry(EntryKind.YIELDED));
    else this.#watchForIdleness();
  }

  #launchHeld(): void {
    const order = ({ step }: Pending) => Number(this.history.results.get(step)?.sequence ?? 0);
    for (const pending of this.#isYielding
      ? []
      : [...this.#held].sort((a, b) => order(a) - order(b))) {
      this.#held.delete(pending);
      this.launch(pending);
    }
    this.pumpSoon();
  }

  #doubt({ step, operation }: Pending, earlier: string): void {
    const cause =
      `it has not run with these arguments, but did run earlier, as ${earlier}. ` +
      "Resolve it as done to count that run, or as retry to run it with these arguments";
    const fields = { step, digest: operation.digest, target: earlier, effect: Effect.UNSAFE };
    this.#settle(failedResult(unknownOutcome(this.info.id, step, cause), fields));
  }

  #settleUnwanted({ step, operation }: Pending): void {
    const error = new Cancelled(`nothing waited for ${step} any more`);
    this.#settle(failedResult(error, { step, digest: operation.digest }));
  }

  #settle(result: JournalEntry): void {
    this.#ready.push(result);
    this.pumpSoon();
  }

  #dropStep(step: string): boolean {
    this.#running.get(step)?.stop();
    return this.#running.delete(step);
  }

  #withdraw(step: string): void {
    this.writer.add(newEntry(EntryKind.WITHDRAWN, { step }), true);
  }

  #record(result: JournalEntry): void {
    const entry = result.sequence ? newEntry(EntryKind.OBSERVED, { step: result.step }) : result;
    entry.begunCount = BigInt(this.#begun.size);
    this.writer.add(entry);
  }

  #recordRest(): void {
    for (const result of this.#ready.splice(0)) {
      this.#close(result);
      if (!result.sequence) this.#record(result);
    }
  }

  #deliver(result: JournalEntry): void {
    this.#activityCount++;
    this.#close(result)?.delivery.resolve(result);
    if (this.#open.size || this.#isYielding || this.isReplaying) this.pumpSoon();
  }

  #close(result: JournalEntry): Pending | undefined {
    const { step } = result;
    const pending = this.#open.get(step);
    if (!pending) return undefined;
    const { operation } = pending;
    pending.result = result;
    this.#open.delete(step);
    this.#held.delete(pending);
    if (this.#unrecorded.get(operation.likeness) === step)
      this.#unrecorded.delete(operation.likeness);
    // A handler that stays in memory must not keep its whole journal there.
    this.history.results.delete(step);
    this.history.beginnings.delete(step);
    const error = errorIn(result);
    if (isUnknownOutcome(error, this.info.id)) {
      this.unknownOutcome ??= stall(
        PromptKind.UNKNOWN_OUTCOME,
        error.message,
        step,
        operation.describe(this),
      );
    }
    return pending;
  }

  #nextNews(): Promise<void> {
    this.#news = deferred();
    return this.#news.promise;
  }

  /** For a parked handler that has gone on by itself. A stuck replay must be able to move. */
  #askToResume(): void {
    if (this.isParked && (!this.isReplaying || this.#hasNextCue())) this.writer.askToResume();
  }

  #watchForIdleness(): void {
    if (this.#idleTimer || this.hasEnded) return;
    const delays = [...new Set(this.#onServer.values())].map(
      (kind) => PARK_MS[kind] ?? OTHER_PARK_MS,
    );
    const activityThen = this.#activityCount;
    const ms = this.isReplaying ? STUCK_MS : Math.max(0, ...delays);
    this.#idleTimer = setTimeout(() => this.#checkIdleness(activityThen), ms);
  }

  #stopWatching(): void {
    clearTimeout(this.#idleTimer);
    this.#idleTimer = undefined;
  }

  #checkIdleness(activityThen: number): void {
    this.#idleTimer = undefined;
    const isWaiting = (this.isReplaying ? this.#open : this.#onServer).size > 0;
    if (this.#running.size || this.isParked || !isWaiting) return;
    if (activityThen !== this.#activityCount || this.#isPumping) this.#watchForIdleness();
    // A branch may only be slow. If it comes after all, the run is resumed.
    else if (this.isReplaying) this.park(changedCode(this.info.id, this.#mismatch()));
    else this.park(newEntry(EntryKind.PARKED, { sequence: this.#seenSequence }));
  }

  #mismatch(): string {
    const missing = this.missingStep();
    const unrecorded = [...this.#held].filter(({ step }) => !this.history.digests.has(step));
    const names = unrecorded.map(({ operation }) => operation.name);
    if (missing && names.includes(nameOf(missing))) {
      return `${missing} has other arguments than the journal recorded`;
    }
    const instead = names.length ? ` for ${names.join(", ")}` : "";
    return `the journal has ${missing ?? "another step"} next, but the handler waits${instead}`;
  }
}
