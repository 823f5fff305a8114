// The top of the page: what is wrong, and the run's main figures.

const MOST_STRETCHES = 4;

/** Each figure is `[name, value, remark]`, with no value where the run has none. */
function figuresOf(run) {
  const rollouts = run.total("generated_rollouts");
  const share = (key) => (rollouts ? percent(run.total(key) / rollouts) : null);
  const change = (key) => {
    const values = run.values(key);
    return [values.at(-1)?.toFixed(3), values.length > 1 && `from ${values[0].toFixed(3)}`];
  };
  const [planned, seconds] = [run.planned_steps ?? run.config.run?.steps, run.total("step_s")];
  const budget = run.config.run?.rollouts;
  const done = planned ? run.step / planned : rollouts / budget;
  const isTimed = run.state === "live" && done > 0 && done < 1;
  const left = isTimed && `about ${duration((seconds * (1 - done)) / done)} left`;
  const audited = run.total("audit_prompts");
  const mixed = audited ? percent(run.total("audit_mixed") / audited) : null;
  return [
    ["Held-out reward", ...change("eval_reward")],
    ["Training reward", ...change("reward")],
    ["Steps", count(run.step), planned > 0 && `of ${count(planned)}`],
    ["Rollouts", number(rollouts, 4), budget > 0 && `of ${number(budget, 4)}`],
    ["No gradient", share("wasted_rollouts"), "of rollouts"],
    ["Cut off", share("truncated"), "of rollouts"],
    ["Time in steps", duration(seconds), left],
    ["Pruned, yet mixed", mixed, `of ${count(audited)} audited`],
  ];
}

function tiles(run) {
  const tile = ([name, value, remark]) =>
    value && el("div.card", el("dt", name), el("dd", el("b", value), " ", el("span", remark)));
  return el("dl.tiles", figuresOf(run).map(tile));
}

function runsTable(runs) {
  const figures = runs.map(figuresOf);
  const used = figures[0].map((_, i) => i).filter((i) => figures.some((own) => own[i][1]));
  const cell = ([, value, remark], i) =>
    value && [value, i < 3 && remark && el("span.quiet", ` ${remark}`)];
  const rows = runs.map((run, place) => [
    el("span.name", swatch(run.colour), run.name),
    run.state === "live" ? "live when written" : run.state,
    asText(run.config.strategy?.name),
    ...used.map((i) => cell(figures[place][i], i)),
  ]);
  return table(["Run", "State", "Strategy", ...used.map((i) => figures[0][i][0])], rows);
}

function diagnosisCard({ runName, title, evidence, cause, advice, steps, is_current }) {
  const stretch = ([first, last]) => {
    const onclick = () => setView({ axis: "step", zoom: [Math.max(0, first - 1), last + 1] });
    const label = first === last ? `step ${first}` : `steps ${first}–${last}`;
    return el("button.small", { onclick, title: "Zoom the charts to these steps" }, label);
  };
  const earlier = steps.length - MOST_STRETCHES;
  return el(
    `details.card.diagnosis${is_current ? ".current" : ""}`,
    { open: is_current && !runName },
    el("summary", el("b", runName && `${runName}: `, title), !is_current && " (no longer)"),
    el("p", `${evidence} ${cause}`),
    el(
      "ul",
      advice.map((sentence) => el("li", sentence)),
    ),
    el(
      "p.quiet",
      "Seen in ",
      steps.slice(-MOST_STRETCHES).map(stretch),
      earlier > 0 && "and earlier",
    ),
  );
}

function damageNotice({ name, damaged }) {
  const text = `${name}: lines of ${damaged.join(" and ")} are cut short or damaged, and left out.`;
  return damaged.length > 0 && el("p.card.banner", text);
}

function summarySection(allRuns) {
  const [problems, figures, damage] = [el("div"), el("div"), el("div")];
  return {
    node: el("section", { id: "summary", "aria-label": "Summary" }, damage, problems, figures),
    show(runs, isOverlay) {
      const diagnoses = runs
        .flatMap((run) =>
          run.diagnoses.map((each) => ({ ...each, runName: isOverlay && run.name })),
        )
        .sort((a, b) => b.is_current - a.is_current);
      fill(damage, runs.map(damageNotice));
      sync(problems, diagnoses, (each) => `${each.runName} ${each.name}`, diagnosisCard);
      fill(figures, isOverlay ? runsTable(allRuns()) : tiles(runs[0]));
    },
  };
}

/** A button for each run, which is the legend of every chart, and hides or shows that run. */
function runToggles(runs) {
  const toggle = (run) => {
    const isShown = () => !view.hiddenRuns.includes(run.name);
    const onclick = () => {
      const others = view.hiddenRuns.filter((name) => name !== run.name);
      const hiddenRuns = isShown() ? [...others, run.name] : others;
      if (runs.some((each) => !hiddenRuns.includes(each.name))) setView({ hiddenRuns });
      button.setAttribute("aria-pressed", isShown());
    };
    const key = lineKey({ colour: run.colour, isDashed: run.index >= COLOURS });
    const button = el("button", { onclick, "aria-pressed": String(isShown()) }, key, run.name);
    return button;
  };
  return el("div.toggles", { role: "group", "aria-label": "Runs to show" }, runs.map(toggle));
}
