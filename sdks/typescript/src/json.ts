import { InvalidArgument, messageOf } from "./errors.js";

const BACKSLASH_OR_LONE_SURROGATE = /\\(\\|ud[89a-f]..)/g;
const STRING_OR_NUMBER = /"[^"\\]*(?:\\.[^"\\]*)*"|-?\d[\d.eE+-]*/g;
const SIXTEEN_DIGITS = /(?<![\d.])\d{16}/;
// JSON's own functions cannot read or write a bigint, so it passes through them as marked text.
const MARK = `bigint-${Math.random().toString(36).slice(2)}:`;
const MARKED = new RegExp(`"${MARK}(-?\\d+)"`, "g");

/** The server refuses half of a surrogate pair, which any `slice` can leave, so that is replaced. */
export function toJson(value: unknown, what: string): string {
  try {
    const text = stringify(value);
    if (!text.includes("\\ud")) return text;
    return text.replace(BACKSLASH_OR_LONE_SURROGATE, (all) => (all.length > 2 ? "\ufffd" : all));
  } catch (error) {
    throw new InvalidArgument(`cannot write ${what} as JSON: ${messageOf(error)}`);
  }
}

function stringify(value: unknown): string {
  try {
    const text = JSON.stringify(value) ?? "null";
    if (!text.includes("{}")) return withExponents(text); // A replacer is slow.
  } catch {
    // It may hold a bigint. Any other fault is thrown again below.
  }
  return withExponents(JSON.stringify(value, spellOut)).replace(MARKED, "$1");
}

/** A large number is written as a float, so that it does not come back as a bigint. */
function withExponents(json: string): string {
  return replaceLargeIntegers(json, (digits) => Number(digits).toExponential());
}

/** JSON writes a set or a map as `{}`, so a person would approve what they had not seen. */
function spellOut(_key: string, value: unknown): unknown {
  if (typeof value === "bigint") return MARK + value;
  if (value instanceof Map && [...value.keys()].every((key) => typeof key === "string")) {
    return Object.fromEntries(value);
  }
  return value instanceof Map || value instanceof Set ? [...value] : value;
}

/** An integer beyond 2^53, which a number would round, becomes a bigint unless `large` is given. */
export function fromJson<Value = unknown>(
  text = "",
  large: (digits: string) => unknown = BigInt,
): Value {
  const value = JSON.parse(text || "null");
  const marked = replaceLargeIntegers(text, (digits) => `"${MARK}${digits}"`);
  if (marked === text) return value;
  return JSON.parse(marked, (_key, each) =>
    typeof each === "string" && each.startsWith(MARK) ? large(each.slice(MARK.length)) : each,
  );
}

function replaceLargeIntegers(json: string, replace: (digits: string) => string): string {
  if (!SIXTEEN_DIGITS.test(json)) return json;
  return json.replace(STRING_OR_NUMBER, (token) =>
    /^-?\d{16,}$/.test(token) && !Number.isSafeInteger(Number(token)) ? replace(token) : token,
  );
}
