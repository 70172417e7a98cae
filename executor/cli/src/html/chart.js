// Charts of boxes against time, which zoom together. They are canvases, since a run may have 100,000 boxes.

/** An element. Children that are strings become text, never markup. */
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter((child) => child));
  return made;
}

const byId = (id) => document.getElementById(id);
const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
const clamp = (value, least, most) => Math.min(Math.max(value, least), most);

function timeText(nanoseconds, digits = 3) {
  const [size, unit] = [[1e9, "s"], [1e6, "ms"], [1e3, "µs"]].find(([size]) => nanoseconds >= size) ?? [1, "ns"];
  return `${Number((nanoseconds / size).toPrecision(digits))} ${unit}`;
}

function showTooltip(event, lines) {
  const tooltip = byId("tooltip");
  tooltip.hidden = !lines;
  if (!lines) return;
  tooltip.replaceChildren(...lines.filter((line) => line));
  const [width, height, { clientX, clientY }] = [tooltip.offsetWidth, tooltip.offsetHeight, event];
  tooltip.style.left = `${clamp(clientX + 14, 0, document.documentElement.clientWidth - width - 8)}px`;
  tooltip.style.top = `${clientY + height + 20 > innerHeight ? Math.max(clientY - height - 12, 0) : clientY + 18}px`;
}

/** The stretch of time that the charts show, and which boxes stand out. */
class View {
  charts = [];
  isChosen = () => true;

  constructor(duration) {
    [this.duration, this.start, this.span] = [duration, 0, duration];
  }

  show(start, span) {
    this.span = clamp(span, Math.min(100, this.duration), this.duration);
    this.start = clamp(start, 0, this.duration - this.span);
    this.draw();
  }

  /** `at` is the fraction of the width that stays where it is. */
  zoom(factor, at = 0.5) {
    this.show(this.start + this.span * at * (1 - factor), this.span * factor);
  }

  pan(fraction) {
    this.show(this.start + this.span * fraction, this.span);
  }

  draw() {
    this.charts.forEach((chart) => chart.draw());
  }
}

const GUTTER = 116;
const AXIS = 20;

/**
 * Each box has a `start` and an `end` in time, a `top` and a `height` in pixels, a `color`, a `subject` that may be
 * chosen, and `describe`, which gives its tooltip. It may have a `label`, and be `pale`. `labels` are pairs of a height
 * and a text for the left edge, and `decorate` draws over the boxes.
 */
class Chart {
  canvas = element("canvas", { role: "img" });
  outline = element("div", { className: "outline", hidden: true });
  brush = element("div", { className: "brush", hidden: true });
  root = element("div", { className: "chart" }, this.canvas, this.outline, this.brush);

  constructor(view, { title, height, boxes, labels, decorate }) {
    Object.assign(this, { view, height, boxes, labels, decorate });
    this.canvas.ariaLabel = title;
    this.canvas.style.height = `${height + AXIS}px`;
    view.charts.push(this);
    this.listen();
  }

  x(time) {
    return GUTTER + ((time - this.view.start) / this.view.span) * (this.width - GUTTER);
  }

  /** The visible part of a box, as its left edge and its width. */
  extent(box) {
    const left = Math.max(this.x(box.start), GUTTER);
    return [left, Math.min(this.x(box.end), this.width) - left];
  }

  line(x0, y0, x1, y1, color, dashes = []) {
    this.pen.beginPath();
    this.pen.setLineDash(dashes);
    this.pen.strokeStyle = color;
    this.pen.moveTo(x0, y0);
    this.pen.lineTo(x1, y1);
    this.pen.stroke();
  }

  /** Text that can be read over anything. */
  note(text, x, y, color, textAlign) {
    const pen = this.pen;
    pen.save();
    pen.setLineDash([]);
    Object.assign(pen, { textAlign, fillStyle: color, strokeStyle: themed("card"), lineWidth: 4, lineJoin: "round" });
    pen.strokeText(text, x, y);
    pen.fillText(text, x, y);
    pen.restore();
  }

  draw() {
    this.width = this.root.clientWidth;
    this.canvas.width = Math.round(this.width * devicePixelRatio);
    this.canvas.height = Math.round((this.height + AXIS) * devicePixelRatio);
    this.outline.hidden = true;
    const pen = (this.pen = this.canvas.getContext("2d"));
    pen.scale(devicePixelRatio, devicePixelRatio);
    Object.assign(pen, { font: "12px system-ui, sans-serif", textBaseline: "middle" });
    this.drawAxes();
    pen.beginPath();
    pen.rect(GUTTER, 0, this.width - GUTTER, this.height + 1);
    pen.clip();
    this.drawBoxes();
    this.decorate(this);
  }

