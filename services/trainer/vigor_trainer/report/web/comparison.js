// The page of `vigor compare`: each variant's mean curve with its band, and the tables.

function startComparison({ title, heading, verdicts, tables, variants }) {
  const grid = el("div.row");
  const controls = el("div.controls", axisControls(["total_rollouts", "total_s"]), themeButton());
  const tableSection = ([name, [head, ...rows]]) => section(null, name, null, table(head, rows));
  document.body.append(
    el("header", el("h1", title), el("p.quiet", heading)),
    el(
      "main",
      el(
        "ul.card.verdicts",
        verdicts.map((verdict) => el("li", verdict)),
      ),
      el("div.toolbar", el("p.note", CHART_HELP), controls),
      grid,
      tables.map(tableSection),
    ),
  );
  const lines = () =>
    variants.map((variant, index) => ({
      ...variant,
      x: variant[view.axis],
      colour: colourOf(index),
      isDashed: index >= COLOURS,
    }));
  const end = () => Math.max(...lines().map((line) => line.x.at(-1)));
  showCharts(grid, [{ title: "Held-out reward", isWide: true, lines, end }]);
}

startComparison(pageData());
