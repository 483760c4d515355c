// The map's canvas: what part of the grid it shows, drawing it, and moving it by pointer and keys.

const CLOSEST_ZOOM = 64; // Screen pixels for a pixel of the grid.
const ZOOM_STEP = 1.5;
const PAN_STEP = 60; // In screen pixels, like the lengths below.
const CLICK_SLACK = 6;
const MARKER_REACH = 14;
const [INK, LAND, WATER] = ["#1c2733", "#fffefb", "#eaedef"];

class View {
  /** `onPoint` gets the [column, row] under the pointer, and `onPick` the place that is clicked. */
  constructor(canvas, { onPoint, onPick, onScale }) {
    Object.assign(this, { canvas, onPoint, onPick, onScale });
    this.context = canvas.getContext("2d");
    this.hatching = document.createElement("canvas");
    this.aspect = grid.tall / grid.wide;
    this.paths = {};
    for (const name of ["land", "lakes", "countries", "states"]) this.paths[name] = new Path2D(geography?.[name]);
    this.outlines = new Map(data.places.filter((p) => p.outline).map((p) => [p, new Path2D(p.outline)]));
    this.markers = data.places.filter((place) => place.at && isOnGrid(place.at));
    this.pointers = new Map();
    this.showsAll = true;
    this.listen();
    this.resize();
    new ResizeObserver(() => this.resize()).observe(canvas);
  }

  get fittingZoom() {
    const [left, top, right, bottom] = grid.covered;
    return Math.min(this.width / (right - left), this.height / ((bottom - top) * this.aspect));
  }

  resize() {
    [this.width, this.height] = [this.canvas.clientWidth, this.canvas.clientHeight];
    for (const canvas of [this.canvas, this.hatching]) {
      canvas.width = Math.max(1, Math.round(this.width * devicePixelRatio));
      canvas.height = Math.max(1, Math.round(this.height * devicePixelRatio));
    }
    if (this.showsAll) this.showAll();
    else this.draw();
  }

  toScreen([column, row]) {
    const [x, y] = [column - this.centre[0], (row - this.centre[1]) * this.aspect];
    return [this.width / 2 + x * this.zoom, this.height / 2 + y * this.zoom];
  }

  toGrid([x, y]) {
    const [across, down] = [(x - this.width / 2) / this.zoom, (y - this.height / 2) / this.zoom];
    return [this.centre[0] + across, this.centre[1] + down / this.aspect];
  }

  /** Show all that radar covers. */
  showAll() {
    this.zoom = this.fittingZoom;
    const [left, top, right, bottom] = grid.covered;
    this.moveTo([(left + right) / 2, (top + bottom) / 2]);
    this.showsAll = true;
  }

  moveTo([column, row]) {
    this.centre = [clamp(column, 0.5, grid.width - 0.5), clamp(row, 0.5, grid.height - 0.5)];
    this.showsAll = false;
    this.draw();
  }

  pan(dx, dy) {
    this.moveTo(this.toGrid([this.width / 2 - dx, this.height / 2 - dy]));
  }

  /** Zoom so that what lies under the screen point stays there. */
  zoomBy(factor, [x, y] = [this.width / 2, this.height / 2]) {
    const anchor = this.toGrid([x, y]);
    const closest = Math.max(CLOSEST_ZOOM, 4 * this.fittingZoom);
    this.zoom = clamp(this.zoom * factor, this.fittingZoom / ZOOM_STEP, closest);
    const [movedX, movedY] = this.toScreen(anchor);
    this.pan(x - movedX, y - movedY);
  }

  /** Mark a place, and bring it into sight. */
  select(place) {
    this.selected = place;
    this.resize();
    if (this.markers.includes(place) && !this.showsAll) this.moveTo(place.at);
  }

  /** Show a field and the mask of unseen air, each as {canvas, block} or null. */
  show(field, unseen) {
    Object.assign(this, { field, unseen });
    this.draw();
  }

