// Signs in, and shows the page that the address names.

import { showAcl } from "./acl.js";
import { showAgents } from "./agents.js";
import { api, hasSession, signIn, signOut } from "./api.js";
import { showAudit } from "./audit.js";
import { $, literal, reporting, toast } from "./dom.js";
import { followPrompts, showPrompts } from "./prompts.js";

const LINK = "#sign-in=";
const ADMIN_PAGES = { agents: showAgents, acl: showAcl, audit: showAudit };
const signInPage = $("#sign-in");
let pages = {};

function showPage() {
  if (location.hash.startsWith(LINK)) return location.reload();
  const [wanted, query] = location.hash.slice(1).split("?");
  const current = Object.hasOwn(pages, wanted) ? wanted : "prompts";
  for (const link of document.querySelectorAll("nav a")) {
    const name = link.hash.slice(1);
    link.hidden = !pages[name];
    link.ariaCurrent = name === current ? "page" : null;
    $(link.hash).hidden = name !== current || !pages[name];
  }
  pages[current]?.(new URLSearchParams(query));
}

async function enter() {
  const operator = await api("/session");
  pages = { prompts: showPrompts, ...(operator.admin_of.length ? ADMIN_PAGES : {}) };
  $("#who").replaceChildren(...literal(operator.name));
  signInPage.hidden = true;
  $("nav").hidden = $("#account").hidden = false;
  showPage();
  followPrompts(operator.name);
}

async function start() {
  if (location.hash.startsWith(LINK)) {
    const code = location.hash.slice(LINK.length);
    history.replaceState(null, "", "/");
    await signIn(code).catch((error) => {
      if (!hasSession()) throw error;
      toast("That link no longer works. You are still signed in as before.");
    });
  }
  if (hasSession()) await enter();
}

$("form", signInPage).onsubmit = (event) => {
  event.preventDefault();
  reporting(signInPage, async () => {
    await signIn(event.target.token.value);
    event.target.reset();
    await enter();
  });
};
$("#sign-out").onclick = signOut;
addEventListener("hashchange", showPage);

await reporting(signInPage, start);
signInPage.hidden = Boolean(pages.prompts);
