/**
 * Catches a handler that begins again what has lost a `Promise.race`.
 *
 * Unlike `task.race`, that leaves its losers running, and they cannot be withdrawn, since the
 * handler may still await them. So a second `receive` would miss the signal that the first took,
 * and a step that is tried again after losing to a sleep would have its effect twice.
 */
import { FailedPrecondition } from "../errors.js";
import type { Operation } from "./execution.js";

type Callback = ((value: unknown) => unknown) | null | undefined;

/** What a watched promise stands for. Those that are chained to it share this. */
interface Entrant {
  operation: Operation;
  /** Its run's losers, until the handler waits for them again. */
  losers: Set<Entrant>;
}

const ENTRANT = Symbol();
type Watched = Promise<unknown> & { [ENTRANT]: Entrant };

/** Only `Promise.race` gives all its promises the same two built-in callbacks. */
const races = new WeakMap<object, { reject: Callback; entrants: Entrant[]; isDecided: boolean }>();

const watchedPrototype = Object.create(Promise.prototype, {
  // `await` calls no `then`, but reads this.
  constructor: {
    get(this: Watched) {
      this[ENTRANT]?.losers.delete(this[ENTRANT]);
      return Promise;
    },
  },
  // biome-ignore lint/suspicious/noThenProperty: it is a promise.
  then: {
    value(this: Watched, resolve: Callback, reject: Callback) {
      const entrant = this[ENTRANT];
      const callback =
        resolve && reject && isBuiltIn(resolve) ? enter(entrant, resolve, reject) : resolve;
      return watch(Promise.prototype.then.call(this, callback, reject), entrant);
    },
  },
});

export class PlainRaces {
  readonly #losers = new Set<Entrant>();

  /** The same promise, which now notices when it is in a race. */
  watch<Value>(promise: Promise<Value>, operation: Operation): Promise<Value> {
    const matters = operation.mayHaveEffect || operation.name === "sleep";
    return matters ? watch(promise, { operation, losers: this.#losers }) : promise;
  }

  refuseRepeat({ name, likeness }: Operation): void {
    for (const { operation } of this.#losers) {
      if (operation.likeness !== likeness) continue;
      const harm = isReceive(operation) ? "miss the signal that it takes" : "repeat its effect";
      throw new FailedPrecondition(
        `an earlier ${name} lost a Promise.race, which does not stop it, so another would ${harm}; ` +
          "use task.race, or await the earlier promise again",
      );
    }
  }
}

function watch<Value>(promise: Promise<Value>, entrant: Entrant): Promise<Value> {
  return Object.assign(Object.setPrototypeOf(promise, watchedPrototype), { [ENTRANT]: entrant });
}

function enter(entrant: Entrant, resolve: NonNullable<Callback>, reject: Callback): Callback {
  const race = races.get(resolve) ?? { reject, entrants: [], isDecided: false };
  if (race.reject !== reject) return resolve;
  races.set(resolve, race);
  race.entrants.push(entrant);
  return (value) => {
    // A step that loses to another step is usually in a pool, where alike steps are all meant.
    const isTimeout = entrant.operation.name === "sleep";
    for (const other of race.isDecided ? [] : race.entrants) {
      const isHarmful = isTimeout ? other.operation.mayHaveEffect : isReceive(other.operation);
      if (isHarmful && other.operation.likeness !== entrant.operation.likeness)
        other.losers.add(other);
    }
    race.isDecided = true;
    return resolve(value);
  };
}

function isReceive({ name }: Operation): boolean {
  return name.startsWith("receive:");
}

function isBuiltIn(callback: NonNullable<Callback>): boolean {
  return !callback.name && String(callback).includes("[native code]");
}
