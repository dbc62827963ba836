// Draws tracks on one axis of time. A frame visits only the spans that are in view.

const GUTTER = 74,
  AXIS = 24,
  TITLE = 28,
  LANE = 26,
  MEMORY = 96;
const NARROWEST_NS = 1000;
const KINDS = ["wait", "copy", "compute", "transfer"];

// The first index whose entry passes `test`, which all later ones pass too.
function firstWhere(list, test) {
  let low = 0,
    high = list.length;
  while (low < high) {
    const middle = (low + high) >> 1;
    if (test(list[middle])) high = middle;
    else low = middle + 1;
  }
  return low;
}

class Chart {
  // `describe(track, span)` gives the contents of a tooltip.
  constructor(canvas, tip, describe) {
    Object.assign(this, { canvas, tip, describe, pen: canvas.getContext("2d") });
    this.listen();
  }

  show(graph) {
    const tracks = [graph.before, graph.after, graph.measured?.track].filter(Boolean);
    this.graph = graph;
    this.lanes = [];
    let y = AXIS;
    for (const track of tracks) {
      y += TITLE;
      for (const name of ["GPU", "link"]) {
        const spans = track.spans.filter((x) => (x.kind === "transfer") === (name === "link"));
        // Measured spans may overlap, so searches go by the latest end so far.
        let reach = 0;
        for (const span of spans) span.reach = reach = Math.max(reach, span.end);
        this.lanes.push({ track, name, spans, y });
        y += LANE + 2;
      }
      if (track === graph.after) y += 12; // for the lower bound's label
    }
    this.memoryTop = y + TITLE + 2;
    this.canvas.style.height = `${this.memoryTop + MEMORY + 8}px`;
    this.total = 1.01 * Math.max(NARROWEST_NS, ...tracks.map((x) => x.step_ns));
    this.reset();
  }

  reset() {
    this.marked = null;
    this.view(0, this.total);
  }

  view(begin, length) {
    this.length = Math.min(this.total, Math.max(NARROWEST_NS, length));
    this.begin = Math.max(0, Math.min(begin, this.total - this.length));
    this.tip.hidden = true;
    this.redraw();
  }

  zoom(factor, around = this.begin + this.length / 2) {
    const length = Math.max(NARROWEST_NS, this.length * factor);
    this.view(around - ((around - this.begin) * length) / this.length, length);
  }

  // Fades all but some steps of the explained graph, and brings them into view.
  focus(steps) {
    const marked = (this.marked = new Set(steps));
    const spans = this.graph.after.spans.filter((x) => marked.has(x.step));
    const begin = spans.reduce((least, x) => Math.min(least, x.begin), this.total);
    const length = spans.reduce((most, x) => Math.max(most, x.end), begin) - begin;
    if (spans.length) this.view(begin - length, 3 * length);
    this.canvas.parentNode.scrollIntoView({ block: "nearest" });
  }

  get width() {
    return Math.max(1, this.pixels - GUTTER);
  }
  xOf(time) {
    return GUTTER + ((time - this.begin) / this.length) * this.width;
  }
  timeAt(x) {
    return this.begin + ((x - GUTTER) / this.width) * this.length;
  }

