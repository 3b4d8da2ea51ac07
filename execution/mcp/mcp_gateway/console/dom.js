// Builds the page from nodes. Nothing here parses markup, so text from agents and servers stays text.

export const $ = (selector, root = document) => root.querySelector(selector);

/** `el("td.mono", { colSpan: 2 }, "text", node)`. The properties may be left out, and empty children are. */
export function el(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  if (children[0]?.constructor === Object) Object.assign(node, children.shift());
  node.append(...children.flat().filter(Boolean));
  return node;
}

const INVISIBLE = String.raw`[\p{C}\p{Z}\p{Default_Ignorable_Code_Point}\u2800]`;
const FOREIGN = String.raw`(?:(?!${INVISIBLE})[^\0-\x7f])+`;
const UNUSUAL = new RegExp(`((?! )${INVISIBLE}|${FOREIGN}(?: +${FOREIGN})*)`, "u");
const IS_INVISIBLE = new RegExp(`^${INVISIBLE}`, "u");

/**
 * Nodes that show `value` as it is. Invisible characters become marked escapes. Other runs of non-ASCII text are
 * isolated, so that right-to-left letters cannot reorder the digits beside them.
 */
export function literal(value, { keepLines = false } = {}) {
  return String(value ?? "")
    .split(UNUSUAL)
    .map((part, index) => {
      if (index % 2 === 0 || (keepLines && part === "\n")) return part;
      if (!IS_INVISIBLE.test(part)) return el("bdi", part);
      return el("mark", `\\u{${part.codePointAt(0).toString(16)}}`);
    });
}

export const badge = (word) => el("span.badge", { title: word }, literal(String(word).replaceAll("_", "-")));
export const number = (value) => value.toLocaleString(undefined, { maximumFractionDigits: 18 });
export const plural = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const pairs = (entries) =>
  entries.flatMap(([name, value]) => [el("dt", literal(name)), el("dd", literal(value))]);

const CLOCK = new Intl.DateTimeFormat(undefined, {
  month: "short",
  day: "numeric",
  hour: "2-digit",
  minute: "2-digit",
  second: "2-digit",
  hourCycle: "h23",
});

export function moment(iso) {
  const date = new Date(iso ?? NaN);
  return isNaN(date) ? "" : el("time", { dateTime: iso, title: iso }, CLOCK.format(date));
}

let toastTimer;

export function toast(message) {
  $("#toast").replaceChildren(...literal(message));
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => $("#toast").replaceChildren(), 6000);
}

export function confirmed(question, action) {
  const dialog = $("#confirm");
  $("#confirm-question").replaceChildren(...literal(question));
  $(".danger", dialog).textContent = action;
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "yes")));
}

/** Runs `action`, and shows its failure in the `.problem` of `root`. */
export async function reporting(root, action) {
  const problem = $(".problem", root);
  problem.replaceChildren();
  try {
    await action();
  } catch (error) {
    if (error.name === "AbortError") return;
    problem.replaceChildren(...literal(error.message));
    problem.scrollIntoView({ block: "nearest" });
  }
}

/** A function that calls `load(signal)`, and abandons the call before. A slow answer never replaces a newer one. */
export function latest(root, load) {
  let controller;
  return (...rest) => {
    controller?.abort();
    controller = new AbortController();
    return reporting(root, () => load(controller.signal, ...rest));
  };
}

/** Calls `search` on Enter, and when typing pauses. */
export function onSearch(form, search) {
  let timer;
  form.oninput = form.onsubmit = (event) => {
    event.preventDefault();
    clearTimeout(timer);
    timer = setTimeout(search, event.type === "submit" ? 0 : 200);
  };
}
