// Puts the report's sections together, and gives them the runs.

const NAVIGATION = {
  curves: "Curves",
  groups: "Groups",
  failing: "Always failing",
  rollouts: "Rollouts",
  time: "Time",
  metrics: "All metrics",
};

function describe(runs) {
  const distinct = (pick) => [...new Set(runs.map(({ config }) => pick(config)))].filter(Boolean);
  const models = distinct((config) => config.model?.name);
  const strategies = distinct((config) => config.strategy?.name).map((name) => `strategy ${name}`);
  return [...models, ...(runs.length > 1 ? [] : strategies)].join(" · ");
}

function startReport(data) {
  let runs = data.runs.map((run, index) => new Run(run, index));
  const isOverlay = runs.length > 1;
  const shownRuns = () => {
    const shown = runs.filter((run) => !view.hiddenRuns.includes(run.name));
    return shown.length ? shown : runs;
  };
  const smoothing = smoothingControl(shownRuns);
  const sections = [
    ...[summarySection(() => runs), curvesSection(), new GroupBrowser(), failingSection()],
    ...[rolloutsSection(), timeSection(), settingsSection(), metricsSection()],
  ];
  const show = () =>
    keepingScroll(() => {
      for (const each of [smoothing, ...sections]) each.show(shownRuns(), isOverlay);
      redrawCharts();
    });
  const liveness = new Liveness(data, (newer) => {
    runs = newer.runs.map((run, index) => new Run(run, index));
    show();
  });
  const links = Object.entries(NAVIGATION).map(([id, name]) => el("a", { href: `#${id}` }, name));
  const name = isOverlay ? `${runs.length} runs` : runs[0].name;
  document.body.append(
    el("header", el("h1", name), liveness.pill, el("p.quiet", describe(runs))),
    el(
      "div.toolbar",
      el("nav", { "aria-label": "Sections" }, links),
      el("div.controls", axisControls(Object.keys(AXES)), smoothing.node, themeButton()),
      isOverlay && runToggles(runs),
    ),
    el(
      "main",
      liveness.banner,
      sections.map((each) => each.node),
    ),
  );
  onView(["hiddenRuns"], show);
  show();
}

if (!isReread) startReport(pageData());
