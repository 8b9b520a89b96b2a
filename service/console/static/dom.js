export const byId = (id) => document.getElementById(id);

/** Children that are strings become text, never markup. Those that are false, null or undefined are left out. */
export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter(Boolean));
  return node;
}

/** Writes only a change, since a screen reader announces every write to a live region. */
export function say(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text;
}

/** Replaces a list that is polled, and keeps the keyboard's place in it: on the same button, or else on the heading. */
export function redraw(parent, children) {
  const old = parent.children;
  const same = children.length === old.length && children.every((node, index) => node.isEqualNode(old[index]));
  if (same || parent.querySelector("[aria-disabled=true]")) return;
  const focused = parent.contains(document.activeElement) && document.activeElement.id;
  parent.replaceChildren(...children);
  if (focused) (byId(focused) ?? parent.closest("section").querySelector("h2")).focus({ preventScroll: true });
}

/** Runs what a button stands for, once at a time, and shows a failure in the element `errorId`. */
export async function act(button, errorId, action) {
  if (button.ariaDisabled === "true") return;
  // Unlike `disabled`, this leaves the focus where it is.
  button.ariaDisabled = "true";
  say(errorId, "");
  try {
    await action();
  } catch (error) {
    say(errorId, error.message);
  } finally {
    button.ariaDisabled = null;
  }
}