  drawAxes() {
    const { start, span } = this.view;
    const [faint, rule, least] = [themed("faint"), themed("rule"), (span * 100) / Math.max(this.width - GUTTER, 100)];
    const step = [1, 2, 5, 10].map((digit) => digit * 10 ** Math.floor(Math.log10(least))).find((step) => step >= least);
    for (let tick = Math.ceil(start / step); tick * step <= start + span; tick++) {
      const x = Math.round(this.x(tick * step)) + 0.5;
      this.line(x, 0, x, this.height + 3, rule);
      if (x < this.width - 30) this.note(tick ? timeText(tick * step, 10) : "0", x, this.height + 12, faint, "center");
    }
    this.labels.forEach(([y, text]) => this.note(text, GUTTER - 8, y, faint, "right"));
    this.line(GUTTER, this.height + 0.5, this.width, this.height + 0.5, rule);
  }

  drawBoxes() {
    const pen = this.pen;
    for (const box of this.boxes) {
      const [left, width] = this.extent(box);
      if (width < 0) continue;
      const isChosen = this.view.isChosen(box.subject);
      pen.globalAlpha = (box.pale ? 0.3 : 1) * (isChosen ? 1 : 0.2);
      pen.fillStyle = box.color;
      // Neighbours are kept apart where there is room for it.
      const [across, down] = [width, box.height].map((size) => (size > 4 ? size - 1 : Math.max(size, 0.6)));
      pen.fillRect(left, box.top, across, down);
      if (box.label && width > 40 && box.height > 15 && pen.measureText(box.label).width < width - 10) {
        pen.globalAlpha = isChosen ? 1 : 0.3;
        pen.fillStyle = box.pale ? themed("faint") : "#fff";
        pen.fillText(box.label, left + 5, box.top + box.height / 2);
      }
    }
    pen.globalAlpha = 1;
  }

  /** The box under a point, or else the nearest within a few pixels. */
  find(x, y) {
    let [nearest, least] = [undefined, 3];
    for (const box of this.boxes) {
      const [left, width] = this.extent(box);
      const distance = Math.max(left - x, x - left - width, box.top - y, y - box.top - box.height, 0);
      if (width >= 0 && distance <= least) [nearest, least] = [box, distance];
    }
    return nearest;
  }

  hover(event, box) {
    this.outline.hidden = !box;
    showTooltip(event, box?.describe());
    if (!box) return;
    const [left, width] = this.extent(box);
    this.outline.style.cssText = `left: ${left}px; top: ${box.top}px; width: ${width}px; height: ${box.height}px`;
  }

  listen() {
    const { root, view, brush } = this;
    const point = ({ clientX, clientY }) => {
      const { left, top } = root.getBoundingClientRect();
      return [clientX - left, clientY - top];
    };
    const inside = (event) => clamp(point(event)[0], GUTTER, this.width);
    const fraction = (x) => (x - GUTTER) / (this.width - GUTTER);
    let anchor;
    const dragged = (event) => [anchor, inside(event)].sort((a, b) => a - b);
    root.onpointerdown = (event) => {
      if (event.button !== 0) return;
      anchor = inside(event);
      root.setPointerCapture(event.pointerId);
    };
    root.onpointermove = (event) => {
      brush.hidden = anchor === undefined;
      this.hover(event, brush.hidden ? this.find(...point(event)) : undefined);
      if (brush.hidden) return;
      const [from, to] = dragged(event);
      brush.style.cssText = `left: ${from}px; width: ${to - from}px`;
    };
    root.onpointerup = (event) => {
      const [from, to] = dragged(event);
      if (to - from > 4) view.show(view.start + view.span * fraction(from), view.span * (fraction(to) - fraction(from)));
    };
    root.onlostpointercapture = () => ([anchor, brush.hidden] = [undefined, true]);
    root.onpointerleave = (event) => this.hover(event, undefined);
    // A plain wheel scrolls the page. With Ctrl, which a pinch also gives, it zooms, and sideways it pans.
    root.onwheel = (event) => {
      if (event.ctrlKey || event.metaKey) view.zoom(1.01 ** clamp(event.deltaY, -50, 50), fraction(inside(event)));
      else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) view.pan(event.deltaX / this.width);
      else return;
      event.preventDefault();
    };
  }
}

