// A prompt's arguments, whole. What is too large to lay out at once comes in parts, and says how much is left.

import { el, literal, plural } from "./dom.js";

const CHARACTERS_AT_ONCE = 20_000;
const ARGUMENTS_AT_ONCE = 100;
const LONG_VALUE = 300;

function inParts(items, size, noun, render, start = 0) {
  const end = start + size;
  const nodes = render(items.slice(start, end));
  if (end >= items.length) return nodes;
  const more = el("button.rest", `Show more (${plural(items.length - end, noun)} not shown)`);
  more.onclick = () => more.replaceWith(...inParts(items, size, noun, render, end));
  return [...nodes, more];
}

function textOf(text, options) {
  return inParts(text, CHARACTERS_AT_ONCE, "character", (part) => [el("span", literal(part, options))]);
}

function row([name, value]) {
  const isLong = value.length > LONG_VALUE;
  return [
    el("dt", textOf(name), isLong && el("small", plural(value.length, "character"))),
    // Only indentation breaks lines: a break within a string is `\n` in JSON.
    el("dd", { tabIndex: isLong ? 0 : -1 }, textOf(value, { keepLines: true })),
  ];
}

/** `named` holds each name with its value as JSON text, in which numbers have kept their digits. */
export function argumentRows(named) {
  return inParts(named, ARGUMENTS_AT_ONCE, "argument", (part) => part.flatMap(row));
}
