// The address holds the page and all of its filters, so a link or a reload shows just what it says.

import { searchOf } from "./api.js";
import { update } from "./state.js";

export function address() {
  const [page, ...search] = location.hash.slice(1).split("?");
  return { page, query: Object.fromEntries(new URLSearchParams(search.join("?"))) };
}

export const href = (page, query = {}) => `#${page}${searchOf(query) && "?"}${searchOf(query)}`;

export function setQuery(query) {
  history.replaceState(null, "", href(address().page, query));
  update({});
}