  draw() {
    const { context } = this;
    context.reset();
    context.save();
    context.setTransform(this.gridTransform);
    const margin = geography?.margin ?? 0;
    const shown = new Path2D();
    shown.rect(-margin, -margin, grid.width + 2 * margin, grid.height + 2 * margin);
    context.clip(shown);
    const beyondGrid = new Path2D(shown);
    if (this.field) beyondGrid.rect(0, 0, grid.width, grid.height);
    for (const [path, colour] of [
      [shown, geography ? WATER : LAND],
      [this.paths.land, LAND],
      [this.paths.lakes, WATER],
      [beyondGrid, `rgb(${NO_COVERAGE_COLOUR.slice(0, 3)}, ${NO_COVERAGE_COLOUR[3] / 255})`],
    ]) {
      context.fillStyle = colour;
      context.fill(path, "evenodd");
    }
    if (this.field) this.drawImage(context, this.field);
    if (this.unseen) this.drawHatching();
    this.stroke(this.paths.states, "#1c273350", 0.6);
    this.stroke(this.paths.lakes, "#1c273340", 0.6);
    for (const name of ["land", "countries"]) this.stroke(this.paths[name], "#ffffff60", 2); // On dark rain.
    this.stroke(this.paths.land, "#1c2733b0", 0.7);
    this.stroke(this.paths.countries, "#1c2733b0", 1.1);
    for (const [place, path] of this.outlines) {
      this.stroke(path, "#fff", place === this.selected ? 5 : 3.2);
      this.stroke(path, INK, place === this.selected ? 3 : 1.4);
    }
    context.restore();
    context.scale(devicePixelRatio, devicePixelRatio);
    this.drawMarkers();
    if (this.byKeys) this.drawCross();
    this.onScale(grid.wide / this.zoom);
  }

  /** The grid's edges fall on whole device pixels, or a seam would show around it. */
  get gridTransform() {
    const corners = [[0, 0], [grid.width, grid.height]].flatMap((corner) => this.toScreen(corner));
    const [left, top, right, bottom] = corners.map((n) => Math.round(n * devicePixelRatio));
    return new DOMMatrix([(right - left) / grid.width, 0, 0, (bottom - top) / grid.height, left, top]);
  }

  drawImage(context, { canvas, block }) {
    context.setTransform(this.gridTransform);
    context.imageSmoothingEnabled = this.zoom * block * devicePixelRatio < 1;
    context.drawImage(canvas, 0, 0, canvas.width * block, canvas.height * block);
  }

  /** The lines keep their spacing on the screen at any zoom. */
  drawHatching() {
    const context = this.hatching.getContext("2d");
    context.reset();
    this.drawImage(context, this.unseen);
    context.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
    context.globalCompositeOperation = "source-in";
    for (let x = 0; x < this.width + this.height; x += 8) {
      context.moveTo(x, 0);
      context.lineTo(x - this.height, this.height);
    }
    context.strokeStyle = "#1c273366";
    context.stroke();
    this.context.resetTransform();
    this.context.drawImage(this.hatching, 0, 0);
  }

  stroke(path, colour, width) {
    const onScreen = new Path2D();
    onScreen.addPath(path, this.gridTransform);
    this.context.resetTransform();
    Object.assign(this.context, { strokeStyle: colour, lineWidth: width * devicePixelRatio, lineJoin: "round" });
    this.context.stroke(onScreen);
  }

  /** A dot for each place, and its name where that covers no other. */
  drawMarkers() {
    const { context } = this;
    Object.assign(context, { font: "600 12px system-ui, sans-serif", textBaseline: "middle", lineJoin: "round" });
    const labels = [];
    const selectedFirst = [...this.markers].sort((a, b) => (b === this.selected) - (a === this.selected));
    for (const place of selectedFirst) {
      const [x, y] = this.toScreen(place.at);
      if (x < 0 || y < 0 || x > this.width || y > this.height) continue;
      Object.assign(context, { fillStyle: INK, strokeStyle: "#fff", lineWidth: 3 });
      context.beginPath();
      context.arc(x, y, place === this.selected ? 6 : 3.5, 0, 2 * Math.PI);
      context.stroke();
      context.fill();
      const width = context.measureText(place.name).width;
      const left = x + 9 + width > this.width ? x - 9 - width : x + 9;
      if (labels.some((l) => Math.abs(l.y - y) < 14 && l.left < left + width && left < l.left + l.width)) continue;
      labels.push({ left, width, y });
      context.strokeText(place.name, left, y);
      context.fillText(place.name, left, y);
    }
  }

