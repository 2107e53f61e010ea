/** The Python process, and calls in both directions, as one JSON object a line. */

import { type ChildProcessWithoutNullStreams, spawn } from "node:child_process";
import { createInterface } from "node:readline";

type Handler = (params: any, signal: AbortSignal) => unknown;

export class Peer {
  private child: ChildProcessWithoutNullStreams;
  private waiting = new Map<number, PromiseWithResolvers<any>>();
  private serving = new Map<number, AbortController>();
  private lastId = 0;
  private stderr = "";
  private death?: Error;
  private ended = Promise.withResolvers<void>();

  constructor(python: string, cwd: string, private handlers: Record<string, Handler>) {
    // Detached, so that the terminal's signals go to pi alone. It ends when its stdin closes.
    this.child = spawn(python, ["-P", "-m", "rlm.hosts.pi"], { cwd, detached: true });
    this.child.stdin.on("error", () => {}); // "close" says why.
    this.child.stderr.setEncoding("utf8").on("data", (text) => {
      this.stderr = (this.stderr + text).slice(-2000);
    });
    this.child.on("error", (error) => this.end(`${error.message}; run \`rlm setup pi\` again`));
    this.child.on("close", (code, signal) =>
      this.end(`its Python process ended (${signal ?? code}); try /reload\n${this.stderr}`),
    );
    createInterface({ input: this.child.stdout }).on("line", (line) => {
      // Python's start-up hooks may print before the wire is claimed.
      if (line.startsWith('{"')) void this.receive(JSON.parse(line));
    });
  }

  call(method: string, params: object = {}): Promise<any> {
    if (this.death) return Promise.reject(this.death);
    const reply = Promise.withResolvers<any>();
    this.waiting.set(++this.lastId, reply);
    this.send({ id: this.lastId, method, params });
    return reply.promise;
  }

  /** Resolves once the session is saved, with what Python had to say about that. */
  async close(): Promise<string> {
    this.stderr = "";
    this.child.stdin.end();
    await this.ended.promise;
    return this.stderr.trim();
  }

  private send(message: object) {
    if (this.child.stdin.writable) this.child.stdin.write(`${JSON.stringify(message)}\n`);
  }

  private async receive({ id, method, params, result, error }: any) {
    if (method === "abort") return this.serving.get(params.id)?.abort();
    if (!method) {
      const reply = this.waiting.get(id);
      this.waiting.delete(id);
      return error === undefined ? reply?.resolve(result) : reply?.reject(new Error(error));
    }
    const controller = new AbortController();
    if (id) this.serving.set(id, controller);
    try {
      const result = await this.handlers[method](params, controller.signal);
      if (id) this.send({ id, result });
    } catch (error) {
      if (id) this.send({ id, error: String(error) });
    } finally {
      this.serving.delete(id);
    }
  }

  private end(why: string) {
    this.death ??= new Error(why.trim());
    for (const reply of this.waiting.values()) reply.reject(this.death);
    for (const controller of this.serving.values()) controller.abort();
    this.ended.resolve();
  }
}
