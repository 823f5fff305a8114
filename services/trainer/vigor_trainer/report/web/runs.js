// The runs of the page, with their curves decoded on first use.

const SMOOTHING_STEPS = [1, 3, 5, 11, 25, 51, 101, 251, 501];

class Curves {
  constructor({ axes, values, lines_per_point }) {
    this.encoded = new Map([...Object.entries(values), ...Object.entries(axes)]);
    this.keys = Object.keys(values);
    this.linesPerPoint = lines_per_point;
    this.decoded = new Map();
  }

  /** A curve or an axis, with null for no value. */
  get(key) {
    if (!this.decoded.has(key)) {
      const text = atob(this.encoded.get(key) ?? "");
      const bytes = new Uint8Array(text.length);
      for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
      const floats = new (Object.hasOwn(AXES, key) ? Float64Array : Float32Array)(bytes.buffer);
      this.decoded.set(
        key,
        Array.from(floats, (value) => (Number.isFinite(value) ? value : null)),
      );
    }
    return this.decoded.get(key);
  }
}

class Run {
  constructor(data, index) {
    Object.assign(this, data, { index, colour: colourOf(index) });
    this.training = new Curves(data.training);
    this.held_out = new Curves(data.held_out);
    this.keys = new Set([...this.training.keys, ...this.held_out.keys]);
  }

  curvesOf(key) {
    return this.held_out.keys.includes(key) ? this.held_out : this.training;
  }

  /** The values that the curve has. */
  values(key) {
    return this.curvesOf(key)
      .get(key)
      .filter((value) => value !== null);
  }

  total(key) {
    return this.totals[key] ?? 0;
  }

  /** `[name, total]` for each total whose key starts with the prefix. */
  totalsUnder(prefix) {
    return Object.entries(this.totals)
      .filter(([key]) => key.startsWith(prefix))
      .map(([key, total]) => [key.slice(prefix.length), total]);
  }

  /** Its place on the chosen axis, at its last step. */
  get end() {
    const totals = { total_rollouts: "generated_rollouts", total_s: "step_s" };
    return view.axis === "step" ? this.step : this.total(totals[view.axis]);
  }

  /** A curve as a chart's line, averaged over that many steps. Evaluations are never smoothed. */
  line(key, steps) {
    const curves = this.curvesOf(key);
    const [x, raw] = [curves.get(view.axis), curves.get(key)];
    const reach = Math.floor(steps / curves.linesPerPoint / 2);
    if (curves === this.held_out) return { x, y: raw, isMarked: true };
    return reach ? { x, y: smoothed(raw, reach), raw } : { x, y: raw };
  }
}

/** The steps that each point of a curve is averaged over. By default a longer run gets more. */
function smoothingSteps(runs) {
  const longest = Math.max(...runs.map((run) => run.step));
  return view.smoothing ?? SMOOTHING_STEPS.findLast((steps) => steps <= Math.max(1, longest / 30));
}
