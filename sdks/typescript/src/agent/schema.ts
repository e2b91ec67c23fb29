/** Typed input and output, from any library that implements Standard Schema. */
import type { StandardJSONSchemaV1, StandardSchemaV1 } from "@standard-schema/spec";
import { dataJsonOf, textOf } from "../content.js";
import { detail, InvalidArgument } from "../errors.js";
import { BadRequestSchema } from "../gen/google/rpc/error_details_pb.js";
import type { Message } from "../gen/hailwire/v1/message_pb.js";
import { fromJson, toJson } from "../json.js";

const MAX_VIOLATIONS = 10;

/** A Standard Schema that can also describe itself as JSON Schema, as those of zod 4.2 and later can. */
export type Schema<Input = unknown, Output = Input> = StandardSchemaV1<Input, Output> &
  StandardJSONSchemaV1<Input, Output>;

/** A task's message cannot be made into the input that its handler takes. */
export class UnfitInput {
  constructor(
    readonly error: InvalidArgument,
    /** The server would have refused it, so it took it under another schema. */
    readonly hasSchemaChanged: boolean,
  ) {}
}

export function jsonSchemaOf(schema: Schema | undefined, side: "input" | "output", name: string) {
  if (!schema) return "";
  const converter = schema["~standard"]?.jsonSchema;
  if (!converter) {
    throw new TypeError(
      `the ${side} of ${name} must be a Standard Schema that gives JSON Schema, as in zod 4.2 or later`,
    );
  }
  return JSON.stringify(converter[side]({ target: "draft-2020-12" }));
}

/** The server has checked the JSON Schema. This adds defaults, transforms and refinements. */
export async function parse<Output>(schema: Schema<unknown, Output>, value: unknown, name: string) {
  const parsed = await schema["~standard"].validate(value);
  if (!parsed.issues) return parsed.value;
  const fieldViolations = parsed.issues.slice(0, MAX_VIOLATIONS).map(({ path = [], message }) => ({
    field:
      path.map((each) => String(typeof each === "object" ? each.key : each)).join(".") || "input",
    description: message.slice(0, 200),
  }));
  const listed = fieldViolations.map(({ field, description }) => `${field}: ${description}`);
  const details = [detail(BadRequestSchema, { fieldViolations })];
  throw new InvalidArgument(`bad input for ${name}: ${listed.join("; ")}`, { details });
}

/** The first data part, or else the text: as a string if that fits, and otherwise read as JSON. */
export async function readInput<Output>(
  schema: Schema<unknown, Output>,
  message: Message,
  name: string,
) {
  const candidates = candidatesIn(message);
  const refusals: InvalidArgument[] = [];
  for (const candidate of candidates) {
    try {
      return await parse(schema, candidate, name);
    } catch (error) {
      if (!(error instanceof InvalidArgument)) throw error;
      refusals.push(error);
    }
  }
  const { validate } = await import("@cfworker/json-schema");
  const jsonSchema = JSON.parse(jsonSchemaOf(schema, "input", name));
  const asOnServer = { defaultDraft: "2020-12", formatAssertions: false } as const;
  const admitted = candidates
    .map((each) => JSON.parse(toJson(each, "the input"))) // This validator takes no bigint.
    .findIndex((each) => validate(each, jsonSchema, asOnServer).valid);
  throw new UnfitInput(refusals.at(admitted) as InvalidArgument, admitted < 0);
}

function candidatesIn(message: Message): unknown[] {
  const data = dataJsonOf(message);
  if (data !== undefined) return [fromJson(data)];
  if (!message.parts.some(({ content }) => content.case === "text")) return [null];
  const text = textOf(message.parts);
  try {
    return text ? [text, fromJson(text)] : [text];
  } catch {
    return [text];
  }
}
