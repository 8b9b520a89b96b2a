// The store's engines by model: read a report, activate, roll back.

import { json, send } from "./api.js";
import { act, byId, element, redraw } from "./dom.js";

export async function refreshEngines() {
  const [{ engines }, { models }] = await Promise.all([json("GET", "admin/engines"), json("GET", "admin/models")]);
  const names = [...new Set([...models, ...engines].map(({ name }) => name))].sort();
  const groups = names.map((name) => group(name, models.find((model) => model.name === name), engines));
  const none = element("p", { className: "empty" }, "The store has no engines yet. Build the first one.");
  redraw(byId("engine-list"), groups.length ? groups : [none]);
}

function group(name, model, engines) {
  const change = (verb, options) => send("POST", `admin/models/${encodeURIComponent(name)}/${verb}`, options);
  const served = ({ id }) => id === model?.engine || model?.history.includes(id);
  const own = engines.filter((engine) => engine.name === name || served(engine)).reverse();
  const hasEarlier = own.some((engine) => engine.id !== model?.engine && served(engine));
  const rollBack = hasEarlier && button(`rollback-${name}`, "Roll back", name, () => change("rollback"));
  const activate = ({ id }) => change("activate", { body: JSON.stringify({ engine: id }) });
  const rows = own.map((engine) => row(name, engine, engine.id === model?.engine, activate));
  const heading = element("div", { className: "row" }, element("h3", {}, name), rollBack);
  return element("div", {}, heading, element("ul", { ariaLabel: `Engines of ${name}` }, ...rows));
}

function row(name, engine, active, activate) {
  const { id, precision, backend, created, verdict } = engine;
  const built = new Date(created).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  const line = element(
    "div",
    { className: "row" },
    element("span", {}, element("code", {}, id), ` ${precision}, ${backend}, ${built}`),
    active && element("strong", { className: "good" }, "Active"),
    !verdict.passed && element("strong", { className: "bad" }, "Rejected"),
    !active && verdict.passed && button(`activate-${name}-${id}`, "Activate", id, () => activate(engine)),
    button(`report-${name}-${id}`, "Report", id, () => showReport(id)),
  );
  return element("li", {}, line, element("p", { className: "note" }, verdict.message));
}

function button(id, text, subject, action) {
  const node = element("button", { id, ariaLabel: `${text} ${subject}` }, text);
  node.onclick = () => act(node, "engines-error", action);
  return node;
}

async function showReport(id) {
  const page = await send("GET", `admin/engines/${id}/report.html`);
  // The frame is sandboxed: whatever a report holds, it runs no script and cannot reach the token.
  byId("report").querySelector("iframe").srcdoc = await page.text();
  byId("report").showModal();
}
