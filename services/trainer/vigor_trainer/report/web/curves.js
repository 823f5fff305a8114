// Turns the catalog's entries into charts of the runs that are shown.

/** Colour tells runs apart where several are overlaid, and otherwise a chart's metrics. */
function chartSpecs(entries, runs, isOverlay) {
  const present = (entry) => [...entry.keys].filter(([key]) => runs.some((r) => r.keys.has(key)));
  const apart = (entry) =>
    present(entry).map(([key, label]) => ({
      ...entry,
      title: `${entry.title}: ${label}`,
      keys: new Map([[key, label]]),
      shareOf: entry.isShare && [...entry.keys.keys()],
      isStacked: false,
    }));
  const mustSplit = (entry) =>
    !entry.staysWhole && present(entry).length > (isOverlay ? 1 : COLOURS);
  return entries
    .flatMap((entry) => (mustSplit(entry) ? apart(entry) : [entry]))
    .filter((entry) => present(entry).length)
    .map((entry) => ({
      title: entry.title,
      note: entry.note,
      format: entry.isShare ? percent : entry.format,
      isWide: entry.isWide,
      isStacked: entry.isStacked && !isOverlay,
      hasLegend: !isOverlay,
      end: () => Math.max(...runs.map((run) => run.end)),
      lines: () => runs.flatMap((run) => linesOf(entry, run, smoothingSteps(runs), isOverlay)),
    }));
}

function linesOf(entry, run, steps, isOverlay) {
  const keys = [...entry.keys.keys()];
  const parts = entry.isShare ? (entry.shareOf || keys).filter((key) => run.keys.has(key)) : [];
  const partValues = parts.map((key) => run.line(key, steps).y);
  const asShare = (value, i) => value / (partValues.reduce((sum, y) => sum + y[i], 0) || 1);
  return keys.flatMap((key, place) => {
    if (!run.keys.has(key)) return [];
    const line = run.line(key, steps);
    if (entry.isShare) Object.assign(line, { y: line.y.map(asShare), raw: null });
    const label = entry.keys.get(key);
    if (!isOverlay) return { ...line, label, colour: entry.colours?.[place] ?? colourOf(place) };
    const isDashed = run.index >= COLOURS;
    const named = keys.length > 1 ? `${run.name}, ${label}` : run.name;
    return { ...line, label: named, colour: run.colour, isDashed };
  });
}

function chartGrid(entriesOf) {
  const node = el("div.grid");
  const show = (runs, isOverlay) => {
    const keys = [...new Set(runs.flatMap((run) => [...run.keys]))].sort();
    showCharts(node, chartSpecs(entriesOf(keys), runs, isOverlay));
  };
  return { node, show };
}

function curvesSection() {
  const grid = chartGrid(rewardCharts);
  const [empty, leftOut] = [el("p.empty", "No step has ended yet."), el("p.note")];
  return {
    node: section("curves", "Curves", CHART_HELP, empty, grid.node, leftOut),
    show(runs, isOverlay) {
      grid.show(runs, isOverlay);
      empty.hidden = runs.some((run) => run.keys.size);
      const width = Math.max(...runs.map((run) => run.training.linesPerPoint));
      fill(
        leftOut,
        width > 1 && `To keep this page small, a point is the mean of up to ${width} steps. `,
        runs.some((run) => run.has_too_many_curves) && "There are too many metrics to show all. ",
        width > 1 && "metrics.jsonl has every step.",
      );
    },
  };
}

function metricsSection() {
  const matches = (key) => key.toLowerCase().includes((view.metric ?? "").trim().toLowerCase());
  const grid = chartGrid((keys) => keys.filter(matches).map((key) => one(key, key)));
  const filter = filterControl("input", "metric", "Metric", {
    type: "search",
    placeholder: "Find a metric",
  });
  const note = "Every number in metrics.jsonl, under its own key, and the shares made from them.";
  let last;
  onView(["metric"], () => {
    grid.show(...last);
    redrawCharts();
  });
  return {
    node: section("metrics", "All metrics", note, el("div.filters", filter), grid.node),
    show: (...shown) => grid.show(...(last = shown)),
  };
}

function smoothingControl(currentRuns) {
  const oninput = () => setView({ smoothing: SMOOTHING_STEPS[slider.value] });
  const slider = el("input", { type: "range", max: SMOOTHING_STEPS.length - 1, oninput });
  const amount = el("span.amount");
  const show = () => {
    const steps = smoothingSteps(currentRuns());
    slider.value = SMOOTHING_STEPS.indexOf(steps);
    amount.textContent = steps > 1 ? `${steps} steps` : "off";
    slider.setAttribute("aria-valuetext", amount.textContent);
  };
  onView(["smoothing"], show);
  return { node: el("label.smoothing", "Smoothing", slider, amount), show };
}
