// The browser of groups: filters, a list of those that match, and the chosen one in full.

const ROWS_AT_ONCE = 100;
const MOST_DOTS = 32;
const GROUP_FILTERS = ["groupSteps", "groupText", "groupOutcome", "groupSource"];
const GROUP_OUTCOMES = new Map([
  ["mixed", (rollouts) => rollouts.some((each) => each.reward !== rollouts[0].reward)],
  ["all right", (rollouts) => rollouts.every(isCorrect)],
  ["all wrong", (rollouts) => !rollouts.some(isCorrect)],
  ["some cut off", (rollouts) => rollouts.some(isCutOff)],
  ["some with no answer", (rollouts) => rollouts.some((each) => each.answered === false)],
]);

function searchableText(group) {
  const turnTexts = (turn) => [turn.reply, ...turn.messages.map((each) => each.text)];
  const texts = (each) => [each.completion, each.detail, ...(each.turns ?? []).flatMap(turnTexts)];
  const own = [group.prompt_id, asText(group.answer), ...group.messages.map((each) => each.text)];
  return [...own, ...group.rollouts.flatMap(texts)].join("\n").toLowerCase();
}

/** The entries that pass the filters. Steps are written `12`, `10-20`, `10-` or `-20`. */
function matchingGroups(entries) {
  const [first, last = first] = (view.groupSteps ?? "").replace(/[\s,]/g, "").split(/[-–]/);
  const wanted = (view.groupText ?? "").trim().toLowerCase();
  const isId = ({ group }) => asText(group.prompt_id).toLowerCase() === wanted;
  const hasText = (entry) => (entry.text ??= searchableText(entry.group)).includes(wanted);
  const hasOutcome = GROUP_OUTCOMES.get(view.groupOutcome) ?? (() => true);
  // A whole id means that prompt, so that `row-1` does not also find `row-12`.
  const found = wanted ? entries.filter(entries.some(isId) ? isId : hasText) : entries;
  return found.filter(
    ({ group }) =>
      group.step >= Number(first) &&
      group.step <= Number(last || Infinity) &&
      (!view.groupSource || group.source === view.groupSource) &&
      hasOutcome(group.rollouts),
  );
}

function groupEntries(runs, isOverlay) {
  const entries = runs.flatMap((run) =>
    run.groups.listed.map((group, place, all) => {
      const inStep = place - all.findIndex((each) => each.step === group.step);
      const key = `group-${run.index}-${group.step}-${inStep}`;
      return { key, group, run: isOverlay ? run : null };
    }),
  );
  return entries.sort((a, b) => b.group.step - a.group.step);
}

function groupRow({ key, group, run }) {
  const { rollouts } = group;
  const dot = (each) => el(`i.${verdictOf(each)}${isCutOff(each) ? ".cut" : ""}`);
  return el(
    "div.option",
    { id: key, role: "option", onclick: () => setView({ group: key }) },
    el(
      "div.facts",
      el("span.quiet", run && swatch(run.colour), `step ${count(group.step)}`),
      el("span.dots", rollouts.slice(0, MOST_DOTS).map(dot)),
      el("span.quiet", `${rollouts.filter(isCorrect).length}/${rollouts.length}`),
    ),
    el("div.question", questionOf(group).slice(0, 200) || asText(group.prompt_id)),
  );
}

function setOptions(menu, any, values) {
  const option = (value) => el("option", { value }, value || any);
  sync(menu, ["", ...values], (value) => value, option);
}

function leftOutNote(runs) {
  const sum = (key) => runs.reduce((total, run) => total + run.groups[key], 0);
  const [shown, steps, cut] = ["steps_shown", "steps", "steps_cut"].map(sum);
  if (shown === steps && !cut) return "";
  return (
    `To stay small, this page has groups from ${count(shown)} of ${counted(steps, "step")}: ` +
    "the newest, the first, and others spread evenly. " +
    (cut ? `In ${count(cut)} of them, some groups did not fit. ` : "") +
    "To see others, run: vigor report RUN --steps FIRST-LAST"
  );
}

class GroupBrowser {
  rows = ROWS_AT_ONCE;

