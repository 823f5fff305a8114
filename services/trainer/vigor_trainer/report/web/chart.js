// One chart, drawn with uPlot once it nears the window. All charts share the axis and the zoom.
//
// Its spec is {title, note, format, isStacked, isWide, hasLegend, end, lines}. `end()` is the
// largest x, and each of `lines()` is {label, colour, x, y}, with null in `y` for no value. A line
// may also have `raw` (before smoothing), `low` and `high` (a band), `isMarked` and `isDashed`.

const CHART_HELP =
  "Drag across a chart to zoom, and double-click to zoom out. " +
  "With a chart in focus, ← and → read values, + and − zoom, and 0 zooms out.";
const charts = new Set();
const nearWindow = new IntersectionObserver(
  (entries) => entries.forEach((entry) => entry.target.chart.setVisible(entry.isIntersecting)),
  { rootMargin: "200px" },
);
const resized = new ResizeObserver((entries) => entries.forEach((e) => e.target.chart.resize()));

/** Draws again the charts that can be seen, and the others once they can. */
function redrawCharts() {
  for (const chart of charts) {
    if (chart.node.isConnected) chart.invalidate();
    else chart.destroy();
  }
}
onView(["axis", "zoom", "smoothing", "theme", "logs"], () => requestAnimationFrame(redrawCharts));

function showCharts(grid, specs) {
  const build = (spec) => new Chart(spec).node;
  sync(grid, specs, (spec) => spec.title, build);
  specs.forEach((spec, i) => (grid.children[i].chart.spec = spec));
}

class Chart {
  constructor(spec) {
    this.spec = spec;
    this.isStale = true;
    this.tip = el("div.tip", { role: "status", hidden: true });
    this.legend = el("div.legend");
    this.area = el("div.plot", {
      tabindex: 0,
      role: "group",
      "aria-label": `Chart: ${spec.title}`,
      "aria-description": CHART_HELP,
      onkeydown: (event) => this.press(event),
      ondblclick: () => setView({ zoom: null }),
      onblur: () => this.plot?.setCursor({ left: -10, top: -10 }),
    });
    const others = () => view.logs.filter((title) => title !== spec.title);
    const onclick = () => setView({ logs: this.isLog ? others() : [...view.logs, spec.title] });
    const log = { onclick, title: "Logarithmic scale", hidden: Boolean(spec.isStacked) };
    this.logButton = el("button.small", log, "log");
    this.node = el(
      `figure.card.chart${spec.isWide ? ".wide" : ""}`,
      el("figcaption", el("h3", { title: spec.title }, spec.title), this.logButton),
      spec.note && el("p.note", spec.note),
      this.area,
      this.legend,
    );
    this.node.chart = this.area.chart = this;
    charts.add(this);
    nearWindow.observe(this.node);
    resized.observe(this.area);
  }

  get isLog() {
    return view.logs.includes(this.spec.title);
  }

  get size() {
    return { width: this.area.clientWidth, height: this.area.clientHeight };
  }

  setVisible(isVisible) {
    this.isVisible = isVisible;
    if (isVisible && this.isStale) this.draw();
  }

  invalidate() {
    this.isStale = true;
    this.setVisible(this.isVisible);
  }

  resize() {
    const { width, height } = this.size;
    if (this.plot && width && (this.plot.width !== width || this.plot.height !== height)) {
      this.plot.setSize({ width, height });
    }
  }

  destroy() {
    this.plot?.destroy();
    charts.delete(this);
    nearWindow.unobserve(this.node);
    resized.unobserve(this.area);
  }

  draw() {
    this.isStale = false;
    this.lines = this.spec.lines();
    const named = this.spec.hasLegend === false || this.lines.length < 2 ? [] : this.lines;
    fill(
      this.legend,
      named.map((line) => el("span", lineKey(line), line.label)),
    );
    this.range = view.zoom ?? [0, this.spec.end() || 1];
    const { series, tables, bands } = plotSeries(this.lines, this.spec.isStacked, this.isLog);
    const options = {
      ...this.size,
      ...plotFrame(this.range, this.spec, this.isLog),
      series: [{}, ...series],
      bands,
      legend: { show: false },
      cursor: {
        y: false,
        points: { show: false },
        drag: { setScale: false, dist: 6 },
        bind: { dblclick: () => null },
        sync: { key: "all", filters: { pub: (type) => /move|leave/.test(type) } },
      },
      hooks: {
        setSelect: [() => this.zoomToSelection()],
        setCursor: [() => this.showTip()],
        ready: [() => this.showKeyCursor()],
      },
    };
    this.plot?.destroy();
    this.plot = new uPlot(options, uPlot.join(tables), this.area);
    this.area.append(this.tip);
    this.tip.hidden = true;
    this.logButton.setAttribute("aria-pressed", this.isLog);
  }

