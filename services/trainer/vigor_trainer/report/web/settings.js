// The runs' configs: what differs between runs, what changed on a resume, and every key.

function flatSettings(config, prefix = "") {
  return Object.entries(config).flatMap(([name, value]) =>
    value?.constructor === Object
      ? flatSettings(value, `${prefix}${name}.`)
      : [[prefix + name, asText(value)]],
  );
}

function settingsView({ names, configs, changes }) {
  const settings = configs.map((config) => new Map(flatSettings(config)));
  const keys = [...new Set(settings.flatMap((each) => [...each.keys()]))].sort();
  const rows = keys.map((key) => [key, ...settings.map((each) => each.get(key))]);
  const differing = rows.filter(
    ([key, ...values]) => key !== "run.dir" && new Set(values).size > 1,
  );
  return el(
    "div.settings",
    changes.length > 0 &&
      el(
        "ul",
        changes.map((change) => el("li", change)),
      ),
    differing.length > 0 && table(["Differs", ...names], differing),
    el("details.aside", el("summary", "Every setting"), table(["Key", ...names], rows)),
  );
}

function settingsSection() {
  const content = el("div");
  return {
    node: section("settings", "Settings", null, content),
    show(runs, isOverlay) {
      const changesOf = (run) =>
        run.changes.map((change) => `${isOverlay ? run.name : "Changed"} ${change}`);
      const shown = {
        names: runs.map((run) => run.name),
        configs: runs.map((run) => run.config),
        changes: runs.flatMap(changesOf),
      };
      sync(content, [shown], () => "settings", settingsView);
    },
  };
}
