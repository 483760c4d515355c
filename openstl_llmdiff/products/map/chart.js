// A place's panel: the rate as a chart with its range, and each total as a table.

const CHART = { width: 352, height: 150, left: 30, right: 16, top: 8, bottom: 20 };

/** An element with its children. Text is never parsed as HTML. */
function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function svgElement(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

function note(text) {
  return element("p", { className: "note" }, text);
}

/** The largest of 1, 2 and 5 times a power of ten that is at most `value`. */
function roundNumber(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return +(power * [5, 2, 1].find((digit) => digit * power <= value * (1 + 1e-9))).toPrecision(1);
}

/** Round lead times, at most six, from `first` to `last`. */
function tickMinutes(first, last) {
  const step = [5, 10, 15, 30, 60, 120, 360].find((each) => (last - first) / each <= 5) ?? 720;
  const ticks = [];
  for (let minutes = Math.ceil(first / step) * step; minutes <= last; minutes += step) ticks.push(minutes + 0);
  return ticks;
}

function amountText(value) {
  return value === null ? "–" : value.toFixed(Math.abs(value) < 10 ? 1 : 0);
}

/** What the panel shows of a place while the map is at `minutes`. */
function placeContent(place, minutes) {
  const layers = data.layers.filter((layer) => layer.role === "unseen"); // There is one for each variable.
  const { covered, mean } = place.series[layers[0].variable];
  if (mean.every((value) => value === null)) {
    return [element("p", {}, "This place is outside radar coverage, so it has no forecast.")];
  }
  const content = [];
  if (place.outline) {
    const share = Math.round(100 * Math.min(...covered));
    content.push(note(share < 100 ? `Means over the ${share}% of the area that radar covers.` : "Means over the area."));
  }
  for (const layer of layers) {
    const series = place.series[layer.variable];
    content.push(element("h3", {}, `${layer.group} (${layer.units})`));
    if (layer.period) {
      content.push(table(series, layer, [...layer.minutes.keys()]));
      continue;
    }
    const shown = Math.max(0, indexAt(layer.minutes, minutes));
    content.push(chart(series, layer, minutes), note("The line is the mean; 8 in 10 members lie in the band."));
    content.push(table(series, layer, [shown]));
  }
  content.push(note("Percentages are the chance of at least that much."));
  if (layers.some((layer) => place.series[layer.variable].unseen.some(Boolean))) {
    content.push(note("Grey, and *: the air comes from where no radar looked, so the forecast is less certain."));
  }
  return content;
}

function chart(series, layer, shownMinutes) {
  const { width, height, left, right, top, bottom } = CHART;
  const leads = layer.minutes;
  const highest = Math.max(1, ...series.q90, ...series.mean);
  const x = (minutes) => left + ((width - left - right) * minutes) / leads.at(-1);
  const y = (value) => height - bottom - ((height - top - bottom) * Math.max(0, value)) / highest;
  const known = [...leads.keys()].filter((i) => series.mean[i] !== null);
  const points = (values) => known.map((i) => `${x(leads[i])},${y(values[i])}`);
  const upright = (minutes) => ({ x1: x(minutes), x2: x(minutes), y1: top, y2: y(0) });

  const parts = [];
  for (const i of known.filter((each) => series.unseen[each])) {
    const start = x(leads[i - 1] ?? 0);
    parts.push(svgElement("rect", { class: "unseen", x: start, y: top, width: x(leads[i]) - start, height: y(0) - top }));
  }
  for (let step = roundNumber(highest / 2), value = 0; value <= highest; value += step) {
    parts.push(svgElement("line", { class: "rule", x1: left, x2: width - right, y1: y(value), y2: y(value) }));
    parts.push(svgElement("text", { x: left - 5, y: y(value) + 4, "text-anchor": "end" }, `${value}`));
  }
  for (const minutes of tickMinutes(0, leads.at(-1))) {
    parts.push(svgElement("text", { x: x(minutes), y: height - 4, "text-anchor": "middle" }, clockText(minutes)));
  }
  const band = [...points(series.q90), ...points(series.q10).reverse()];
  parts.push(svgElement("polygon", { class: "range", points: band.join(" ") }));
  parts.push(svgElement("polyline", { class: "mean", points: points(series.mean).join(" ") }));
  if (shownMinutes >= 0) parts.push(svgElement("line", { class: "shown", ...upright(shownMinutes) }));
  const label = `${layer.group} through time. The table below has the values at the map's time.`;
  return svgElement("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": label }, ...parts);
}

/** The mean, the range and the chance of each threshold, at these indices of the series. */
function table(series, layer, indices) {
  const chances = Object.keys(series).filter((name) => name.startsWith("probability_"));
  const row = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, cell)));
  const header = [layer.period ? "Until" : "At", "Mean", "10–90%", ...chances.map((name) => `≥${name.split("_")[1]}`)];
  const rows = indices.map((i) => [
    clockText(layer.minutes[i]) + (series.unseen[i] ? "*" : ""),
    amountText(series.mean[i]),
    `${amountText(series.q10[i])}–${amountText(series.q90[i])}`,
    ...chances.map((name) => (series[name][i] === null ? "–" : `${Math.round(100 * series[name][i])}%`)),
  ]);
  return element("table", {}, row("th", header), ...rows.map((cells) => row("td", cells)));
}
