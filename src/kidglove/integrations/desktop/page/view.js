import RFB from "./novnc/core/rfb.js";

const [state, detail, button, screen] = ["state", "detail", "switch", "screen"].map((id) => document.getElementById(id));
const address = (name) => new URL(name, location.href).href.replace(/^http/, "ws");
const control = new WebSocket(address("control"));
let taken = false;
let viewer = null;

// kidglove ends the connection whenever control changes hands, and decides what the next one may do.
function watch() {
  viewer = new RFB(screen, address("screen"));
  viewer.scaleViewport = true;
  viewer.addEventListener("connect", () => {
    screen.dataset.showing = taken ? "control" : "view";
    if (taken) viewer.focus();
  });
  viewer.addEventListener("disconnect", () => {
    delete screen.dataset.showing;
    if (control.readyState === WebSocket.OPEN) setTimeout(watch, 300);
  });
}

function show(look, heading, text) {
  document.querySelector("header").className = look;
  state.textContent = heading;
  detail.textContent = text;
}

control.onopen = watch;
control.onclose = () => {
  show("", "The desktop has closed.", "");
  button.disabled = true;
};
control.onmessage = ({ data }) => {
  const news = JSON.parse(data);
  taken = news.taken;
  if (taken) show("taken", "You have control.", "The agent cannot see or act, and nothing is recorded.");
  else if (news.request !== null) show("asked", "The agent asks you to take control. It says:", news.request);
  else show("", "View only.", "Taking control ends every program but the browser.");
  if (news.problem) detail.textContent = news.problem;
  button.textContent = taken ? "Hand back" : "Take control";
  button.disabled = false;
};
button.onclick = () => control.send(taken ? "hand back" : "take");
