// Which charts there are, and in which section. A metric that is not named here gets a chart too.
//
// A chart is {title, note, format, keys}, where `keys` maps each metric to its line's label. With
// `isShare` the metrics are shown as shares of their sum. A chart of many lines is split into one
// for each metric, unless it `staysWhole`. `isWide`, `isStacked` and `colours` set its look.

const one = (key, title, more = {}) => ({ title, keys: new Map([[key, title]]), ...more });
const several = (title, keys, more = {}) => ({
  title,
  keys: new Map(Object.entries(keys)),
  ...more,
});

/** One chart of the metrics that match, each labelled by what the pattern captures. */
function family(keys, pattern, title, more = {}) {
  const found = keys.map((key) => [key, pattern.exec(key)?.[1]]).filter(([, name]) => name);
  return { title, keys: new Map(found), ...more };
}

function rewardCharts(keys) {
  const scores = keys.filter((key) => key.startsWith("eval/"));
  const measures = new Set(scores.map((key) => key.slice(key.lastIndexOf("/") + 1)));
  // At one completion a prompt, pass@1 is mean@1.
  if (measures.has("mean@1")) measures.delete("pass@1");
  const isOnlyScore = scores.length <= 2 && measures.size === 1;
  const heldOut = [...measures].map((measure) => {
    const own = scores.filter((key) => key.endsWith(`/${measure}`));
    return family(own, /^eval\/(.*)\//s, `Held-out ${measure}`);
  });
  const ifSeveral = (chart) => (chart.keys.size > 1 ? [chart] : []);
  const labels = { reward: "training", eval_reward: "held-out" };
  const note = keys.includes("eval_reward")
    ? "Solid: training prompts, on their first round of rollouts. Dashed: held-out prompts."
    : "Training prompts, on their first round of rollouts.";
  return [
    several("Reward", labels, { note, isWide: true, staysWhole: true }),
    one("correct", "Correct rollouts", { format: percent }),
    one("share/mixed_groups", "Mixed groups", { format: percent }),
    one("share/cut_off", "Rollouts cut off", { format: percent }),
    one("length", "Tokens in a rollout"),
    ...(isOnlyScore ? [] : heldOut),
    ...ifSeveral(family(keys, /^rewards\/(.*)/s, "Reward by part")),
    ...ifSeveral(family(keys, /^sources\/(.*)\/reward$/s, "Reward by source")),
    ...ifSeveral(family(keys, /^sources\/(.*)\/prompts$/s, "Prompts by source")),
    one("turns", "Turns in an episode"),
    family(keys, /^ends\/(.*)/s, "What ended the episodes", { isStacked: true, isShare: true }),
    one("entropy", "Entropy"),
    one("logprob_gap", "Logprob gap, engine to trainer"),
    one("grad_norm", "Gradient norm"),
    one("clip_fraction", "Clipped tokens", { format: percent }),
    one("kl", "KL to the reference"),
  ];
}

const OUTCOMES = { mixed: "mixed", all_right: "all right", all_wrong: "all wrong" };
const OUTCOME_COLOURS = ["--series-0", "--right-fill", "--wrong-fill"];

function rolloutCharts() {
  const keys = new Map(
    Object.entries(OUTCOMES).map(([name, label]) => [`outcomes/${name}`, label]),
  );
  return [
    { title: "Rollouts by group", keys, isStacked: true, isShare: true, colours: OUTCOME_COLOURS },
    one("share/no_gradient", "Rollouts with no gradient", { format: percent }),
    one("share/unanswered", "Finished with no answer found", { format: percent }),
    one("share/audit_mixed", "Audit: pruned, yet mixed", { format: percent }),
  ];
}

const PHASES = ["generate", "train", "push", "replay", "eval", "checkpoint"];

function timeCharts() {
  const keys = new Map(PHASES.map((phase) => [`time/${phase}`, phase]));
  return [
    {
      title: "Seconds by phase",
      keys,
      isStacked: true,
      colours: PHASES.map((_, i) => colourOf(i)),
    },
    one("step_s", "Seconds a step"),
    one("tokens_per_s", "Tokens a second"),
  ];
}
