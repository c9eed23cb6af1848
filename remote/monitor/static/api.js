// Sends requests to the monitor. Addresses are relative, so that the pages work through a tunnel on any port.

import { currentKey, noteAccepted } from "./key.js";

export class RequestError extends Error {
  /** `status` is 0 if the monitor did not answer at all. */
  constructor(status, text) {
    super(text);
    this.status = status;
  }

  /** Whether the error concerns the whole cluster or the viewer, and not just the thing that was asked for. */
  get isGeneral() {
    return [0, 401, 503].includes(this.status);
  }
}

export async function ask(path, query = {}, method = "GET") {
  const key = currentKey();
  if (!/^[!-~]+$/.test(key)) throw new RequestError(401, "you are signed out");
  let response, body;
  try {
    response = await fetch(`ui/${path}?${new URLSearchParams(query)}`, { method, headers: { "X-Xparl-Key": key }, signal: AbortSignal.timeout(20000) });
    body = await response.text();
  } catch {
    throw new RequestError(0, "the monitor does not answer");
  }
  if (response.status !== 401) noteAccepted(key);
  if (response.ok) return JSON.parse(body);
  const isOurs = response.headers.get("content-type") === "application/json";
  throw new RequestError(response.status, isOurs ? JSON.parse(body).error : `the monitor answered ${response.status}`);
}

/** Like `ask`, for data that the page can do without. It returns `{ error }` unless the error is general. */
export const askPart = (...request) =>
  ask(...request).catch((error) => {
    if (error.isGeneral) throw error;
    return { error: error.message };
  });
