// The forecast's data: times, the layers' frames, and what lies at a pixel.

const data = JSON.parse(document.getElementById("data").textContent);
const { grid, geography } = data;

const MISSING = 0; // A frame's byte n is from its palette's edge n - 2 up.
const UNSEEN = 2;
const NO_COVERAGE_COLOUR = [110, 117, 124, 95];

/** Every time that some layer has, in minutes after the issue time. */
const times = [...new Set(data.layers.flatMap((layer) => layer.minutes))].sort((a, b) => a - b);

function isoTime(minutes) {
  return new Date(Date.parse(data.issued) + Math.round(minutes * 60) * 1000).toISOString();
}

function leadText(minutes) {
  return `${minutes > 0 ? "+" : minutes < 0 ? "−" : ""}${+Math.abs(minutes).toFixed(1)}`;
}

/** The hour and minute in UTC, or the lead time if the radar had no dates. */
function clockText(minutes) {
  return data.issued ? isoTime(minutes).slice(11, 16) : leadText(minutes);
}

/** The index of the step or period that holds a time, or -1. */
function indexAt(ends, minutes) {
  return ends.findIndex((end) => end >= minutes - 1e-3);
}

/** A layer's bytes at a time, or null if it has none there. */
async function loadFrame(layer, minutes) {
  const index = indexAt(layer.minutes, minutes);
  if (index < 0) return null;
  const packed = Uint8Array.from(atob(layer.frames[index]), (letter) => letter.charCodeAt(0));
  const stream = new Blob([packed]).stream().pipeThrough(new DecompressionStream("deflate"));
  const bytes = new Uint8Array(await new Response(stream).arrayBuffer());
  const width = Math.ceil(grid.width / layer.block);
  for (let i = width; i < bytes.length; i++) bytes[i] += bytes[i - width]; // Rows are stored as differences.
  return { layer, bytes, width, height: bytes.length / width, minutes: layer.minutes[index] };
}

/** A frame as a canvas, with the colour [r, g, b, a] that `colourOf` gives each byte. */
function paint(frame, colourOf) {
  const table = new Uint8Array(256 * 4);
  for (let byte = 0; byte < 256; byte++) table.set(colourOf(byte) ?? [], 4 * byte);
  const colours = new Uint32Array(table.buffer);
  const image = new ImageData(frame.width, frame.height);
  const pixels = new Uint32Array(image.data.buffer);
  for (let i = 0; i < pixels.length; i++) pixels[i] = colours[frame.bytes[i]];
  const canvas = Object.assign(document.createElement("canvas"), { width: frame.width, height: frame.height });
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

function paintField(frame) {
  const { edges, levels, colours } = data.palettes[frame.layer.palette];
  return paint(frame, (byte) => {
    if (byte === MISSING) return NO_COVERAGE_COLOUR;
    const colour = colours[levels.findLastIndex((level) => level <= edges[byte - 2])];
    return colour && [...colour.match(/\w\w/g).map((pair) => parseInt(pair, 16)), 255];
  });
}

/** Opaque where the air is unseen and `field` has a forecast. */
function paintUnseen(unseen, field) {
  const { block } = unseen.layer;
  const bytes = unseen.bytes.map((byte, i) => {
    if (byte !== UNSEEN) return 0;
    const isCovered = byteAt(field, (i % unseen.width) * block, Math.floor(i / unseen.width) * block) !== MISSING;
    return isCovered ? 1 : 0;
  });
  return paint({ ...unseen, bytes }, (byte) => (byte ? [0, 0, 0, 255] : null));
}

function byteAt(frame, column, row) {
  const { block } = frame.layer;
  return frame.bytes[Math.floor(row / block) * frame.width + Math.floor(column / block)];
}

function valueText(frame, column, row) {
  const byte = byteAt(frame, column, row);
  const { units, palette } = frame.layer;
  const { edges } = data.palettes[palette];
  const [low, high] = [edges[byte - 2], edges[byte - 1]];
  if (byte === MISSING) return "No radar coverage";
  if (palette === "probability") return `${low ?? 0}%`;
  if (low === undefined) return `Under ${high} ${units}`;
  return high === undefined ? `${low} ${units} or more` : `${low} to ${high} ${units}`;
}

function positionText(column, row) {
  if (!geography) return `column ${Math.floor(column)}, row ${Math.floor(row)}`;
  const cells = geography.lon.length - 1;
  const [x, y] = [(column / grid.width) * cells, (row / grid.height) * cells];
  const [left, top] = [Math.floor(x), Math.floor(y)];
  const along = (line) => line[left] + (line[left + 1] - line[left]) * (x - left);
  const between = (mesh) => along(mesh[top]) + (along(mesh[top + 1]) - along(mesh[top])) * (y - top);
  const lat = between(geography.lat);
  const lon = ((between(geography.lon) + 540) % 360) - 180;
  const degrees = (value, sides) => `${Math.abs(value).toFixed(3)}° ${sides[value < 0 ? 1 : 0]}`;
  return `${degrees(lat, "NS")}, ${degrees(lon, "EW")}`;
}
