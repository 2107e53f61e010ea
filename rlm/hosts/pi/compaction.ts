/** Applies what `compaction.py` decides. pi keeps every entry, and sends only some. */

import { buildSessionProjection, type ExtensionContext } from "@earendil-works/pi-coding-agent";

export interface View {
  memory: string;
  /** An entry that is observed, but stays in view. */
  pinned: string[];
  /** Where the raw entries begin. */
  first: string | null;
}

export function messagesInView(ctx: ExtensionContext, { memory, pinned, first }: View) {
  const branch: any[] = ctx.sessionManager.getBranch();
  if (!memory && !branch.some((entry) => entry.type === "compaction")) return undefined;
  // A compaction entry serves pi without --rlm. After a fork, it may hide more than memory covers.
  const whole = branch.map((e) => (e.type === "compaction" ? { ...e, type: "custom" } : e));
  const { entries } = buildSessionProjection(whole);
  const start = first ? entries.findIndex((one) => one.sourceEntry.id === first) : entries.length;
  const kept = entries
    .filter((one, index) => index >= start || pinned.includes(one.sourceEntry.id))
    .flatMap((one) => one.messages)
    .filter((message) => message.role !== "system");
  const content = [{ type: "text" as const, text: memory }];
  const remembered = { role: "user" as const, content, timestamp: 0 };
  return memory ? [remembered, ...kept] : kept;
}
