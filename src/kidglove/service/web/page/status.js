// The key lives only in this script's memory. All that the server says is set as text, never as markup.
"use strict";

const BETWEEN_UPDATES = 2000;
const form = document.querySelector("form");
const main = document.querySelector("main");
const part = (id) => document.getElementById(id);

function tell(text, failed) {
  part("notice").textContent = text;
  part("notice").classList.toggle("failed", failed);
}

function when(seconds) {
  if (seconds === null) return "";
  const time = new Date(seconds * 1000);
  return time.toDateString() === new Date().toDateString() ? time.toLocaleTimeString() : time.toLocaleString();
}

function fill(id, rows) {
  const body = document.createElement("tbody");
  for (const cells of rows) {
    const row = body.insertRow();
    for (const text of cells) row.insertCell().textContent = text;
  }
  if (!rows.length) Object.assign(body.insertRow().insertCell(), { textContent: "None", colSpan: 9 });
  const old = part(id).tBodies[0];
  if (!old.isEqualNode(body)) old.replaceWith(body); // which would drop a selection
}

function show({ tenant, running, quota, paused, sandboxes, pools, refusals }) {
  const cut = sandboxes.length < running + paused ? ` The newest ${sandboxes.length} are listed.` : "";
  part("tenant").textContent = tenant;
  part("summary").textContent = `${running} running, of at most ${quota}. ${paused} paused.${cut}`;
  fill("sandboxes", sandboxes.map((s) => [s.id, s.template, s.state, when(s.started), when(s.ends), s.commands, s.metadata]));
  fill("pools", pools.map((p) => [p.template, p.backend, p.ready]));
  fill("refusals", refusals.map((r) => [when(r.time), r.kind, r.sandbox, r.reason]));
  main.hidden = false;
}

function askForKey(why) {
  form.hidden = false;
  main.hidden = true;
  part("tenant").textContent = "";
  part("key").focus();
  tell(why, true);
}

async function update(key) {
  if (!/^[ -~]+$/.test(key)) return askForKey("That is not an API key.");
  try {
    const answer = await fetch("status.json", { headers: { "X-API-Key": key }, redirect: "error" });
    if (answer.status === 401) return askForKey("The server does not know that key.");
    if (!answer.ok) throw new Error(answer.status);
    show(await answer.json());
    tell(`Updated ${new Date().toLocaleTimeString()}`, false);
  } catch {
    tell("The server does not answer, so this may be out of date.", true);
  }
  setTimeout(update, BETWEEN_UPDATES, key);
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  const key = part("key").value.trim();
  form.reset();
  form.hidden = true;
  update(key);
});