  zoomToSelection() {
    const { left, width } = this.plot.select;
    if (width > 0) setView({ zoom: [left, left + width].map((x) => this.plot.posToVal(x, "x")) });
  }

  showTip() {
    const { left } = this.plot.cursor;
    this.tip.hidden = !(left >= 0 && this.area.matches(":hover, :focus-visible"));
    if (this.tip.hidden) return;
    const x = this.plot.posToVal(left, "x");
    const points = this.lines.map((line) => ({ line, i: nearestPoint(line, x) }));
    const found = points.filter(({ i }) => i !== null);
    const places = found.map(({ line, i }) => line.x[i]);
    const closest = places.reduce((a, b) => (Math.abs(b - x) < Math.abs(a - x) ? b : a), places[0]);
    const { say } = AXES[view.axis];
    const format = this.spec.format ?? ((value) => number(value, 4));
    const rows = found.map(({ line, i }) => {
      const asides = [
        line.raw && `unsmoothed ${format(line.raw[i])}`,
        line.low?.[i] != null && `${format(line.low[i])} to ${format(line.high[i])}`,
        line.x[i] !== closest && say(line.x[i]),
      ];
      const aside = el("span.quiet", asides.filter(Boolean).join(", "));
      return [lineKey(line), el("span", line.label), el("b", format(line.y[i])), aside];
    });
    fill(this.tip, el("div.place", say(closest ?? x)), rows);
    const cursor = left + this.plot.over.offsetLeft;
    const width = this.tip.offsetWidth;
    const start = cursor > this.size.width / 2 ? cursor - 12 - width : cursor + 12;
    this.tip.style.left = `${Math.max(0, Math.min(start, this.size.width - width))}px`;
  }

  /** Where the keys last put it. A redraw, as for a live run's new step, keeps it there. */
  showKeyCursor() {
    const isInRange = this.keyX >= this.range[0] && this.keyX <= this.range[1];
    if (isInRange && this.area.matches(":focus-visible")) {
      this.plot.setCursor({ left: this.plot.valToPos(this.keyX, "x"), top: 1 });
    }
  }

  press(event) {
    if (!this.plot || event.ctrlKey || event.metaKey || event.altKey) return;
    const [from, to] = view.zoom ?? this.range;
    const xs = this.plot.data[0].filter((x) => x >= from && x <= to);
    const at = xs.includes(this.keyX) ? xs.indexOf(this.keyX) : xs.length;
    const stride = event.shiftKey ? Math.ceil(xs.length / 20) : 1;
    const moves = { ArrowLeft: at - stride, ArrowRight: at + stride, Home: 0, End: xs.length };
    const factors = { "+": 0.5, "=": 0.5, "-": 2, 0: Infinity };
    if (event.key in moves && xs.length) {
      this.keyX = xs[Math.max(0, Math.min(xs.length - 1, moves[event.key]))];
      this.showKeyCursor();
    } else if (event.key in factors) {
      const [width, end] = [(to - from) * factors[event.key], this.spec.end()];
      const start = Math.max(0, Math.min(end - width, (xs[at] ?? to) - width / 2));
      if (width < to - from && xs.length < 3) return;
      setView({ zoom: width < end ? [start, start + width] : null });
    } else return;
    event.preventDefault();
  }
}

function lineKey(line) {
  const kind = line.isMarked ? ".marked" : line.isDashed ? ".dashed" : "";
  return el(`span.swatch${kind}`, { style: { "--colour": `var(${line.colour})` } });
}

/** The place of the line's value that is closest to `x`, or null if it has none. */
function nearestPoint(line, x) {
  let best = null;
  line.y.forEach((value, i) => {
    const isCloser = best === null || Math.abs(line.x[i] - x) < Math.abs(line.x[best] - x);
    if (value !== null && isCloser) best = i;
  });
  return best;
}
