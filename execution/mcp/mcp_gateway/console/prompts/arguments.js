// A prompt's arguments, whole and unclipped. What is too large to lay out at once comes in parts, and says so.

import { h } from "../dom.js";
import { button } from "../parts.js";
import { update } from "../state.js";
import { amount, literal, plural } from "../text.js";

const CHARACTERS_AT_ONCE = 20_000;
const ARGUMENTS_AT_ONCE = 100;
const LONG_TEXT = 300;
// A zero too many is easily missed.
const LARGE_NUMBER = /^\d{5,24}(\.\d+)?$/;

/**
 * `named` holds each name with its value as JSON text, in which numbers have kept their digits.
 * `extra` counts, for each long thing, how much more of it the operator has asked for.
 */
export function argumentList(named, extra) {
  let isWhole = true;
  const inParts = (id, items, noun, first, step, view) => {
    const end = first + (extra[id] ?? 0);
    const showMore = () => update(extra, { [id]: (extra[id] ?? 0) + step });
    isWhole &&= end >= items.length;
    return [
      view(items.slice(0, end)),
      end < items.length && button(".rest", `Show more (${plural(items.length - end, noun)} not shown)`, showMore),
    ];
  };
  // Each odd character may become an element, so the long texts share one allowance or they could freeze the page.
  const longTexts = named.flat().filter((text) => text.length > LONG_TEXT).length;
  const share = Math.max(LONG_TEXT, Math.floor(CHARACTERS_AT_ONCE / (longTexts || 1)));
  const textOf = (id, text, options) =>
    inParts(id, text, "character", share, CHARACTERS_AT_ONCE, (part) => literal(part, options));
  const row = ([name, value], index) => [
    h("dt", textOf(`name ${index}`, name), value.length > LONG_TEXT && h("small", plural(value.length, "character"))),
    // Only indentation breaks lines: a break within a string is `\n` in JSON.
    h(
      "dd",
      textOf(`value ${index}`, value, { keepLines: true }),
      LARGE_NUMBER.test(value) && h("span.muted", `  (${amount(value)})`),
    ),
  ];
  const rows = inParts("all", named, "argument", ARGUMENTS_AT_ONCE, ARGUMENTS_AT_ONCE, (part) => part.map(row));
  return { view: h("dl.arguments", named.length ? rows : h("dt", "No arguments")), isWhole };
}
