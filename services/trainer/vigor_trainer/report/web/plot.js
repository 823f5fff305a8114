// Turns a chart's lines and scales into uPlot's options.

const FEW_POINTS = 24;

/** uPlot's series, a table of data for each, and the bands between them. */
function plotSeries(lines, isStacked, isLog) {
  const [series, tables, bands] = [[], [], []];
  const add = (x, y, options) => {
    tables.push([x, isLog ? y.map((value) => (value > 0 ? value : null)) : y]);
    const unseen = { width: 0, points: { show: false } };
    return series.push({ spanGaps: true, pxAlign: 0, ...unseen, ...options });
  };
  if (isStacked) {
    let below = [];
    const tops = lines.map((line) => (below = line.y.map((y, i) => (below[i] ?? 0) + (y ?? 0))));
    // The tallest comes first, and each lower one is painted over it.
    for (let i = lines.length - 1; i >= 0; i--) {
      const colour = cssValue(lines[i].colour);
      const points = { show: tops[i].length === 1, stroke: colour, fill: colour, size: 7 };
      add(lines[i].x, tops[i], { fill: colour, points });
    }
    return { series, tables, bands };
  }
  for (const line of lines) {
    const colour = cssValue(line.colour);
    const faint = colour + (lines.length > 2 ? "1c" : "38");
    if (line.raw) add(line.x, line.raw, { stroke: faint, width: 1 });
    if (line.low) {
      const edges = [line.high, line.low].map((edge) => add(line.x, edge, {}));
      bands.push({ series: edges, fill: `${colour}26` });
    }
  }
  for (const line of lines) {
    const colour = cssValue(line.colour);
    const values = line.y.filter((value) => value !== null).length;
    const show = values <= (line.isMarked ? 3 * FEW_POINTS : FEW_POINTS);
    const fill = line.isMarked ? cssValue("--card") : colour;
    add(line.x, line.y, {
      stroke: colour,
      width: 1.75,
      dash: line.isMarked || line.isDashed ? [5, 4].map((n) => n * devicePixelRatio) : [],
      points: { show, stroke: colour, fill, width: 1.5, size: line.isMarked ? 7 : 4 },
    });
  }
  return { series, tables, bands };
}

function plotFrame(range, spec, isLog) {
  const axis = AXES[view.axis];
  const format = spec.format ?? ((value) => number(value, 4));
  const common = {
    stroke: cssValue("--quiet"),
    font: "11px system-ui, sans-serif",
    grid: { stroke: cssValue("--grid"), width: 1 },
    ticks: { show: false },
  };
  const labels = (write) => (_, ticks) => ticks.map((tick) => (tick === null ? "" : write(tick)));
  const x = { ...common, size: 24, space: 60, incrs: axis.ticks, grid: { show: false } };
  const linear = (_, low, high) => yRange(low ?? 0, high ?? 1, spec);
  return {
    padding: [8, 16, 0, 0],
    scales: { x: { time: false, range }, y: isLog ? { distr: 3 } : { range: linear } },
    axes: [
      { ...x, values: labels((tick) => axis.tick(tick, 5)) },
      { ...common, size: 52, space: 28, values: labels(format) },
    ],
  };
}

/** Starts at zero, unless that would flatten the curve. A share goes from 0 to at most 100%. */
function yRange(low, high, { format, isStacked }) {
  if (low === 0 && high === 0) return [0, 1];
  // The second term keeps a curve that hardly moves from filling the chart.
  const margin = Math.max((high - low) * 0.08, Math.abs(high) * 0.04);
  if (format === percent) return [0, high < 1.001 ? Math.min(1, high + margin) : high + margin];
  const isFromZero = isStacked || (low >= 0 && (low <= high / 2 || low === high));
  return [isFromZero ? 0 : low - margin, high + margin];
}
