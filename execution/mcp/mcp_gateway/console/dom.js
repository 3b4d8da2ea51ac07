// Views are plain descriptions, and `patch` alone makes the page match them. It parses no markup, so text stays text.

/**
 * `h("td.mono", { colspan: 2 }, "text", child)`. The attributes may be left out, and empty children are.
 * `key` names a child among its siblings, so that one thing's element is never reused for another.
 * `after(element)` runs each time that the page has been patched.
 */
export function h(spec, ...rest) {
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  const children = rest.flat(Infinity).filter((child) => child || child === 0);
  return new View(spec, attributes, children);
}

class View {
  constructor(spec, attributes, children) {
    Object.assign(this, { spec, attributes, children });
  }
}

// By node, its key and the attributes that it was last given.
const drawn = new WeakMap();

function create(view) {
  if (!(view instanceof View)) return document.createTextNode("");
  const [tag, ...classes] = view.spec.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  return element;
}

function setAttribute(element, name, value) {
  if (name === "key" || name === "after") return;
  if (name.startsWith("on") || name === "value") element[name] = value ?? "";
  // The content security policy forbids the attribute, and allows the property.
  else if (name === "style") element.style.cssText = value ?? "";
  else if (value === false || value === undefined || value === null) element.removeAttribute(name);
  else element.setAttribute(name, value === true ? "" : value);
}

function patchChildren(parent, views, hooks) {
  const old = new Map([...parent.childNodes].map((node) => [drawn.get(node)?.key, node]));
  const counts = new Map();
  const pairs = views.map((view) => {
    const kind = view instanceof View ? `${view.spec} ${view.attributes.key ?? ""}` : "";
    counts.set(kind, (counts.get(kind) ?? 0) + 1);
    const key = `${counts.get(kind)} ${kind}`;
    return [old.get(key) ?? create(view), view, key];
  });
  const kept = new Set(pairs.map(([node]) => node));
  for (const node of [...parent.childNodes]) if (!kept.has(node)) node.remove();
  let next = parent.firstChild;
  for (const [node, view, key] of pairs) {
    // A node that stays in its place keeps the keyboard's focus.
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
    const before = drawn.get(node)?.attributes ?? {};
    drawn.set(node, { key, attributes: view.attributes });
    if (!(view instanceof View)) {
      if (node.data !== String(view)) node.data = view;
      continue;
    }
    patchChildren(node, view.children, hooks);
    for (const name in { ...before, ...view.attributes }) {
      if (before[name] !== view.attributes[name]) setAttribute(node, name, view.attributes[name]);
    }
    if (view.attributes.after) hooks.push(() => view.attributes.after(node));
  }
}

export function patch(root, ...views) {
  const hooks = [];
  patchChildren(root, h("div", views).children, hooks);
  for (const hook of hooks) hook();
}
