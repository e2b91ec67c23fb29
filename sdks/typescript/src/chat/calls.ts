import type { UIMessageChunk } from "ai";
import { said } from "../content.js";
import { Code } from "../errors.js";
import { EntryKind, type JournalEntry, type Prompt } from "../gen/hailwire/v1/journal_pb.js";
import { fromJson } from "../json.js";

interface Call {
  toolCallId: string;
  toolName: string;
  input: unknown;
  kind: EntryKind;
  /** Its request for approval, while that is open. */
  request?: UIMessageChunk;
  isDenied?: boolean;
}

// Without these the chat would run the tool itself, and would need to know its name beforehand.
const REMOTE = { providerExecuted: true, dynamic: true };

/** A task's unfinished calls, as the AI SDK's tool parts. Each method gives the chunks to show. */
export class Calls {
  readonly #calls = new Map<string, Call>();

  /** The server is making a call that waits for none of these prompts. */
  isBusy(prompts: Prompt[]): boolean {
    const waiting = new Set(prompts.map(({ taskId, step }) => idOf(taskId, step)));
    return [...this.#calls.values()].some(
      ({ kind, toolCallId }) => kind === EntryKind.CALL && !waiting.has(toolCallId),
    );
  }

  has(taskId: string, step: string): boolean {
    return this.#calls.has(idOf(taskId, step));
  }

  begin(taskId: string, entry: JournalEntry): UIMessageChunk[] {
    const toolCallId = idOf(taskId, entry.step);
    const toolName = entry.target || stepName(entry.step);
    const call = { toolCallId, toolName, input: inputOf(entry), kind: entry.kind };
    this.#calls.set(toolCallId, call);
    return [announce(call)];
  }

  rewrite(taskId: string, entry: JournalEntry): UIMessageChunk[] {
    const call = this.#calls.get(idOf(taskId, entry.step));
    if (!call) return [];
    call.input = inputOf(entry);
    return [announce(call)];
  }

  /** The call shows the prompt's own tool and arguments, since those are what is approved. */
  ask(prompt: Prompt, entry: JournalEntry): UIMessageChunk[] {
    const toolCallId = idOf(prompt.taskId, prompt.step);
    const kind = this.#calls.get(toolCallId)?.kind ?? entry.kind;
    const request = {
      type: "tool-approval-request" as const,
      toolCallId,
      approvalId: prompt.id,
      reason: said(entry.payload?.message).text,
    };
    const call = { toolCallId, toolName: prompt.subject, input: inputOf(entry), kind, request };
    this.#calls.set(toolCallId, call);
    return [announce(call), request];
  }

  decide(prompt: Prompt, approved: boolean): UIMessageChunk[] {
    const call = this.#calls.get(idOf(prompt.taskId, prompt.step));
    if (!call) return [];
    Object.assign(call, { request: undefined, isDenied: !approved });
    // Version 6 does not know this chunk, and ignores it.
    const response = { type: "tool-approval-response", approvalId: prompt.id, approved };
    const chunks = [response as unknown as UIMessageChunk, announce(call)];
    // A bare approval has no result, and a child's result is not in this journal.
    if (call.kind === EntryKind.PROMPTED) chunks.push(this.#end(call, { approved }));
    return chunks;
  }

  finish(taskId: string, { step, payload }: JournalEntry): UIMessageChunk[] {
    const call = this.#calls.get(idOf(taskId, step));
    if (!call) return [];
    const error = payload?.error;
    if (error && error.code !== Code.PERMISSION_DENIED) call.isDenied = false;
    const output = payload?.json
      ? fromJson(payload.json, String)
      : said(payload?.message).text || null;
    return [this.#end(call, output, error?.message)];
  }

  /** Ends every call, since no result will come. */
  abandon(errorText: string): UIMessageChunk[] {
    return [...this.#calls.values()].map((call) => this.#end(call, null, errorText));
  }

  /** Shows the calls again, with or without their requests for approval. */
  repeat({ withRequests }: { withRequests: boolean }): UIMessageChunk[] {
    return [...this.#calls.values()].flatMap((call) =>
      withRequests && call.request ? [announce(call), call.request] : [announce(call)],
    );
  }

  #end({ toolCallId, isDenied }: Call, output: unknown, errorText?: string): UIMessageChunk {
    this.#calls.delete(toolCallId);
    if (isDenied) return { type: "tool-output-denied", toolCallId };
    return errorText === undefined
      ? { type: "tool-output-available", toolCallId, output, ...REMOTE }
      : { type: "tool-output-error", toolCallId, errorText, ...REMOTE };
  }
}

export function stepName(step: string): string {
  return step.replace(/#\d+$/, "");
}

function idOf(taskId: string, step: string): string {
  return `${taskId}:${step}`;
}

function announce({ toolCallId, toolName, input }: Call): UIMessageChunk {
  return { type: "tool-input-available", toolCallId, toolName, input, ...REMOTE };
}

function inputOf({ kind, payload }: JournalEntry): unknown {
  if (kind === EntryKind.DELEGATE) {
    const { data, text } = said(payload?.message);
    return data ?? text;
  }
  // A RESULT's JSON is what the step gave, not what it was given.
  const json = kind === EntryKind.RESULT ? "" : payload?.json;
  return fromJson(json || payload?.stepArgumentsJson || "{}", String);
}
