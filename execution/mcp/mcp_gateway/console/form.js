// The dialog behind every change: it says what will happen, takes a reason, sends once, and shows a failure in place.

import { h } from "./dom.js";
import { actions, button, dialog, field, notice } from "./parts.js";
import { refresh, state, toast, update } from "./state.js";
import { sentence } from "./text.js";

/**
 * `body(form)` and `action(form)` give the content and the button's label, or are those themselves.
 * `submit(values, form)` returns what to tell the operator, or nothing to keep the dialog open for another step.
 */
export const openForm = (form) => update({ form: { ...form, key: performance.now(), problem: null, isBusy: false } });

export const reasonField = (more) =>
  field("Reason", "reason", { required: true, maxlength: 1000, autocapitalize: "sentences", ...more });

async function send(form, values) {
  if (form.isBusy) return;
  update(form, { isBusy: true, problem: null });
  try {
    const done = await form.submit(values, form);
    if (done) {
      await refresh();
      if (state.form === form) update({ form: null });
      toast(done);
    }
  } catch (error) {
    const doubt = error.status < 500 ? "" : ", so the change may or may not have been made";
    update(form, { problem: error.message + (error.status === 503 ? "" : doubt), status: error.status });
    if (state.form !== form) toast(sentence(`${form.title} failed: ${form.problem}`));
    refresh();
  }
  update(form, { isBusy: false });
}

export function formDialog(form) {
  const of = (part) => (typeof part === "function" ? part(form) : part);
  const close = () => state.form === form && update({ form: null });
  // A slip of Escape must not lose a long edit.
  const oncancel = (event) => form.hasEdits && event.preventDefault();
  const onsubmit = (event) => {
    event.preventDefault();
    send(form, Object.fromEntries(new FormData(event.target)));
  };
  return dialog(
    form.isWide ? ".form.wide" : ".form",
    { key: form.key, "aria-label": form.title, onclose: close, oncancel },
    h(
      "form",
      { onsubmit, oninput: () => form.oninput?.(form) },
      h("h2", form.title),
      h("div.form-body", of(form.body)),
      h(
        "div.form-foot",
        form.problem && notice("bad", sentence(form.problem)),
        actions(
          button("", "Cancel", close),
          h(
            form.isDangerous ? "button.primary.danger" : "button.primary",
            { "aria-disabled": form.isBusy && "true" },
            form.isBusy ? "Sending…" : of(form.action),
          ),
        ),
      ),
    ),
  );
}
