// The prompts that no rollout has solved, each with a rollout that failed where one was kept.

const FAILING_AT_FIRST = 8;

function failingRow({ id, steps, rollouts, agreeing, group, runName }) {
  const found = group?.rollouts[0].found_answer;
  const isAgreed = agreeing > 1 && agreeing > group.group_size / 2;
  const cell = (text, ...more) => el("span.cell", text ?? "–", more);
  const tries = `${counted(rollouts, "rollout")} in ${counted(steps, "step")}`;
  const agreement = found != null && el("span.quiet", `${agreeing} of ${group.group_size}: `);
  const ontoggle = () => {
    if (!row.open || row.children.length > 1) return;
    const kept = group
      ? [
          promptView(group),
          el("p.note", `From step ${count(group.step)}:`),
          rolloutView(group.rollouts[0]),
        ]
      : el("p.note", "No text of this prompt was kept. Its id names its row in the data.");
    row.append(el("div.group", kept));
  };
  const summary = el(
    "summary",
    cell(
      el("span.quiet", [runName, asText(id)].filter(Boolean).join(" · ")),
      " ",
      group && questionOf(group).slice(0, 300),
    ),
    cell(group?.answer == null ? null : asText(group.answer).slice(0, 100)),
    cell(agreement ? [agreement, el(isAgreed ? "mark" : "bdi", asText(found))] : null),
    cell(el("span.quiet", tries)),
  );
  const row = el("details", { ontoggle }, summary);
  return row;
}

function failingTally({ name, failing: { tried, unsolved, listed } }, isOverlay) {
  const sentences = [
    isOverlay && `${name}:`,
    `${count(unsolved)} of the ${counted(tried, "prompt")} tried so far never had a right rollout.`,
    listed.length < unsolved && `The ${count(listed.length)} that failed most often are listed.`,
    tried > 0 &&
      unsolved === tried &&
      "Right means that the reward reaches batch.success_threshold.",
  ];
  return el("p.tally", sentences.filter(Boolean).join(" "));
}

function failingSection() {
  const [tallies, rows] = [el("div"), el("div.rows")];
  const titles = ["Prompt", "Gold answer", "Commonest answer found", "Failed"];
  const list = el(
    "div.card.failing",
    el(
      "div.head",
      titles.map((each) => el("span", each)),
    ),
    rows,
  );
  const more = el("button", { onclick: () => setView({ allFailing: !view.allFailing }) });
  let entries = [];
  const showRows = () => {
    const shown = view.allFailing ? entries : entries.slice(0, FAILING_AT_FIRST);
    sync(rows, shown, (entry) => `${entry.runName} ${entry.id}`, failingRow);
    list.hidden = !entries.length;
    more.hidden = entries.length <= FAILING_AT_FIRST;
    more.textContent = view.allFailing ? "Show fewer" : `Show all ${count(entries.length)}`;
  };
  onView(["allFailing"], showRows);
  const note =
    "A prompt may be too hard, or its gold answer wrong. " +
    "Check the gold where most rollouts agree on another answer, which is marked.";
  return {
    node: section("failing", "Prompts that always fail", note, tallies, list, more),
    show(runs, isOverlay) {
      const named = (run) =>
        run.failing.listed.map((e) => ({ ...e, runName: isOverlay && run.name }));
      entries = runs.flatMap(named).sort((a, b) => b.steps - a.steps);
      fill(
        tallies,
        runs.map((run) => failingTally(run, isOverlay)),
      );
      showRows();
    },
  };
}
