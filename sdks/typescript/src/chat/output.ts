/** Turns what an agent says into a reply's content. */
import { base64Encode } from "@bufbuild/protobuf/wire";
import { DEFAULT_ARTIFACT } from "../content.js";
import type { Part } from "../gen/hailwire/v1/message_pb.js";
import { fromJson } from "../json.js";
import type { Content } from "./draft.js";

export function toContents(parts: Part[] = [], artifact = DEFAULT_ARTIFACT): Content[] {
  return parts.map((part) => toContent(part, artifact));
}

function toContent(part: Part, artifact: string): Content {
  const { content, filename } = part;
  const mediaType = part.mediaType || "application/octet-stream";
  const file = (url: string) => ({ type: "file" as const, url, mediaType, filename });
  const output = (value: unknown): Content => ({ type: "data-output", data: { artifact, value } });
  switch (content.case) {
    case "text":
      return artifact === DEFAULT_ARTIFACT ? content.value : output(content.value);
    case "dataJson":
      return output(fromJson(content.value, String));
    case "url":
      return file(content.value);
    case "raw":
      return file(`data:${mediaType};base64,${base64Encode(content.value)}`);
    case "fileId": // It may be huge, so the page decides whether to download it.
      return { type: "data-file", data: { id: content.value, filename, mediaType } };
    default:
      return "";
  }
}