  /** The keyboard's pointer. */
  drawCross() {
    const cross = new Path2D(`M${this.width / 2 - 10},${this.height / 2}h20m-10,-10v20`);
    for (const [strokeStyle, lineWidth] of [["#fff", 4], [INK, 1.5]]) {
      Object.assign(this.context, { strokeStyle, lineWidth }).stroke(cross);
    }
  }

  /** The nearest marker within reach of a screen point, or else the area that it lies in. */
  placeAt([x, y]) {
    const distance = (place) => Math.hypot(...this.toScreen(place.at).map((value, i) => value - [x, y][i]));
    const [nearest] = this.markers.filter((p) => distance(p) < MARKER_REACH).sort((a, b) => distance(a) - distance(b));
    this.context.resetTransform();
    const holds = ([, path]) => this.context.isPointInPath(path, ...this.toGrid([x, y]), "evenodd");
    return nearest ?? [...this.outlines].find(holds)?.[0];
  }

  listen() {
    const on = (type, handle) => this.canvas.addEventListener(type, handle, { passive: false });
    const at = (event) => {
      const { left, top } = this.canvas.getBoundingClientRect();
      return [event.clientX - left, event.clientY - top];
    };
    on("pointerdown", (event) => {
      this.canvas.setPointerCapture(event.pointerId);
      this.travelled = this.pointers.size ? Infinity : 0;
      this.pointers.set(event.pointerId, at(event));
      this.byKeys = false;
    });
    on("pointermove", (event) => {
      if (this.pointers.has(event.pointerId)) this.drag(event.pointerId, at(event));
      else this.canvas.style.cursor = this.placeAt(at(event)) ? "pointer" : "";
      this.onPoint(this.toGrid(at(event)));
    });
    on("pointerup", (event) => {
      if (!this.pointers.delete(event.pointerId) || this.travelled > CLICK_SLACK) return;
      this.onPoint(this.toGrid(at(event)));
      const place = this.placeAt(at(event));
      if (place) this.onPick(place);
    });
    on("pointercancel", (event) => this.pointers.delete(event.pointerId));
    on("pointerleave", (event) => event.pointerType === "mouse" && this.onPoint(null));
    on("dblclick", (event) => this.zoomBy(2, at(event)));
    on("wheel", (event) => {
      event.preventDefault();
      const pixels = event.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? event.deltaY : event.deltaY * 30;
      this.zoomBy(ZOOM_STEP ** (-pixels / 120), at(event));
    });
    on("keydown", (event) => this.press(event));
  }

  /** One pointer pans. With two, the other is the fixed point of a pinch. */
  drag(id, [x, y]) {
    const [lastX, lastY] = this.pointers.get(id);
    const other = [...this.pointers].find(([key]) => key !== id)?.[1];
    this.pointers.set(id, [x, y]);
    this.travelled += Math.hypot(x - lastX, y - lastY);
    if (other) {
      const before = Math.hypot(lastX - other[0], lastY - other[1]);
      if (before > 0) this.zoomBy(Math.hypot(x - other[0], y - other[1]) / before, other);
    } else if (this.travelled > CLICK_SLACK) {
      this.pan(x - lastX, y - lastY);
    }
  }

  press(event) {
    const step = event.shiftKey ? PAN_STEP / 10 : PAN_STEP;
    const action = {
      ArrowLeft: () => this.pan(step, 0),
      ArrowRight: () => this.pan(-step, 0),
      ArrowUp: () => this.pan(0, step),
      ArrowDown: () => this.pan(0, -step),
      "+": () => this.zoomBy(ZOOM_STEP),
      "=": () => this.zoomBy(ZOOM_STEP),
      "-": () => this.zoomBy(1 / ZOOM_STEP),
      0: () => this.showAll(),
    }[event.key];
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    this.byKeys = true;
    action();
    this.onPoint(this.centre);
  }
}

function clamp(value, low, high) {
  return Math.min(Math.max(value, low), high);
}

function isOnGrid([column, row]) {
  return column >= 0 && row >= 0 && column < grid.width && row < grid.height;
}
