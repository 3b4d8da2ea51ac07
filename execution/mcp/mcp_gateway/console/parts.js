// What several pages are made of.

import { address, href, setQuery } from "./address.js";
import { h } from "./dom.js";
import { code, literal, moment, number, plural, sentence, subjectOf } from "./text.js";

const TYPING_MS = 200;
const TONES = {
  good: ["allowed", "approved", "active", "enforced", "pre_approve", "narrows", "ok"],
  bad: ["denied", "deny", "revoked", "unreadable", "error", "frozen", "suspended", "expired", "widens"],
  plain: ["allow", "cancelled", "unknown", "shadow"],
};

export function badge(word, tone = Object.keys(TONES).find((name) => TONES[name].includes(word)) ?? "warn") {
  return h(`span.badge.${tone}`, literal(word === "pre_approve" ? "pre-approve" : word.replaceAll("_", " ")));
}

export const button = (spec, label, onclick, more = {}) =>
  h(`button${spec}`, { type: "button", onclick, ...more }, label);
export const notice = (tone, ...content) =>
  h(`div.notice.${tone}`, { role: tone === "bad" ? "alert" : "status" }, content);
export const empty = (...content) => h("p.empty", content);
export const heading = (title, ...beside) => h("div.heading", h("h1", { tabindex: -1 }, title), beside);
export const actions = (...buttons) => h("div.actions", buttons);

export const section = (title, content, ...beside) =>
  h("section", { key: title, "aria-label": title }, h("div.heading", h("h2", title), beside), content);

/** Pairs of a name and what to show. Those with nothing to show are left out. */
export const facts = (pairs) =>
  h(
    "dl.facts",
    pairs
      .filter(([, value]) => value && value.length !== 0)
      .map(([name, value]) => [h("dt", literal(name)), h("dd", value)]),
  );

export const agentLink = (agent) =>
  agent ? h("a", { href: href("agent", { name: agent }) }, literal(agent)) : h("span.muted", subjectOf(agent));
export const runLink = (record, label = code(record.run_id)) =>
  record.run_id && h("a", { href: href("run", { id: record.run_id }) }, label);

/** Shows `view(data)` once it has come, and says so if it failed or is out of date. */
export function whenLoaded({ data, error, loadedAt }, view) {
  const isShown = data && !(error?.status < 500);
  const since = isShown && [" What follows is from ", moment(loadedAt, { full: true }), "."];
  return [
    error && notice("bad", sentence(error.message), since),
    isShown ? view(data) : !error && h("p.loading", { role: "status" }, "Loading…"),
  ];
}

/**
 * A column has a `title` and a `cell(row)`, and may have a `kind` (a class) and a `head` in place of the title.
 * On a phone each row becomes a block, and a cell is labelled by its title unless its kind is `lead` or `wide`.
 */
export function table(columns, rows, keyOf = () => "") {
  const spec = (tag, { kind }) => (kind ? `${tag}.${kind}` : tag);
  const cells = (row) => columns.map((it) => h(spec("td", it), { "data-title": it.title }, it.cell(row)));
  return h(
    "table",
    h(
      "thead",
      h(
        "tr",
        columns.map((it) => h(spec("th", it), { scope: "col", "aria-sort": it.order }, it.head ?? it.title)),
      ),
    ),
    h(
      "tbody",
      rows.map((row) => h("tr", { key: keyOf(row) }, cells(row))),
    ),
  );
}

export function pager(shown, total, size, noun) {
  const { page, query } = address();
  const offset = Number(query.offset) || 0;
  const link = (label, to) => h("a.button", { key: label, href: href(page, { ...query, offset: to }) }, label);
  return h(
    "div.foot",
    h(
      "span.muted",
      { role: "status" },
      shown < total && shown > 0 && `${number(offset + 1)} to ${number(offset + shown)} of `,
      plural(total, noun),
    ),
    actions(
      offset > 0 && link("Previous", Math.max(0, offset - size)),
      offset + size < total && link("Next", offset + size),
    ),
  );
}

export const field = (label, name, more = {}) =>
  h(
    more.type === "search" ? "label.wide" : "label",
    { key: name },
    label,
    h("input", { name, autocomplete: "off", autocapitalize: "none", spellcheck: "false", ...more }),
  );

/** `options` holds each value with its label. */
export const choice = (label, name, options, value) =>
  h(
    "label",
    { key: name },
    label,
    h(
      "select",
      { name, value: value ?? options[0][0] },
      options.map(([it, text]) => h("option", { key: it, value: it }, text)),
    ),
  );

let typingTimer;

/** Puts its fields into the address on Enter, and when typing pauses. `kept` stays there too. */
export function filters(kept, ...fields) {
  const apply = (event) => {
    event.preventDefault();
    const form = event.currentTarget;
    const run = () => form.isConnected && setQuery({ ...kept, ...Object.fromEntries(new FormData(form)) });
    clearTimeout(typingTimer);
    if (event.type === "submit" || event.target.matches("select")) run();
    else typingTimer = setTimeout(run, TYPING_MS);
  };
  return h("form.bar", { role: "search", oninput: apply, onsubmit: apply }, fields, h("button", { hidden: true }));
}

/** A modal dialog for as long as the view has it. Afterwards the keyboard is back where it was. */
export function dialog(spec, attributes, ...content) {
  const after = (element) => {
    if (element.open || element.hasOpened) return;
    element.hasOpened = true;
    opener = opener?.isConnected && document.activeElement === document.body ? opener : document.activeElement;
    element.showModal();
  };
  return h(`dialog${spec}`, { ...attributes, after }, content);
}

let opener = null;

export function restoreFocus() {
  if (!opener || document.querySelector("dialog")) return;
  (opener.isConnected && opener !== document.body ? opener : document.querySelector("h1"))?.focus({
    preventScroll: true,
  });
  opener = null;
}

let lastClicked = null;

/** The second click of a double click was not aimed at a button that the first one brought up. */
function ignoreStrayClick(event) {
  const clicked = event.target.closest("dialog button");
  if (event.detail < 2) lastClicked = clicked;
  if (!clicked || clicked === lastClicked) return;
  event.preventDefault();
  event.stopPropagation();
}

addEventListener("click", ignoreStrayClick, true);
