// Keeps the page in step with the server.

import { credentials, send } from "./api.js";
import { refreshBuilds, refreshDatasets, startBuilds } from "./builds.js";
import { byId, say } from "./dom.js";
import { refreshEngines } from "./engines.js";
import { refreshLive } from "./live.js";
import { refreshModels, startPhoto } from "./photo.js";

const POLL_MS = 1000;

async function refresh() {
  const parts = [send("GET", "readyz"), refreshModels(), refreshLive(), refreshAdmin()];
  const failure = (await Promise.allSettled(parts)).find(({ status }) => status === "rejected");
  say("status", failure?.reason.message ?? "Ready");
  byId("status").className = failure ? "bad" : "good";
}

async function refreshAdmin() {
  const token = credentials.get("token");
  if (!token) return;
  try {
    await Promise.all([refreshEngines(), refreshBuilds(), byId("builds").hidden && refreshDatasets()]);
    setLocked(false);
  } catch (error) {
    if (error.status !== 401) throw error;
    if (token === credentials.get("token")) credentials.set("token", "");
    setLocked(true);
    say("token-error", "The server refused that token.");
  }
}

function setLocked(locked) {
  byId("locked").hidden = !locked;
  byId("engines").hidden = byId("builds").hidden = locked;
}

byId("token-form").onsubmit = async (event) => {
  event.preventDefault();
  credentials.set("token", byId("token").value);
  say("token-error", "");
  await refresh();
  if (byId("locked").hidden) byId("engines-title").focus();
};
startPhoto(refresh);
startBuilds();

for (;;) {
  if (!document.hidden) await refresh();
  await new Promise((resolve) => setTimeout(resolve, POLL_MS));
}
