// Uploads a model with its photos, and follows the builds.

import { json, send } from "./api.js";
import { act, byId, element, redraw } from "./dom.js";
import { tarOf } from "./tar.js";

const BUILDS_SHOWN = 5;
const ARCHIVE = /\.(zip|tar|tgz|gz|bz2|xz)$/i;
const STATE_CLASSES = { succeeded: "good", rejected: "bad", failed: "bad" };

const form = byId("build-form");
const { dataset, photos } = form.elements;

export function startBuilds(refresh) {
  form.onsubmit = (event) => {
    event.preventDefault();
    act(form.querySelector("button"), "builds-error", async () => {
      try {
        await submit();
      } finally {
        byId("upload").hidden = true;
      }
      await refresh();
    });
  };
}

export async function refreshBuilds() {
  const { builds } = await json("GET", "admin/builds");
  redraw(byId("build-list"), builds.slice(-BUILDS_SHOWN).reverse().map(row));
}

/** Not polled, since the server counts every file of every dataset. */
export async function refreshDatasets(chosen = dataset.value) {
  const { datasets } = await json("GET", "admin/datasets");
  const options = datasets.map(({ name, files }) => new Option(`${name} (${files} photos)`, name, false, name === chosen));
  dataset.replaceChildren(new Option("None", ""), ...options);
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
  const unfinished = state === "queued" || state === "running";
  const cancel = element("button", { id: `cancel-${id}`, ariaLabel: `Cancel the build of ${name}` }, "Cancel");
  cancel.onclick = () =>
    act(cancel, "builds-error", async () => {
      await send("DELETE", `admin/builds/${id}`);
      await refreshBuilds();
    });
  const line = element(
    "div",
    { className: "row" },
    element("span", {}, element("strong", {}, name), " ", engine && element("code", {}, engine)),
    element("span", { className: STATE_CLASSES[state] ?? "" }, state === "running" ? (stage ?? state) : state),
    unfinished && cancel,
  );
  const bar = unfinished && element("progress", { value: progress, ariaLabel: `Build of ${name}` });
  return element("li", {}, line, bar, detail && element("p", { className: "note" }, detail));
}
