/** How replay recognises a step's arguments, and how the journal keeps its result. */
import { hash } from "node:crypto";
import { isProxy } from "node:util/types";
import { SuperJSON } from "superjson";
import type { JournalEntry } from "../gen/hailwire/v1/journal_pb.js";
import { fromJson, toJson } from "../json.js";

const codec = new SuperJSON();
codec.registerCustom<Uint8Array, string>(
  {
    isApplicable: (value): value is Buffer => Buffer.isBuffer(value),
    serialize: toBase64,
    deserialize: (text) => Buffer.from(text, "base64"),
  },
  "Buffer",
);
codec.registerCustom<Uint8Array, string>(
  {
    isApplicable: (value): value is Uint8Array => value instanceof Uint8Array,
    serialize: toBase64,
    deserialize: (text) => new Uint8Array(Buffer.from(text, "base64")),
  },
  "Uint8Array",
);

/** People read `json`. `workerData` says which of its values are dates, maps and the like. */
export function store(value: unknown): { json: string; workerData?: Uint8Array } {
  let stored: { json: unknown; meta?: unknown } = { json: value };
  try {
    if (typeof value !== "string") stored = codec.serialize(value as never);
  } catch {
    // SuperJSON refuses keys such as "constructor", which plain JSON can hold.
  }
  const workerData = stored.meta ? Buffer.from(JSON.stringify(stored.meta)) : undefined;
  return { json: toJson(stored.json, "it"), workerData };
}

/** The first run gets this copy too, so that a replay cannot differ from it. */
export function restore<Value>({ payload }: JournalEntry): Value {
  const json = fromJson<never>(payload?.json);
  if (!payload?.workerData.length) return json;
  return codec.deserialize({ json, meta: fromJson(Buffer.from(payload.workerData).toString()) });
}

/** The same in every process. What is not data, such as a client or a function, does not count. */
export function digestOf(value: unknown): Uint8Array {
  return Buffer.from(hash("sha256", canonical(value, [])).slice(0, 32), "hex");
}

/** A copy of what is plain data. A client, with its methods and its state, stays itself. */
export function snapshot<Value>(value: Value, copies = new Map<unknown, unknown>()): Value {
  if (typeof value !== "object" || value === null || isProxy(value)) return value;
  if (copies.has(value)) return copies.get(value) as Value;
  const kind = Object.getPrototypeOf(value)?.constructor;
  if (kind === Date) return new Date(Number(value)) as Value;
  if (kind === Set) return new kind(value);
  if (kind === Map) {
    const map = new kind(value);
    copies.set(value, map);
    for (const [key, each] of map) map.set(key, snapshot(each, copies));
    return map;
  }
  const isData = isRecord(value)
    ? Object.values(value).every((each) => typeof each !== "function")
    : kind === Array;
  if (!isData) return value;
  const copy = (Array.isArray(value) ? [...value] : { ...value }) as Record<string, unknown>;
  if (kind && kind !== Object && kind !== Array) Object.setPrototypeOf(copy, kind.prototype);
  copies.set(value, copy);
  for (const key of Object.keys(copy)) copy[key] = snapshot(copy[key], copies);
  return copy as Value;
}

export function isPlainObject(value: unknown): value is Record<string, unknown> {
  if (typeof value !== "object" || value === null) return false;
  return [Object.prototype, null].includes(Object.getPrototypeOf(value));
}

/** A plain object, or an instance of a class that has only fields. A client always has methods. */
function isRecord(value: object): boolean {
  if (isPlainObject(value)) return true;
  if (isProxy(value)) return false;
  let kind = Object.getPrototypeOf(value);
  for (; kind && kind !== Object.prototype; kind = Object.getPrototypeOf(kind)) {
    if (Reflect.ownKeys(kind).some((key) => key !== "constructor")) return false;
  }
  const fields = Object.values(value);
  return fields.length > 0 && fields.every((each) => typeof each !== "function");
}

export function hasToJson(value: object): value is { toJSON(): unknown } {
  return "toJSON" in value && typeof value.toJSON === "function";
}

function canonical(value: unknown, ancestors: unknown[]): string {
  if (typeof value === "string") return JSON.stringify(value);
  if (typeof value === "function" || ancestors.includes(value)) return "?";
  if (typeof value !== "object" || value === null) return String(value);
  if (value instanceof Uint8Array) return toBase64(value);
  const path = [...ancestors, value];
  const inner = (each: unknown) => canonical(each, path);
  if (Array.isArray(value)) return `[${value.map(inner)}]`;
  if (value instanceof Map || value instanceof Set) return `{${[...value].map(inner).sort()}}`;
  if (hasToJson(value)) return inner(value.toJSON());
  if (!isRecord(value)) return "?";
  const fields = Object.entries(value).filter(([, each]) => each !== undefined);
  return `{${fields.map(inner).sort()}}`;
}

function toBase64(bytes: Uint8Array): string {
  return Buffer.from(bytes).toString("base64");
}