  constructor() {
    const search = (placeholder) => ({ type: "search", placeholder });
    const outcomes = filterControl("select", "groupOutcome", "Outcome");
    setOptions(outcomes, "Any outcome", GROUP_OUTCOMES.keys());
    outcomes.value = view.groupOutcome ?? "";
    this.sources = filterControl("select", "groupSource", "Source");
    this.tally = el("span.quiet", { role: "status" });
    this.list = el("div.list", {
      role: "listbox",
      tabindex: 0,
      "aria-label": "Groups",
      onkeydown: (event) => this.press(event),
      onscroll: () => this.extendList(),
    });
    this.detail = el("div.group", {
      tabindex: 0,
      role: "region",
      "aria-label": "The chosen group",
    });
    this.leftOut = el("p.note");
    const filters = el(
      "div.filters",
      filterControl("input.grows", "groupText", "Text", search("Prompt id, or any text")),
      filterControl("input.steps", "groupSteps", "Steps", search("Steps, as 10-20")),
      outcomes,
      this.sources,
      this.tally,
    );
    const note =
      "The first prompts of each step, with all their rollouts. " +
      "A square is a rollout: filled if right, empty if wrong, and amber if cut off.";
    this.browser = el("div.card.browser", this.list, this.detail);
    this.node = section("groups", "Groups", note, filters, this.browser, this.leftOut);
    onView(GROUP_FILTERS, () => {
      [this.rows, this.list.scrollTop, this.chosen] = [ROWS_AT_ONCE, 0, null];
      this.showList();
    });
    onView(["group"], () => this.showChosen());
  }

  show(runs, isOverlay) {
    this.entries = groupEntries(runs, isOverlay);
    const sources = new Set(this.entries.map(({ group }) => group.source).filter(Boolean));
    setOptions(this.sources, "Any source", [...sources].sort());
    this.sources.hidden = sources.size < 2 && !view.groupSource;
    this.sources.value = view.groupSource ?? "";
    this.leftOut.textContent = leftOutNote(runs);
    if (this.chosen?.run && !runs.includes(this.chosen.run)) this.chosen = null;
    this.showList();
  }

  showList() {
    this.matches = matchingGroups(this.entries);
    const all = counted(this.entries.length, "group");
    this.tally.textContent = `${count(this.matches.length)} of ${all}`;
    this.showRows();
    this.showChosen();
  }

  showRows() {
    const rows = this.matches.slice(0, this.rows);
    sync(
      this.list,
      rows,
      (entry) => entry.key,
      groupRow,
      ({ group }) => questionOf(group),
    );
  }

  extendList() {
    const { scrollTop, clientHeight, scrollHeight } = this.list;
    if (scrollTop + 2 * clientHeight < scrollHeight || this.rows >= this.matches.length) return;
    this.rows += ROWS_AT_ONCE;
    this.showRows();
  }

  /** The group being read stays, even once newer steps have taken its room in the page. */
  showChosen() {
    const before = this.chosen;
    if (before?.key !== view.group || !before) {
      this.chosen = this.matches.find((entry) => entry.key === view.group) ?? this.matches[0];
      view.group = this.chosen?.key;
    }
    for (const row of this.list.children) row.setAttribute("aria-selected", row.id === view.group);
    this.list.setAttribute("aria-activedescendant", view.group ?? "");
    if (!this.chosen) {
      const why = this.entries.length ? "No group here matches." : "No group has been kept.";
      fill(this.detail, el("p.empty", why));
    } else if (this.chosen !== before) {
      fill(this.detail, groupView(this.chosen.group, this.chosen.run?.name));
      this.detail.scrollTop = 0;
    }
  }

  press(event) {
    const at = this.matches.findIndex((entry) => entry.key === view.group);
    const moves = { ArrowUp: at - 1, ArrowDown: at + 1, Home: 0, End: this.matches.length - 1 };
    const target = this.matches[moves[event.key]];
    if (event.key in moves) event.preventDefault();
    if (!target) return;
    this.rows = Math.max(this.rows, moves[event.key] + 1);
    this.showRows();
    setView({ group: target.key });
    document.getElementById(target.key).scrollIntoView({ block: "nearest" });
  }
}
