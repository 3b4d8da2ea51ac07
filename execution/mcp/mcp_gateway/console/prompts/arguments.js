// A prompt's arguments, whole and unclipped. What is too large to lay out at once comes in parts, and says so.

import { h } from "../dom.js";
import { button } from "../parts.js";
import { amount, literal, plural } from "../text.js";

const CHARACTERS_AT_ONCE = 20_000;
const ARGUMENTS_AT_ONCE = 100;
const LONG_TEXT = 300;
// A zero too many is easily missed.
const LARGE_NUMBER = /^\d{5,24}(\.\d+)?$/;

/**
 * `named` holds each name with its value as JSON text, in which numbers have kept their digits.
 * `scale` multiplies how much is laid out, and `showMore` is to raise it.
 */
export function argumentList(named, scale, showMore) {
  let isWhole = true;
  const inParts = (items, noun, atOnce, view) => {
    const left = items.length - atOnce * scale;
    isWhole &&= left <= 0;
    return [
      view(items.slice(0, atOnce * scale)),
      left > 0 && button(".rest", `Show more (${plural(left, noun)} not shown)`, showMore),
    ];
  };
  // Each odd character may become an element, so the long texts share one allowance or they could freeze the page.
  const longTexts = named.flat().filter((text) => text.length > LONG_TEXT).length;
  const share = Math.max(LONG_TEXT, Math.floor(CHARACTERS_AT_ONCE / (longTexts || 1)));
  const textOf = (text, options) => inParts(text, "character", share, (part) => literal(part, options));
  const row = ([name, value]) => [
    h("dt", textOf(name), value.length > LONG_TEXT && h("small", plural(value.length, "character"))),
    // Only indentation breaks lines: a break within a string is `\n` in JSON.
    h("dd", textOf(value, { keepLines: true }), LARGE_NUMBER.test(value) && h("span.muted", `  (${amount(value)})`)),
  ];
  const rows = inParts(named, "argument", ARGUMENTS_AT_ONCE, (part) => part.map(row));
  return { view: h("dl.arguments", named.length ? rows : h("dt", "No arguments")), isWhole };
}
