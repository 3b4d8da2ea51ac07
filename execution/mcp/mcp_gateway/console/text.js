// How text, numbers and times are shown.

import { h } from "./dom.js";

const INVISIBLE = String.raw`[\p{C}\p{Z}\p{Default_Ignorable_Code_Point}\u2800]`;
const FOREIGN = String.raw`(?:(?!${INVISIBLE})[^\0-\x7f])+`;
const UNUSUAL = new RegExp(`((?! )${INVISIBLE}|${FOREIGN}(?: +${FOREIGN})*)`, "u");
const IS_INVISIBLE = new RegExp(`^${INVISIBLE}`, "u");

/**
 * Shows `value` as it is. Invisible characters become marked escapes. Other runs of non-ASCII text are isolated, so
 * that right-to-left letters cannot reorder the digits beside them.
 */
export function literal(value, { keepLines = false } = {}) {
  return String(value ?? "")
    .split(UNUSUAL)
    .map((part, index) => {
      if (index % 2 === 0 || (keepLines && part === "\n")) return part;
      if (!IS_INVISIBLE.test(part)) return h("bdi", part);
      return h("mark", `\\u{${part.codePointAt(0).toString(16)}}`);
    });
}

export const isUnusual = (text) => UNUSUAL.test(text.replaceAll("\n", ""));
export const code = (value) => h("code", literal(value));

/** One of the server's sentences, whose commands are in backticks. */
export const prose = (text) =>
  String(text ?? "")
    .split("`")
    .map((part, index) => (index % 2 ? code : literal)(part));

/** The same, standing alone. Only a plain word is capitalised, never a subject or a tool. */
export const sentence = (text) =>
  prose(
    text
      .replace(
        /^(the|this|that|its?|an?|no|nothing|there|run|see|set|let|once)(?= )/,
        (word) => word[0].toUpperCase() + word.slice(1),
      )
      .replace(/(?<![.?…])$/, "."),
  );

export const number = (value) => value.toLocaleString("en-US");
export const plural = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
/** Groups the digits of a sum that came as text, and so rounds nothing. */
export const amount = (digits) => digits.replace(/^\d+/, (whole) => number(BigInt(whole)));
export const subjectOf = (agent) => agent || "(no subject)";
export const labelOf = (call) => `${call.mcp_server}:${call.tool_name}`;

const FORMAT = {
  month: "short",
  day: "numeric",
  hour: "2-digit",
  minute: "2-digit",
  second: "2-digit",
  hourCycle: "h23",
};
const CLOCK = new Intl.DateTimeFormat(undefined, FORMAT);
const FULL_CLOCK = new Intl.DateTimeFormat(undefined, { ...FORMAT, year: "numeric", timeZoneName: "short" });
export const ZONE = CLOCK.resolvedOptions().timeZone;

/** In the browser's time zone. Without `full`, a heading must name that. */
export function moment(iso, { full = false } = {}) {
  const date = new Date(iso ?? NaN);
  if (isNaN(date)) return null;
  const isThisYear = date.getFullYear() === new Date().getFullYear();
  return h("time", { datetime: iso, title: iso }, (full || !isThisYear ? FULL_CLOCK : CLOCK).format(date));
}
