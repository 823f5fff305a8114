// One group in full: its prompt, its gold answer, and each rollout with its verdict.

const FOLD_CHARACTERS = 900;
const FOLD_LINES = 14;

/** Release 0.1.0 kept only the reward. */
const isCorrect = (rollout) => rollout.correct ?? rollout.reward >= 1;
const isCutOff = (rollout) => rollout.finish_reason === "length";
const verdictOf = (rollout) => (isCorrect(rollout) ? "right" : "wrong");

function questionOf(group) {
  const asked = group.messages.findLast((message) => message.role === "user");
  return (asked ?? group.messages.at(-1))?.text ?? "";
}

/** A long text shows its start and its end, where the answer stands, until it is opened. */
function textBlock(value) {
  const text = asText(value);
  if (!text.trim()) return el("div.text.quiet", text ? "(only white space)" : "(empty)");
  const head = text
    .slice(0, FOLD_CHARACTERS / 3)
    .split("\n")
    .slice(0, FOLD_LINES / 3)
    .join("\n");
  const tail = text
    .slice(-FOLD_CHARACTERS / 2)
    .split("\n")
    .slice(-FOLD_LINES / 2)
    .join("\n");
  const folded = text.length - head.length - tail.length;
  if (folded < FOLD_CHARACTERS / 3) return el("div.text", text);
  const onclick = () => {
    fill(block, text);
    block.focus({ preventScroll: true });
  };
  const button = el("button.small.unfold", { onclick }, `Show ${count(folded)} more characters`);
  const block = el("div.text", { tabindex: -1 }, head, button, tail);
  return block;
}

const message = (role, text, ...more) =>
  el("div.message", el("div.role", role || "prompt"), textBlock(text), more);

const fact = (name, value) =>
  value != null && el("span.fact", el("span.quiet", name), " ", el("bdi", asText(value)));

function promptView(group) {
  const isSystem = (each) => each.role === "system" && group.messages.length > 1;
  const aside = (title, texts) =>
    texts.length > 0 && el("details.aside", el("summary", title), texts.map(textBlock));
  const hasTemplate = group.messages.some((each) => each.role);
  return el(
    "div.prompt",
    group.messages.filter((each) => !isSystem(each)).map((each) => message(each.role, each.text)),
    group.answer != null && el("div.message.gold", el("div.role", "gold"), textBlock(group.answer)),
    el(
      "div.asides",
      aside(
        "System message",
        group.messages.filter(isSystem).map((each) => each.text),
      ),
      aside("As the model saw it", hasTemplate ? [group.prompt] : []),
    ),
  );
}

function turnView(turn, place) {
  const follows = place === 0 ? undefined : place - 1;
  const start = turn.parent == null ? "starts afresh" : `goes on from turn ${turn.parent + 1}`;
  return [
    turn.parent !== follows && el("p.branch", `Turn ${place + 1} ${start}`),
    turn.messages.map((each) => message(each.role || "context", each.text)),
    el("div.reply", message(`turn ${place + 1}`, turn.reply, isCutOff(turn) && el("i", "cut off"))),
  ];
}

function rolloutView(rollout) {
  const { advantage, tokens, round, end, found_answer: found } = rollout;
  const parts = Object.entries(rollout.rewards ?? {}).map(([name, value]) =>
    fact(name, number(value)),
  );
  const verdict = verdictOf(rollout);
  const warning = (text) => el("span.badge.warning", text);
  return el(
    `article.rollout.${verdict}`,
    el(
      "div.facts",
      el(`span.badge.${verdict}`, verdict),
      isCutOff(rollout) && warning("cut off"),
      rollout.answered === false && warning("no answer found"),
      end && end !== "done" && warning(`ended by ${end}`),
      rollout.train === false && el("span.badge", "not trained on"),
      fact("answer found", found),
      fact("reward", number(rollout.reward)),
      parts.length > 1 &&
        el("span.parts", { title: "The reward's parts, before weighting" }, parts),
      advantage != null && fact("advantage", (advantage > 0 ? "+" : "") + number(advantage)),
      tokens != null && el("span.quiet", counted(tokens, "token")),
      !isCutOff(rollout) && rollout.finish_reason && el("span.quiet", "finished"),
      round > 1 && el("span.quiet", `round ${round}`),
    ),
    rollout.turns
      ? rollout.turns.map(turnView)
      : el("div.reply", message("reply", rollout.completion)),
    rollout.detail && el("div.detail", message("verifier", rollout.detail)),
  );
}

function groupView(group, runName) {
  const { rollouts } = group;
  const size = group.group_size;
  const place = [runName, `step ${count(group.step)}`, group.source].filter(Boolean).join(" · ");
  const right = rollouts.filter(isCorrect).length;
  const tally = `${right} of ${counted(rollouts.length, "rollout")} right`;
  const id = asText(group.prompt_id);
  const onclick = () => setView({ groupText: id, groupSteps: "", groupOutcome: "" });
  const others = el("button.small", { onclick }, "This prompt in every step");
  const remarks = [
    size == null && "When this was written, only one rollout of a group was kept.",
    size > rollouts.length && `The group had ${count(size)} rollouts; the first are kept.`,
    group.lacks_turns && "Only the first turns fit in this page. samples.jsonl has all.",
    group.shortened && "Long texts have lost their middle. samples.jsonl may have more of them.",
  ];
  return [
    el("h3", id || "Prompt", el("span.quiet", ` ${place} · ${tally}`), id && others),
    promptView(group),
    remarks.map((remark) => remark && el("p.note", remark)),
    rollouts.map(rolloutView),
  ];
}
