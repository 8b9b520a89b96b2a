// Sends a photo to a model and draws its boxes.

import { credentials, json, send } from "./api.js";
import { byId, element, redraw, say } from "./dom.js";

const image = byId("picture").querySelector("img");
let models = [];
let photo = null;
let answer = null;
let latest = 0;
let refused;

export function startPhoto(refresh) {
  byId("photo-file").onchange = (event) => choose(event.target.files[0]);
  byId("model").onchange = detect;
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

export async function refreshModels() {
  const [before, secret] = [chosenModel()?.engine, credentials.for("v1/models")];
  // Asking again every second would fill the server's log.
  if (secret === refused) return;
  let needsKey = false;
  try {
    ({ models } = await json("GET", "v1/models"));
  } catch (error) {
    if (error.status !== 401) throw error;
    [models, needsKey] = [[], true];
  }
  refused = needsKey ? secret : undefined;
  const select = byId("model");
  const name = select.value;
  const describe = (model) => `${model.name} (${model.precision}, ${model.backend})`;
  redraw(select, models.map((model) => new Option(describe(model), model.name)));
  if (models.some((model) => model.name === name)) select.value = name;
  select.disabled = !models.length;
  byId("key-form").hidden = !needsKey;
  const empty = needsKey ? "This server needs its API key." : "No model is served yet. Build one below.";
  say("photo-hint", models.length ? "Drop a photo here, paste one, or choose one above." : empty);
  if (chosenModel()?.engine !== before) detect();
}

function chosenModel() {
  return models.find((model) => model.name === byId("model").value);
}

function choose(file) {
  if (!file) return;
  photo = file;
  detect();
}

async function detect() {
  const [ticket, model, body] = [++latest, chosenModel(), photo];
  show(null);
  say("photo-error", "");
  if (!body || !model) return;
  say("photo-summary", "Detecting…");
  const path = `v1/models/${encodeURIComponent(model.name)}/detect`;
  try {
    // A weaker box never suppresses a stronger one, so one reply serves every position of the slider.
    const reply = await json("POST", `${path}?conf=${byId("threshold").min}`, { body });
    // Browsers cannot show HEIC or TIFF. The server can draw them, and no score is above 1.
    const asJpeg = () => send("POST", `${path}?conf=1`, { body, headers: { Accept: "image/jpeg" } });
    const picture = await createImageBitmap(body).then((bitmap) => (bitmap.close(), body), asJpeg);
    if (ticket === latest) show({ ...reply.results[0], engine: reply.engine, picture });
  } catch (error) {
    if (ticket !== latest) return;
    show(null);
    say("photo-error", error.message);
  }
}

function show(result) {
  answer = result;
  URL.revokeObjectURL(image.src);
  if (answer) image.src = URL.createObjectURL(answer.picture);
  byId("picture").hidden = !answer;
  byId("photo-hint").hidden = Boolean(answer);
  draw();
}

function draw() {
  const threshold = Number(byId("threshold").value);
  say("threshold-value", threshold.toFixed(2));
  const shown = answer?.detections.filter((detection) => detection.score > threshold) ?? [];
  byId("boxes").replaceChildren(...shown.map(box).reverse());
  byId("found").replaceChildren(...shown.map((detection) => coloured("li", detection, caption(detection))));
  if (!answer) return say("photo-summary", "");
  const cut = answer.truncated && shown.length === answer.detections.length;
  const count = `${cut ? "The best " : ""}${shown.length} ${shown.length === 1 ? "object" : "objects"}`;
  say("photo-summary", `${count} in ${answer.width} × ${answer.height} pixels, by engine ${answer.engine}.`);
}

function box(detection) {
  const sides = [answer.width, answer.height];
  const [left, top, right, bottom] = detection.box.map((value, index) => (100 * value) / sides[index % 2]);
  const node = coloured("div", detection, element("span", {}, caption(detection)));
  node.className = `box ${top < 5 ? "top" : ""} ${left > 75 ? "right" : ""}`;
  node.style.inset = `${top}% ${100 - right}% ${100 - bottom}% ${left}%`;
  return node;
}

function caption(detection) {
  return `${detection.label} ${detection.score.toFixed(2)}`;
}

function coloured(tag, detection, child) {
  const node = element(tag, {}, child);
  // Steps of the golden angle keep neighbouring classes far apart in hue.
  node.style.setProperty("--colour", `hsl(${(detection.class_id * 137.5 + 50) % 360} 90% 74%)`);
  return node;
}
