// Sends a photo to a model and draws what it finds.

import { credentials, json, POLLED, send } from "./api.js";
import { byId, complain, element, offer, say } from "./dom.js";
import { shapes } from "./shapes.js";

const CHOSEN = "trtserve-model";

const image = byId("picture").querySelector("img");
let models = [];
let photo = null;
let picture = null;
let answer = null;
let latest = 0;
let refused;

export function startPhoto(refresh) {
  byId("photo-file").onchange = (event) => choose(event.target.files[0]);
  byId("model").onchange = () => {
    sessionStorage.setItem(CHOSEN, byId("model").value);
    detect();
  };
  byId("threshold").oninput = draw;
  byId("key-form").onsubmit = async (event) => {
    event.preventDefault();
    credentials.set("key", byId("key").value);
    await refresh();
    say("photo-error", byId("key-form").hidden ? "" : "The server refused that API key.");
  };
  const section = byId("photo");
  section.ondragover = (event) => {
    event.preventDefault();
    byId("stage").classList.add("dropping");
  };
  section.ondragleave = () => byId("stage").classList.remove("dropping");
  section.ondrop = (event) => {
    event.preventDefault();
    byId("stage").classList.remove("dropping");
    byId("photo-file").files = event.dataTransfer.files;
    choose(event.dataTransfer.files[0]);
  };
  document.onpaste = (event) => choose(event.clipboardData.files[0]);
}

/** Takes up what an outage broke off. The server that is back may have another key, or none. */
export function resumePhoto() {
  refused = undefined;
  if (!answer) detect();
}

export async function refreshModels() {
  const secret = credentials.for("v1/models");
  // Asking again every second would fill the server's log.
  if (secret === refused) return;
  let needsKey = false;
  let listed = [];
  try {
    listed = (await json("GET", "v1/models", POLLED)).models;
  } catch (error) {
    if (error.status !== 401) throw error;
    needsKey = true;
  }
  refused = needsKey ? secret : undefined;
  const select = byId("model");
  const before = chosenModel();
  models = listed;
  const describe = (model) => `${model.name} (${model.precision}, ${model.backend})`;
  // The choice is kept apart from the list, which a server that is starting gives only in part.
  const name = sessionStorage.getItem(CHOSEN) ?? select.value;
  offer(select, models.map((model) => new Option(describe(model), model.name)), name);
  select.disabled = !models.length;
  byId("key-form").hidden = !needsKey;
  const empty = needsKey ? "This server needs its API key." : "No model is served yet. Build one below.";
  say("photo-hint", models.length ? "Drop a photo here, paste one, or choose one above." : empty);
  const engine = chosenModel()?.engine;
  if (engine !== before?.engine) detect();
  // An engine may come and go between two lists. A canary's answer looks the same, so this is done only once.
  else if (answer && answer.engine !== engine && !answer.repeated) detect({ repeated: true });
}

function chosenModel() {
  return models.find((model) => model.name === byId("model").value);
}

function choose(file) {
  if (!file) return;
  photo = file;
  picture = null;
  // The first model is chosen by being used, though the list was never touched.
  if (chosenModel()) sessionStorage.setItem(CHOSEN, chosenModel().name);
  detect();
}

async function detect({ repeated = false } = {}) {
  const [ticket, model, body] = [++latest, chosenModel(), photo];
  show(null);
  say("photo-error", "");
  if (!body || !model) return;
  say("photo-summary", "Detecting…");
  const path = `v1/models/${encodeURIComponent(model.name)}/detect`;
  try {
    // A weaker box never suppresses a stronger one, so one reply serves every position of the slider.
    const reply = await json("POST", `${path}?conf=${byId("threshold").min}&mask=polygons`, { body });
    // The picture is the one that the model saw: browsers show some formats sideways and others not at all.
    // No score is above 1, so the server draws no boxes on it.
    const seen = picture ?? (await send("POST", `${path}?conf=1&slice=0`, { body, headers: { Accept: "image/jpeg" } }));
    if (ticket !== latest) return;
    picture = seen;
    show({ ...reply.results[0], engine: reply.engine, hint: reply.hint, repeated });
  } catch (error) {
    if (ticket !== latest) return;
    show(null);
    complain("photo-error", error);
  }
}

function show(result) {
  answer = result;
  URL.revokeObjectURL(image.src);
  if (answer) image.src = URL.createObjectURL(picture);
  byId("picture").hidden = !answer;
  byId("photo-hint").hidden = Boolean(answer);
  draw();
}

function draw() {
  const threshold = Number(byId("threshold").value);
  say("threshold-value", threshold.toFixed(2));
  const shown = answer?.detections.filter((detection) => detection.score > threshold) ?? [];
  byId("boxes").replaceChildren(...shown.map(box).reverse());
  if (shown.length) byId("boxes").prepend(shapes(shown, answer.width, answer.height, colour));
  byId("found").replaceChildren(...shown.map((detection) => coloured("li", detection, caption(detection))));
  if (!answer) return say("photo-summary", "");
  const cut = answer.truncated && shown.length === answer.detections.length;
  const count = `${cut ? "The best " : ""}${shown.length} ${shown.length === 1 ? "object" : "objects"}`;
  const summary = `${count} in ${answer.width} × ${answer.height} pixels, by engine ${answer.engine}.`;
  say("photo-summary", answer.hint ? `${summary} ${answer.hint}` : summary);
}

function box(detection) {
  const sides = [answer.width, answer.height];
  const [left, top, right, bottom] = detection.box.map((value, index) => (100 * value) / sides[index % 2]);
  const node = coloured("div", detection, element("span", {}, caption(detection)));
  node.className = `box ${top < 5 ? "top" : ""} ${left > 75 ? "right" : ""} ${detection.corners ? "oriented" : ""}`;
  node.style.inset = `${top}% ${100 - right}% ${100 - bottom}% ${left}%`;
  return node;
}

function caption(detection) {
  return `${detection.label} ${detection.score.toFixed(2)}`;
}

function coloured(tag, detection, child) {
  const node = element(tag, {}, child);
  node.style.setProperty("--colour", colour(detection));
  return node;
}

/** Steps of the golden angle keep neighbouring classes far apart in hue. */
function colour(detection) {
  return `hsl(${(detection.class_id * 137.5 + 50) % 360} 90% 74%)`;
}
