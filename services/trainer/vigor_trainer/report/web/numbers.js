// Writes numbers for people, and smooths curves.

const COUNT = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 4 });

const count = (value) => COUNT.format(value);
const counted = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
const percent = (share) => `${number(100 * share, share < 0.1 ? 2 : 3)}%`;

/** The data has strings in place of NaN and infinity. */
function number(value, digits = 3) {
  if (!Number.isFinite(value)) return asText(value);
  const size = Math.abs(value);
  if (size >= 1e15 || (size < 1e-3 && size > 0)) {
    return Number(value.toPrecision(digits)).toExponential();
  }
  if (size >= 1e4) return COMPACT.format(value);
  return size >= 10 ** digits ? count(value) : String(Number(value.toPrecision(digits)));
}

function duration(seconds) {
  const [unit, size] = seconds >= 7200 ? ["h", 3600] : seconds >= 120 ? ["min", 60] : ["s", 1];
  return `${number(seconds / size)} ${unit}`;
}

/** The mean of each value's neighbours on both sides, so the curve does not lag. */
function smoothed(values, reach) {
  const [sums, counts] = [new Float64Array(values.length + 1), new Uint32Array(values.length + 1)];
  values.forEach((value, i) => {
    sums[i + 1] = sums[i] + (value ?? 0);
    counts[i + 1] = counts[i] + (value !== null);
  });
  return values.map((value, i) => {
    const [from, to] = [Math.max(0, i - reach), Math.min(values.length, i + reach + 1)];
    return value === null ? null : (sums[to] - sums[from]) / (counts[to] - counts[from]);
  });
}
