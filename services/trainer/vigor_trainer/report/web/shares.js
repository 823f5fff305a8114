// Where the rollouts and the time went: totals over the run as bars, and their charts by step.

const MOST_SIZE_BANDS = 8;

/** A bar for each run. `amountsOf(run)` has an amount for each of `labels`. */
function shareBars(title, runs, labels, colours, amountsOf, say) {
  const rows = runs.map((run) => ({ run, amounts: amountsOf(run) }));
  const filled = rows.filter(({ amounts }) => amounts.some((amount) => amount > 0));
  if (!filled.length) return null;
  const shareOf = (amounts, i) => amounts[i] / amounts.reduce((a, b) => a + b);
  const bar = ({ run, amounts }) => {
    const parts = amounts.map((amount, i) => {
      const share = shareOf(amounts, i);
      const style = { "flex-grow": share, background: `var(${colours[i]})` };
      const title = `${labels[i]}: ${say(amount)}, ${percent(share)}`;
      const attributes = { style, title, role: "img", "aria-label": title };
      return amount > 0 && el("span", attributes, share > 0.09 && percent(share));
    });
    return [runs.length > 1 && el("div.bar-name", run.name), el("div.bar", parts)];
  };
  const keys = labels.map((label, i) => {
    const amount = runs.length === 1 && [": ", el("b", say(filled[0].amounts[i]))];
    return filled.some((row) => row.amounts[i]) && el("span", swatch(colours[i]), label, amount);
  });
  return el("figure.card", el("h3", title), filled.map(bar), el("div.legend", keys));
}

function sizeBars(runs) {
  const sizesOf = (run) => run.totalsUnder("group_sizes/").map(([size, n]) => [Number(size), n]);
  const sizes = [...new Set(runs.flatMap(sizesOf).map(([size]) => size))].sort((a, b) => a - b);
  const width = Math.ceil(sizes.length / MOST_SIZE_BANDS);
  const bands = [];
  for (let i = 0; i < sizes.length; i += width) bands.push(sizes.slice(i, i + width));
  const labels = bands.map((band) => `size ${[...new Set([band[0], band.at(-1)])].join("–")}`);
  const amountsOf = (run) =>
    bands.map((band) => band.reduce((sum, size) => sum + run.total(`group_sizes/${size}`), 0));
  const colours = bands.map((_, i) => colourOf(i));
  const say = (groups) => counted(groups, "group");
  return shareBars("Group sizes", runs, labels, colours, amountsOf, say);
}

function rolloutBars(runs) {
  const kinds = (run) => Object.keys(OUTCOMES).map((name) => run.total(`outcomes/${name}`));
  const endings = (run) => {
    const cutOff = run.total("truncated");
    return [run.total("generated_rollouts") - cutOff, cutOff, run.total("discarded_rollouts")];
  };
  const labels = ["finished", "cut off", "started ahead and not needed"];
  const colours = ["--series-0", "--warning-fill", "--series-7"];
  return [
    shareBars("By kind of group", runs, Object.values(OUTCOMES), OUTCOME_COLOURS, kinds, count),
    shareBars("By how they ended", runs, labels, colours, endings, count),
    sizeBars(runs),
  ];
}

function timeBars(runs) {
  const seconds = (run) => PHASES.map((phase) => run.total(`time/${phase}`));
  const colours = PHASES.map((_, i) => colourOf(i));
  return shareBars("Over the whole run", runs, PHASES, colours, seconds, duration);
}

function sharesSection(id, title, note, barsOf, entriesOf) {
  const [bars, grid] = [el("div.row"), chartGrid(entriesOf)];
  grid.node.className = "row";
  const node = section(id, title, note, bars, grid.node);
  return {
    node,
    show(runs, isOverlay) {
      fill(bars, barsOf(runs));
      grid.show(runs, isOverlay);
      node.hidden = !bars.children.length;
    },
  };
}

function rolloutsSection() {
  const note =
    "A group is one prompt's rollouts in one step. It is mixed if their rewards differ. " +
    "Where they are equal, all right or all wrong, most methods learn nothing from it.";
  return sharesSection("rollouts", "Where the rollouts went", note, rolloutBars, rolloutCharts);
}

function timeSection() {
  const note =
    "As the trainer saw it: generate is waiting for groups, push is sending weights to the " +
    "engines, and eval is waiting for held-out scores.";
  return sharesSection("time", "Where the time went", note, timeBars, timeCharts);
}