  listen() {
    const { canvas } = this;
    canvas.onpointerdown = (event) => {
      canvas.setPointerCapture(event.pointerId);
      this.held = this.timeAt(event.offsetX);
    };
    canvas.onpointermove = (event) => {
      if (!canvas.hasPointerCapture(event.pointerId)) this.hover(event.offsetX, event.offsetY);
      else this.view(this.begin + this.held - this.timeAt(event.offsetX), this.length);
    };
    canvas.onpointerleave = () => (this.tip.hidden = true);
    canvas.ondblclick = (event) => this.zoom(1 / 3, this.timeAt(event.offsetX));
    canvas.onwheel = (event) => {
      if (event.ctrlKey || event.metaKey) {
        const turn = Math.max(-50, Math.min(50, event.deltaY));
        this.zoom(Math.exp(turn / 100), this.timeAt(event.offsetX));
      } else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) {
        this.view(this.timeAt(GUTTER + event.deltaX), this.length);
      } else return;
      event.preventDefault();
    };
    const pan = (share) => this.view(this.begin + share * this.length, this.length);
    const keys = {
      "+": () => this.zoom(0.5),
      "=": () => this.zoom(0.5),
      "-": () => this.zoom(2),
      ArrowLeft: () => pan(-0.2),
      ArrowRight: () => pan(0.2),
      Escape: () => this.reset(),
    };
    canvas.onkeydown = (event) => void keys[event.key]?.();
    new ResizeObserver(() => this.redraw()).observe(canvas);
    matchMedia("(prefers-color-scheme: dark)").onchange = () => this.redraw();
  }

  hover(x, y) {
    const { tip, graph } = this,
      time = this.timeAt(x);
    const lane = this.lanes.find((lane) => y >= lane.y && y < lane.y + LANE);
    let contents = [];
    if (lane) {
      const span = lane.spans[firstWhere(lane.spans, (span) => span.reach >= time)];
      if (span && this.xOf(span.begin) <= x + 1) contents = this.describe(lane.track, span);
    } else if (y >= this.memoryTop) {
      contents = [graph.before, graph.after]
        .filter((track) => time <= track.step_ns)
        .map((track) => {
          const point = track.memory[firstWhere(track.memory, ([at]) => at > time) - 1];
          return element("div", `${track.title}: ${size(point?.[1] ?? 0)}`);
        });
    }
    tip.hidden = x < GUTTER || !contents.length;
    tip.replaceChildren(...contents);
    tip.style.left = `${Math.max(0, Math.min(x + 12, this.pixels - tip.offsetWidth))}px`;
    tip.style.top = `${this.canvas.offsetTop + y + 18}px`;
  }

  redraw() {
    this.frame ||= requestAnimationFrame(() => this.draw());
  }

  draw() {
    const { canvas, pen } = this,
      style = getComputedStyle(canvas);
    const names = ["panel", "line", "seam", "ink", "faint", "memory", ...KINDS];
    this.colours = Object.fromEntries(names.map((x) => [x, style.getPropertyValue(`--${x}`)]));
    this.family = style.fontFamily;
    this.frame = 0;
    this.pixels = canvas.clientWidth;
    canvas.width = this.pixels * devicePixelRatio;
    canvas.height = canvas.clientHeight * devicePixelRatio;
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.textBaseline = "middle";
    this.drawAxis();
    for (const lane of this.lanes) this.drawLane(lane);
    this.drawBound();
    this.drawMemory();
  }

  // Gives where the text ends.
  text(text, x, y, colour = "faint", align = "left", weight = 400) {
    const { pen } = this;
    pen.font = `${weight} 12px ${this.family}`;
    pen.fillStyle = this.colours[colour] ?? colour;
    pen.textAlign = align;
    pen.fillText(text, x, y);
    return x + pen.measureText(text).width;
  }

  box(colour, x, y, width, height) {
    this.pen.fillStyle = this.colours[colour];
    this.pen.fillRect(x, y, width, height);
  }

  drawAxis() {
    const least = (this.length * 90) / this.width,
      power = 10 ** Math.floor(Math.log10(least));
    const step = power * [1, 2, 5, 10].find((x) => x * power >= least);
    const [unit, scale] = this.begin + this.length >= 2e6 ? ["ms", 1e6] : ["us", 1e3];
    for (let n = 0; n <= this.length / step; n++) {
      const time = (Math.ceil(this.begin / step) + n) * step,
        x = this.xOf(time);
      this.box("line", x, 8, 1, AXIS - 8);
      if (x < this.pixels - 50) this.text(`${+(time / scale).toFixed(6)} ${unit}`, x + 4, 15);
    }
    this.box("line", GUTTER, AXIS, this.width, 1);
  }

  drawTitle(track, y) {
    let x = this.text(track.title, GUTTER, y, "ink", "left", 600);
    x = this.text(
      `${duration(track.step_ns)}, of which ${duration(track.exposed_ns)} exposed`,
      x + 10,
      y,
      "ink",
    );
    if (x + this.pen.measureText(track.note).width + 20 < this.pixels)
      this.text(track.note, x + 14, y);
  }

  drawLane({ track, name, spans, y }) {
    const { pen, marked } = this;
    if (name === "GPU") this.drawTitle(track, y - 11);
    this.text(name, GUTTER - 8, y + LANE / 2, "faint", "right");
    this.box("panel", GUTTER, y, this.width, LANE);
    // Spans that meet in a pixel share its height, so that the colours keep their proportions.
    const columns = new Map();
    const share = (x, paint, amount) => {
      if (!columns.has(x)) columns.set(x, new Float64Array(2 * KINDS.length));
      columns.get(x)[paint] += amount;
    };
    const fill = (paint, ...rectangle) => {
      pen.globalAlpha = paint % 2 ? 0.25 : 1;
      this.box(KINDS[paint >> 1], ...rectangle);
      pen.globalAlpha = 1;
    };
    const wide = [];
    for (let n = firstWhere(spans, (x) => x.reach > this.begin); n < spans.length; n++) {
      const span = spans[n];
      const left = Math.max(GUTTER, this.xOf(span.begin)),
        right = Math.min(this.pixels, this.xOf(span.end));
      if (left >= this.pixels) break;
      if (right <= left) continue;
      // The steps of the first track may be others than those that are explained.
      const faded = !!marked && track !== this.graph.before && !marked.has(span.step);
      const paint = 2 * KINDS.indexOf(span.kind) + faded,
        first = Math.floor(left),
        last = Math.floor(right);
      share(first, paint, Math.min(right, first + 1) - left);
      if (last > first) share(last, paint, right - last);
      if (last > first + 1) fill(paint, first + 1, y, last - first - 1, LANE);
      if (right - left > 6) wide.push([span, left, right, y, faded ? "faint" : "#fff"]);
    }
    for (const [x, shares] of columns) {
      let top = 0;
      shares.forEach((amount, paint) => {
        const height = Math.min(amount * LANE, LANE - top);
        if (height > 0) fill(paint, x, y + top, 1, height);
        top += height;
      });
    }
    for (const span of wide) this.label(...span);
  }

  label(span, left, right, y, colour) {
    for (const edge of [left, right]) this.box("seam", Math.floor(edge), y, 1, LANE);
    if (right - left < 24) return;
    this.pen.font = `12px ${this.family}`;
    const fits = (text) => this.pen.measureText(text).width < right - left - 7;
    const whole = `${span.name}  ${span.source.split("/").pop()}`;
    const text = [whole, span.name, span.kind === "wait" && "wait"].find((x) => x && fits(x));
    if (text) this.text(text, left + 4, y + LANE / 2, colour);
  }

  dashed(colour, points, dashes) {
    const { pen } = this;
    pen.beginPath();
    for (const [x, y] of points) pen.lineTo(x, y);
    pen.strokeStyle = this.colours[colour];
    pen.setLineDash(dashes);
    pen.stroke();
  }

  drawBound() {
    const bound = this.graph.lower_bound_ns,
      x = this.xOf(bound);
    const { y } = this.lanes.find((lane) => lane.track === this.graph.after),
      bottom = y + 2 * LANE + 18;
    if (x < GUTTER || x > this.pixels) return;
    this.dashed(
      "ink",
      [
        [x, y - 2],
        [x, bottom],
      ],
      [4, 3],
    );
    const side = x > this.pixels - 150 ? -1 : 1;
    this.text(
      `lower bound ${duration(bound)}`,
      x + 5 * side,
      bottom - 6,
      "ink",
      side < 0 ? "right" : "left",
    );
  }

  drawMemory() {
    const {
      pen,
      memoryTop: top,
      graph: { before, after, cap },
    } = this;
    const most = Math.max(1, before.peak_bytes, after.peak_bytes);
    const least = [before, after]
      .flatMap((x) => x.memory)
      .reduce((low, x) => Math.min(low, x[1]), 0);
    // A far cap would flatten the curves.
    const inScale = cap && cap.bytes <= 4 * (most - least),
      high = inScale ? Math.max(most, cap.bytes) : most;
    const yOf = (bytes) => top + 4 + ((high - bytes) / (high - least)) * (MEMORY - 4);
    let x = this.text("Memory", GUTTER, top - 11, "ink", "left", 600);
    x = this.text(`■ ${after.title}`, x + 10, top - 11, "memory");
    x = this.text(`― ${before.title}`, x + 12, top - 11);
    if (cap) {
      const words = `- - ${cap.exact ? "" : "assumed "}cap ${size(cap.bytes)}${inScale ? "" : ", far above"}`;
      this.text(words, x + 12, top - 11, "wait");
    }
    this.box("panel", GUTTER, top, this.width, MEMORY);
    for (const bytes of [high, least])
      this.text(size(bytes), GUTTER - 4, yOf(bytes), "faint", "right");
    if (yOf(least) - yOf(0) > 14 && yOf(0) - yOf(high) > 14)
      this.text("0", GUTTER - 4, yOf(0), "faint", "right");
    for (const track of [before, after]) {
      const points = this.staircase(track).map(([x, bytes]) => [x, yOf(bytes)]);
      this.dashed(track === after ? "memory" : "faint", points, []);
      if (track !== after || !points.length) continue;
      pen.lineTo(points.at(-1)[0], yOf(0));
      pen.lineTo(GUTTER, yOf(0));
      pen.fillStyle = `${this.colours.memory}40`;
      pen.fill();
    }
    if (inScale)
      this.dashed(
        "wait",
        [
          [GUTTER, yOf(cap.bytes)],
          [this.pixels, yOf(cap.bytes)],
        ],
        [6, 4],
      );
  }

  // The corners of the memory curve in view. Each pixel keeps its highest value and its last.
  staircase({ memory, step_ns }) {
    const points = [],
      end = Math.min(step_ns, this.begin + this.length);
    if (end < this.begin) return points;
    let n = Math.max(0, firstWhere(memory, ([at]) => at >= this.begin) - 1);
    const pixel = (n) => Math.max(GUTTER, Math.round(this.xOf(memory[n][0])));
    while (n < memory.length && memory[n][0] <= end) {
      const x = pixel(n);
      let highest = -Infinity;
      if (points.length) points.push([x, points.at(-1)[1]]);
      do highest = Math.max(highest, memory[n++][1]);
      while (n < memory.length && pixel(n) === x);
      points.push([x, highest], [x, memory[n - 1][1]]);
    }
    return points.length ? [...points, [this.xOf(end), points.at(-1)[1]]] : points;
  }
}
