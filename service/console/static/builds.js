// Uploads a model with its photos, and follows the builds.

import { json, send } from "./api.js";
import { act, byId, element, redraw } from "./dom.js";
import { tarOf } from "./tar.js";

const FINISHED_SHOWN = 3;
const ARCHIVE = /\.(zip|tar|tgz|gz|bz2|xz)$/i;
const STATE_CLASSES = { succeeded: "good", rejected: "bad", failed: "bad" };

const isFinished = ({ state }) => state !== "queued" && state !== "running";
const form = byId("build-form");
const { dataset, photos } = form.elements;

export function startBuilds() {
  form.onsubmit = (event) => {
    event.preventDefault();
    act(form.querySelector("button"), "builds-error", async () => {
      try {
        await submit();
      } finally {
        byId("upload").hidden = true;
      }
      await refreshBuilds();
      byId("build-list").firstChild.scrollIntoView({ block: "nearest" });
    });
  };
}

export async function refreshBuilds() {
  const { builds } = await json("GET", "admin/builds");
  const recent = builds.filter(isFinished).slice(-FINISHED_SHOWN);
  const shown = builds.filter((build) => !isFinished(build) || recent.includes(build));
  redraw(byId("build-list"), shown.reverse().map(row));
}

/** Not polled, since the server counts every file of every dataset. */
export async function refreshDatasets(chosen = "") {
  const { datasets } = await json("GET", "admin/datasets");
  const options = datasets.map(({ name, files }) => new Option(`${name} (${files} photos)`, name));
  dataset.replaceChildren(new Option("None", ""), ...options);
  dataset.value = chosen;
}

async function submit() {
  if (photos.files.length) await uploadPhotos([...photos.files]);
  const body = new FormData(form);
  body.delete("photos");
  body.set("activate", form.elements.activate.checked);
  await send("POST", "admin/builds", { body, onProgress: progressOf("Uploading the model") });
}

async function uploadPhotos(files) {
  const name = `photos-${new Date().toISOString().slice(0, 19).replaceAll(":", "")}`;
  const body = files.length === 1 && ARCHIVE.test(files[0].name) ? files[0] : tarOf(files);
  await send("PUT", `admin/datasets/${name}`, { body, onProgress: progressOf("Uploading the photos") });
  // If the model is refused, the next try need not send the photos again.
  photos.value = "";
  await refreshDatasets(name);
}

function progressOf(text) {
  const [caption, bar] = byId("upload").children;
  byId("upload").hidden = false;
  caption.textContent = text;
  bar.value = 0;
  return (fraction) => (bar.value = fraction || 0);
}

function row({ id, name, state, stage, progress, engine, detail }) {
  const finished = isFinished({ state });
  const cancel = element("button", { id: `cancel-${id}`, ariaLabel: `Cancel the build of ${name}` }, "Cancel");
  cancel.onclick = () => act(cancel, "engines-error", () => send("DELETE", `admin/builds/${id}`));
  const line = element(
    "div",
    { className: "row" },
    element("span", {}, "Build of ", element("strong", {}, name), " ", engine && element("code", {}, engine)),
    element("span", { className: STATE_CLASSES[state] ?? "" }, state === "running" ? (stage ?? state) : state),
    !finished && cancel,
  );
  const bar = !finished && element("progress", { value: progress, ariaLabel: `Build of ${name}` });
  // An engine's verdict already stands beside the engine.
  const explained = detail && state !== "succeeded";
  return element("li", {}, line, bar, explained && element("p", { className: "note" }, detail));
}
