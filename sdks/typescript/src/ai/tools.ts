import { jsonSchema, type Tool, type ToolExecutionOptions, type ToolSet } from "ai";
import { PermissionDenied, ResolvedAsFailed } from "../errors.js";
import { fromJson, toJson } from "../json.js";
import type { Task } from "../tasks/task.js";

export interface ToolPolicy {
  /** The tools that first wait for a person, beside those that have `needsApproval`. */
  approve?: string[];
  /** The tools that change nothing, and so may run again. */
  readOnly?: string[];
}

type Verdict = string | { type: string; reason?: string } | undefined;
type Judge = (...args: never[]) => Verdict | PromiseLike<Verdict>;

/** The `toolApproval` setting: one function for all tools, or a verdict or function for each. */
export type ToolApproval = Judge | Record<string, Verdict | Judge>;

/** The `execute` functions that journal their own calls, and so must not be put in a step. */
const journaled = new WeakSet<object>();

/**
 * These tools of the mesh, or all that the task may call, for an agent that is given to `run`. The
 * server makes the calls, with the effect, the approval and the trust that each tool declares.
 */
export async function meshTools(task: Task, ...names: string[]): Promise<ToolSet> {
  const tools: ToolSet = {};
  for (const each of await task.withOptions({ handlesUnknown: false }).tools(...names)) {
    // Providers accept no dot in a name, and at most 64 characters.
    const name = each.name.replace(/[^\w-]/g, "_").slice(-64);
    if (tools[name]) throw new TypeError(`two tools would be called ${name}; name only one`);
    // The AI SDK cannot write a bigint, so the model gets its digits as text.
    const execute = async (input: unknown) =>
      fromJson(toJson(await each.call(input as object), "the result"), String);
    journaled.add(execute);
    tools[name] = {
      description: each.description,
      inputSchema: jsonSchema(each.inputSchema),
      execute,
    };
  }
  return tools;
}

/** The same setting, but where it would end the run to ask the user, the task waits for a person. */
export function durableApproval(task: Task, setting: ToolApproval): ToolApproval {
  const judge = async (name: string, input: unknown, rule: Verdict | Judge, args: unknown[]) => {
    const verdict =
      typeof rule === "function"
        ? await task
            .withOptions({ effect: "read-only" })
            .step(`tool_approval:${name}`, (_input) => rule(...(args as never[])), input)
        : rule;
    if ((typeof verdict === "object" ? verdict.type : verdict) !== "user-approval") return verdict;
    const reason = await denial(task, name, input);
    return reason ? { type: "denied", reason } : "approved";
  };
  if (typeof setting === "function") {
    return (asked: { toolCall: { toolName: string; input: unknown } }) =>
      judge(asked.toolCall.toolName, asked.toolCall.input, setting, [asked]);
  }
  const rules = Object.entries(setting).map(([name, rule]) => [
    name,
    (...args: unknown[]) => judge(name, args[0], rule, args),
  ]);
  return Object.fromEntries(rules);
}

/**
 * The same tools, with each call as a step. The model is told of an ordinary error. It never hears
 * of an unknown outcome, on which it might call again: the task waits for a person instead.
 */
export function durableTools(
  taskFor: (tool: string) => Task,
  tools: ToolSet,
  policy: ToolPolicy,
): ToolSet {
  const entries = Object.entries(tools).map(([name, tool]) => {
    const execute = (input: unknown, call: ToolExecutionOptions) =>
      callTool(taskFor(name), name, tool, policy, input, call);
    return [name, tool.execute ? { ...tool, needsApproval: false, execute } : tool];
  });
  return Object.fromEntries(entries);
}

async function callTool(
  task: Task,
  name: string,
  tool: Tool,
  { approve, readOnly }: ToolPolicy,
  input: unknown,
  call: ToolExecutionOptions,
): Promise<unknown> {
  const reading = task.withOptions({ effect: "read-only" });
  const { needsApproval } = tool;
  const isGuarded =
    approve?.includes(name) ||
    (typeof needsApproval === "function"
      ? await reading.step(`needs_approval:${name}`, (input) => needsApproval(input, call), input)
      : needsApproval);
  const reason = isGuarded && (await denial(task, name, input));
  if (reason) throw new Error(reason);
  const execute = (input: unknown) =>
    lastOf(tool.execute?.(input, { ...call, abortSignal: task.abortSignal }));
  try {
    if (tool.execute && journaled.has(tool.execute)) return await tool.execute(input, call);
    return await (readOnly?.includes(name) ? reading : task).step(name, execute, input);
  } catch (error) {
    if (!(error instanceof ResolvedAsFailed)) throw error;
    throw new Error(`${name} was cut off, and a person found that it had no effect.`);
  }
}

/** Waits for a person. If they deny the call, it gives what the model is to be told. */
async function denial(task: Task, name: string, input: unknown): Promise<string | undefined> {
  try {
    await task.approval(name, input as object);
    return undefined;
  } catch (error) {
    if (error instanceof PermissionDenied) return `${error.message}. It was not run.`;
    throw error;
  }
}

/** A tool may yield preliminary results before its final one. */
async function lastOf(output: unknown): Promise<unknown> {
  if (!(Symbol.asyncIterator in Object(output))) return output;
  let last: unknown;
  for await (const each of output as AsyncIterable<unknown>) last = each;
  return last;
}
