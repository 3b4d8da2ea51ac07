// A prompt's arguments, whole. What is too large to lay out at once comes in parts, and says how much is left.

import { el, literal, plural } from "./dom.js";

const CHARACTERS_AT_ONCE = 20_000;
const ARGUMENTS_AT_ONCE = 100;
const LONG_TEXT = 300;

function inParts(items, noun, render, size, start = 0, end = size) {
  const nodes = render(items.slice(start, end));
  if (end >= items.length) return nodes;
  const more = el("button.rest", `Show more (${plural(items.length - end, noun)} not shown)`);
  more.onclick = () => more.replaceWith(...inParts(items, noun, render, size, end, end + size));
  return [...nodes, more];
}

function rows(named) {
  // Each odd character may become an element, so the long texts share one allowance or they could freeze the page.
  const longTexts = named.flat().filter((text) => text.length > LONG_TEXT).length;
  const share = Math.max(LONG_TEXT, Math.floor(CHARACTERS_AT_ONCE / (longTexts || 1)));
  const textOf = (text, options) =>
    inParts(text, "character", (part) => [el("span", literal(part, options))], CHARACTERS_AT_ONCE, 0, share);
  return named.flatMap(([name, value]) => {
    const isLong = value.length > LONG_TEXT;
    return [
      el("dt", textOf(name), isLong && el("small", plural(value.length, "character"))),
      // Only indentation breaks lines: a break within a string is `\n` in JSON.
      el("dd", isLong ? { tabIndex: 0 } : {}, textOf(value, { keepLines: true })),
    ];
  });
}

/** `named` holds each name with its value as JSON text, in which numbers have kept their digits. */
export const argumentRows = (named) => inParts(named, "argument", rows, ARGUMENTS_AT_ONCE);
