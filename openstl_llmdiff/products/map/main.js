// The page's controls, and what they show.

const FRAME_MS = 250;
const PAUSE_AT_END_MS = 1200;
const LONGEST_RULER = 100; // screen pixels

const byId = (id) => document.getElementById(id);
const observed = data.layers.find((layer) => layer.role === "observed");
const choices = data.layers.filter((layer) => !layer.role);
const state = { field: null, unseen: null, pointer: null, place: null, timer: null, request: 0 };

const view = new View(byId("map"), {
  onPoint(pointer) {
    state.pointer = pointer;
    showReadout();
  },
  onPick: choosePlace,
  onScale(kmPerPixel) {
    if (!Number.isFinite(kmPerPixel)) return; // The map has no room on the screen.
    const km = roundNumber(kmPerPixel * LONGEST_RULER);
    byId("ruler").textContent = `${km} km`;
    byId("ruler").style.width = `${km / kmPerPixel}px`;
  },
});

function shownMinutes() {
  return times[byId("time").valueAsNumber];
}

/** Show the chosen layer at the slider's time. Up to the issue time, that is what the radar saw. */
async function update() {
  const request = ++state.request;
  document.body.ariaBusy = "true";
  const minutes = shownMinutes();
  const layer = minutes > 0 ? choices[byId("layer").value] : observed;
  const flags = data.layers.find((each) => each.role === "unseen" && each.variable === layer.variable);
  const [field, unseen] = await Promise.all([loadFrame(layer, minutes), minutes > 0 && loadFrame(flags, minutes)]);
  if (request !== state.request) return;

  Object.assign(state, { field, unseen });
  view.show(
    field && { canvas: paintField(field), block: layer.block },
    unseen && { canvas: paintUnseen(unseen, field), block: flags.block },
  );
  showClock(layer, field, minutes);
  showLegend(layer);
  showReadout();
  showPlace();
  document.body.ariaBusy = "false";
}

function showClock(layer, field, minutes) {
  const end = field?.minutes ?? minutes;
  const valid = layer.period && field ? `${clockText(end - layer.period)} to ${clockText(end)}` : clockText(end);
  const lead = minutes <= 0 ? "observed" : data.issued ? `forecast, ${leadText(end)} min` : "forecast";
  byId("valid").textContent = `${valid} ${data.issued ? "UTC" : "min"}`;
  byId("lead").textContent = field ? lead : "no total: the forecast ends within this period";
  byId("time").ariaValueText = byId("clock").textContent;
}

function showLegend(layer) {
  const { levels, colours } = data.palettes[layer.palette];
  byId("legend-title").textContent = `${layer.group}: ${layer.label.replace(/^./, (c) => c.toLowerCase())} (${layer.units})`;
  const steps = levels.map((level) => element("span", {}, element("b", {}, `${level}`)));
  steps.forEach((step, i) => (step.style.borderColor = colours[i]));
  byId("bar").replaceChildren(...steps);
}

function showReadout() {
  const { field, unseen, pointer } = state;
  byId("readout").hidden = !(field && pointer && isOnGrid(pointer));
  if (byId("readout").hidden) return;
  const { block } = field.layer;
  const lines = [valueText(field, ...pointer), positionText(...pointer)];
  if (byteAt(field, ...pointer) !== MISSING) {
    if (unseen && byteAt(unseen, ...pointer) === UNSEEN) lines[0] += ", unseen air";
    if (block > 1) lines.push(`The highest of ${block} × ${block} pixels`);
  }
  byId("readout").textContent = lines.join("\n");
}

function choosePlace(place) {
  state.place = place;
  byId("places").value = place ? data.places.indexOf(place) : "";
  showPlace();
  view.select(place);
}

function showPlace() {
  byId("place").hidden = !state.place;
  if (!state.place) return;
  byId("place-name").textContent = state.place.name;
  byId("place-body").replaceChildren(...placeContent(state.place, shownMinutes()));
}

function stepTime(steps) {
  byId("time").value = (byId("time").valueAsNumber + steps + times.length) % times.length;
  return update();
}

function setPlaying(playing) {
  clearTimeout(state.timer);
  const advance = () => {
    stepTime(1);
    state.timer = setTimeout(advance, shownMinutes() === times.at(-1) ? PAUSE_AT_END_MS : FRAME_MS);
  };
  state.timer = null;
  if (playing) advance();
  byId("play").classList.toggle("playing", playing);
  byId("play").ariaLabel = playing ? "Pause" : "Play";
}

function fillHeader() {
  if (data.issued) {
    const day = new Date(data.issued).toLocaleDateString("en-GB", { dateStyle: "medium", timeZone: "UTC" });
    byId("issued").textContent = `from ${day}, ${clockText(0)} UTC`;
  }
  byId("warnings").textContent = data.warnings.join(" ");
  byId("warnings").hidden = !data.warnings.length;
  for (const group of new Set(choices.map((layer) => layer.group))) {
    const options = choices.flatMap((layer, i) => {
      const label = layer.period ? `${layer.period} min: ${layer.label}` : layer.label;
      return layer.group === group ? [new Option(label, i)] : [];
    });
    byId("layer").append(element("optgroup", { label: group }, ...options));
  }
  data.places.forEach((place, i) => byId("places").append(new Option(place.name, i)));
  byId("places").hidden = !data.places.length;

  byId("members").textContent = data.members;
  byId("credit").hidden = !geography;
  for (const [key, text] of Object.entries(data.madeBy)) {
    byId("made-by").append(element("dt", {}, key.replace("_", " ")), element("dd", {}, text));
  }
}

function fillTimeline() {
  const percent = (index) => `${(100 * index) / Math.max(1, times.length - 1)}%`;
  const now = Math.max(0, times.indexOf(0));
  Object.assign(byId("time"), { max: times.length - 1, value: now });
  byId("time").style.setProperty("--now", percent(now));
  for (const minutes of tickMinutes(times[0], times.at(-1)).filter((each) => times.includes(each))) {
    const tick = element("span", {}, clockText(minutes));
    tick.style.left = percent(times.indexOf(minutes));
    byId("ticks").append(tick);
  }
}

function listen() {
  byId("time").oninput = () => {
    setPlaying(false);
    update();
  };
  byId("layer").onchange = () => {
    if (shownMinutes() <= 0) byId("time").value = times.findIndex((minutes) => minutes > 0);
    update();
  };
  byId("play").onclick = () => setPlaying(!state.timer);
  byId("places").onchange = () => choosePlace(data.places[byId("places").value] ?? null);
  byId("place-close").onclick = () => choosePlace(null);
  byId("about-button").onclick = () => byId("about").showModal();
  byId("zoom-in").onclick = () => view.zoomBy(ZOOM_STEP);
  byId("zoom-out").onclick = () => view.zoomBy(1 / ZOOM_STEP);
  byId("zoom-all").onclick = () => view.showAll();
  document.onkeydown = (event) => {
    if (byId("about").open || event.target.matches("select")) return;
    if (event.key === "Escape") choosePlace(null);
    if (event.key === "," || event.key === ".") stepTime(event.key === "." ? 1 : -1);
    if (event.key === " " && !event.target.matches("button")) {
      event.preventDefault();
      setPlaying(!state.timer);
    }
  };
}

fillHeader();
fillTimeline();
listen();
update();
