// Signs in, and draws the page that the address names.

import { address, href } from "./address.js";
import { endSessions, fetched, hasSession, hasUnendedSession, isLink, signIn, signOut } from "./api.js";
import { h } from "./dom.js";
import { formDialog } from "./form.js";
import { aclPage } from "./pages/acl.js";
import { agentPage } from "./pages/agent.js";
import { auditPage } from "./pages/audit.js";
import { callPage } from "./pages/call.js";
import { fleetPage } from "./pages/fleet.js";
import { runPage } from "./pages/run.js";
import { button, field, notice, restoreFocus } from "./parts.js";
import { followPrompts } from "./prompts/feed.js";
import { promptsPage } from "./prompts/list.js";
import { sheetDialog } from "./prompts/sheet.js";
import { show, state, toast, update } from "./state.js";
import { code, literal, plural, sentence } from "./text.js";

const SESSION_CHECK_MS = 60_000;
const TABS = { prompts: "Prompts", agents: "Agents", acl: "ACL", audit: "Audit" };
// Each with the tab that it is under.
const ADMIN_PAGES = {
  agents: [fleetPage, "agents"],
  agent: [agentPage, "agents"],
  acl: [aclPage, "acl"],
  audit: [auditPage, "audit"],
  run: [runPage, "audit"],
  call: [callPage, "audit"],
};

const brand = () =>
  h("span.brand", h("img", { src: "/console/icon.svg", alt: "", width: 24, height: 24 }), "grantgate");

function signInPage() {
  const onsubmit = (event) => {
    event.preventDefault();
    signIn(event.target.token.value).then(
      () => update({ signedOut: null }),
      (error) => update({ signedOut: error.message }),
    );
  };
  return h(
    "form.card.narrow",
    { onsubmit },
    h("h1", { tabindex: -1 }, "Sign in"),
    state.signedOut && notice("bad", sentence(state.signedOut)),
    hasUnendedSession() &&
      notice(
        "warn",
        "Your session is valid until the server hears that you signed out. Keep this page open: it goes on trying.",
      ),
    h("p.muted", "Paste your operator token, or a link from ", code("grantgate operator link NAME"), "."),
    field("Token or link", "token", { type: "password", required: true }),
    h("button.primary", "Sign in"),
  );
}

function signedIn(operator) {
  const { page, query } = address();
  const isAdmin = operator.admin_of.length > 0;
  const [view, tab] = isAdmin && Object.hasOwn(ADMIN_PAGES, page) ? ADMIN_PAGES[page] : [promptsPage, "prompts"];
  const waiting = state.prompts?.length ?? 0;
  const tabLink = (name) =>
    h(
      "a",
      { href: href(name), "aria-current": name === tab && "page" },
      TABS[name],
      name === "prompts" && waiting > 0 && h("span.count", waiting),
    );
  return [
    h(
      "header",
      brand(),
      h("nav", { "aria-label": "Pages" }, (isAdmin ? Object.keys(TABS) : ["prompts"]).map(tabLink)),
      h("span.account", literal(operator.name), button(".quiet", "Sign out", signOut)),
    ),
    state.outage && h("p.banner", { role: "alert" }, sentence(state.outage)),
    h("main", { key: `${view.name} ${query.name ?? query.id}`, after: restoreFocus }, view(query)),
    h(
      "div.messages",
      { role: "status" },
      state.toast && h("p.toast", state.toast),
      tab !== "prompts" &&
        waiting > 0 &&
        h("a.waiting-link", { href: href("prompts") }, `${plural(waiting, "call")} waiting for an answer`),
    ),
    state.form && formDialog(state.form),
    state.sheet && sheetDialog(state.sheet),
  ];
}

function wholePage() {
  const session = hasSession() && fetched("/session", {}, () => SESSION_CHECK_MS);
  state.operator = session ? session.data : null;
  followPrompts();
  document.title = state.prompts?.length ? `(${state.prompts.length}) grantgate` : "grantgate";
  if (state.operator) return signedIn(state.operator);
  const outage =
    session.error && notice("warn", sentence(session.error.message), " You are still signed in. Trying again…");
  return [h("header", brand()), h("main", session ? outage : signInPage())];
}

async function followLink() {
  const link = location.hash;
  history.replaceState(null, "", "/");
  await signIn(link).catch((error) => {
    if (hasSession()) toast("That link did not work. You are still signed in as before.");
    else state.signedOut = error.message;
  });
}

addEventListener("hashchange", ({ oldURL, newURL }) => {
  if (isLink(location.hash)) return location.reload();
  update({ sheet: null, form: null });
  if (oldURL.split("?")[0] === newURL.split("?")[0] && document.activeElement.matches("th a")) return;
  scrollTo(0, 0);
  queueMicrotask(() => document.activeElement === document.body && document.querySelector("h1")?.focus());
});

if (isLink(location.hash)) await followLink();
endSessions();
show(wholePage);
