// What the reader has chosen. It outlives new data, and a reload of the same tab.

const WHOLE_TICKS = Array.from({ length: 13 }, (_, n) => [1, 2, 5].map((k) => k * 10 ** n)).flat();
const TIME_TICKS = [
  ...[0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 120, 300, 600, 1800],
  ...WHOLE_TICKS.map((hours) => hours * 3600),
];
const AXES = {
  step: { name: "Steps", ticks: WHOLE_TICKS, tick: number, say: (x) => `step ${count(x)}` },
  total_rollouts: {
    name: "Rollouts",
    ticks: WHOLE_TICKS,
    tick: number,
    say: (x) => `${count(x)} rollouts`,
  },
  total_s: { name: "Time", ticks: TIME_TICKS, tick: duration, say: duration },
};

const view = { axis: "step", zoom: null, smoothing: null, theme: null, hiddenRuns: [], logs: [] };
const viewListeners = [];
const VIEW_KEY = `vigor-rl ${location.pathname}`;

// A sandboxed frame, such as Jupyter's, has no storage.
try {
  Object.assign(view, JSON.parse(sessionStorage.getItem(VIEW_KEY)));
} catch {}

function setView(changes) {
  Object.assign(view, changes);
  try {
    sessionStorage.setItem(VIEW_KEY, JSON.stringify(view));
  } catch {}
  for (const [keys, listener] of viewListeners) if (keys.some((key) => key in changes)) listener();
}

const onView = (keys, listener) => viewListeners.push([keys, listener]);

/** The choice of x axis, and the button that undoes a zoom. */
function axisControls(axes) {
  const buttons = axes.map((axis) =>
    el("button", { onclick: () => setView({ axis, zoom: null }) }, AXES[axis].name),
  );
  const reset = el("button.accent", { onclick: () => setView({ zoom: null }) }, "Reset zoom");
  const show = () => {
    buttons.forEach((button, i) => button.setAttribute("aria-pressed", axes[i] === view.axis));
    reset.hidden = !view.zoom;
  };
  if (!axes.includes(view.axis)) view.axis = axes[0];
  onView(["axis", "zoom"], show);
  show();
  return [reset, el("div.segments", { role: "group", "aria-label": "X axis" }, buttons)];
}

/** A search box or a menu, whose value is `view[key]`. */
function filterControl(tag, key, label, attributes = {}) {
  const oninput = () => setView({ [key]: control.value });
  const control = el(tag, { "aria-label": label, title: label, oninput, ...attributes });
  control.value = view[key] ?? "";
  onView([key], () => (control.value = view[key]));
  return control;
}
