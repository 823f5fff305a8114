"""What `vigor sample --keep` saves against 16 rollouts for each row, and how it biases `pass_rate`.

Each row of the public traces has 80 recorded rollouts. A rule may see up to 40 of them, and its
verdict is right if the pass rate of the other 40 is on the same side of the band. The figures are
exact averages over every such split and order. Each kind of rule gets the cheapest constants that
are as accurate as 16 rollouts on made-up pass rates, and not on the traces.
"""

import sys
from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from itertools import product

import numpy as np
from scipy.optimize import minimize
from scipy.special import betaln, comb
from scipy.stats import betabinom, hypergeom

from tests.support.shared_data import DATA
from vigor_cli.simulate.traces import read_trace
from vigor_core.strategies.band import Band

RECORDED, SEEN, BASELINE = 80, 40, 16
BANDS = [(0.2, 0.8), (0.1, 0.9), (0.25, 0.75), (0.3, 0.7), (0.01, 0.99), (0, 0.5), (0.05, 0.5)]
CAPS = (16, 20, 24, 32, 40)
DOUBTS = (0, 0.01, 0.02, 0.03, 0.05, 0.07, 0.1, 0.15, 0.2)
JEFFREYS = (0.5, 0.5)
MADE_UP = betabinom.pmf(np.arange(RECORDED + 1), RECORDED, *JEFFREYS)
# By a row's correct rollouts: the chance that so many of them are among those that can be seen.
SPLITS = hypergeom.pmf(np.arange(SEEN + 1), RECORDED, np.arange(RECORDED + 1)[:, None], SEEN)

Ends = tuple[float, float]
Verdicts = list[np.ndarray]
"""By rollouts and correct ones: 1 keeps the row, -1 drops it, and 0 goes on."""
Rule = Callable[[Ends], Verdicts]


def correct_counts() -> dict[str, np.ndarray]:
    """Each row's correct rollouts of 80. In the RL run, those are ten visits in a row."""

    def counts(*files: str, part: slice = slice(None)) -> np.ndarray:
        rewards = defaultdict(list)
        for file in files:
            for seen in read_trace(DATA / "traces" / file)[0]:
                rewards[file, seen.prompt_id] += seen.rewards
        assert {len(each[part]) for each in rewards.values()} == {RECORDED}
        return np.array([round(sum(each[part])) for each in rewards.values()])

    run = "oneshot_rlvr_acc_step_500.json"
    return {
        "MATH-500": counts("boinf_math500_Qwen3-14B.jsonl"),
        "AIME": counts("boinf_aime2024_Qwen3-4B.jsonl", "boinf_aime2025_Qwen3-4B.jsonl"),
        "RL, early": counts(run, part=slice(RECORDED)),
        "RL, late": counts(run, part=slice(-RECORDED, None)),
    }


def inside(rollouts: int, band: Ends) -> np.ndarray:
    rate = np.arange(rollouts + 1) / max(1, rollouts)
    return (band[0] <= rate) & (rate <= band[1])


def fixed(rollouts: int, band: Ends) -> Verdicts:
    return [*(np.zeros(n + 1) for n in range(rollouts)), np.where(inside(rollouts, band), 1, -1)]


def shipped(cap: int, doubt: float, band: Ends) -> Verdicts:
    rule = Band(
        min_pass_rate=band[0], max_pass_rate=band[1], max_rollouts=cap, confidence=1 - doubt
    )
    stops = (rule.rollouts_before_a_stop(np.arange(n + 1), n) == 0 for n in range(cap + 1))
    return [stop * np.where(inside(n, band), 1, -1) for n, stop in enumerate(stops)]


def by_evidence(cap: int, doubt: float, band: Ends, prior: Ends, as_sprt: bool) -> Verdicts:
    """The shipped rule with any Beta prior, or Wald's test between ending inside and outside."""
    correct = np.arange(cap + 1)
    weight = np.exp(betaln(correct + prior[0], cap - correct + prior[1]) - betaln(*prior))
    levels = [np.array([weight * inside(cap, band), weight * ~inside(cap, band)])]
    while len(levels) <= cap:
        levels.insert(0, levels[0][:, 1:] + levels[0][:, :-1])
    verdicts = [np.zeros(1)]
    for n, level in enumerate(levels[1:], 1):
        chance_in, chance_out = level / levels[0] if as_sprt else level
        most = doubt * (chance_in + chance_out)
        verdicts.append(
            np.where(inside(n, band), 1 * (chance_out <= most), -1 * (chance_in <= most))
        )
    return verdicts


def fitted_prior(counts: np.ndarray) -> Ends:
    def misfit(logs: np.ndarray) -> float:
        return -betabinom.logpmf(counts, RECORDED, *np.exp(logs)).sum()

    return tuple(np.exp(minimize(misfit, [0, 0], method="Nelder-Mead").x))


@cache
def order_chances(n: int) -> np.ndarray:
    """Of one order of `n` rollouts, by its correct ones and by those among all that can be seen."""
    seen = np.arange(SEEN + 1)
    return comb(SEEN - n, seen - np.arange(n + 1)[:, None]) / comb(SEEN, seen)


@cache
def truth(band: Ends) -> np.ndarray:
    """As `SPLITS`: whether the pass rate of the unseen rollouts is in the band."""
    rate = (np.arange(RECORDED + 1)[:, None] - np.arange(SEEN + 1)) / (RECORDED - SEEN)
    return (band[0] <= rate) & (rate <= band[1])


def stopping_orders(verdicts: Verdicts) -> list[np.ndarray]:
    """By rollouts and correct ones: how many orders of right and wrong end there."""
    orders, ended = np.ones(1), []
    for verdict in verdicts:
        ended.append(orders * (verdict != 0))
        going = orders * (verdict == 0)
        orders = np.append(going, 0) + np.append(0, going)
    return ended


def outcomes(rule: Rule, bands: list[Ends] = BANDS) -> np.ndarray:
    """By a row's correct rollouts: the chance of a wrong verdict, and the rollouts used."""
    results = []
    for band in bands:
        verdicts, kept, used = rule(band), np.zeros(SEEN + 1), np.zeros(SEEN + 1)
        for n, orders in enumerate(stopping_orders(verdicts)):
            kept += (orders * (verdicts[n] > 0)) @ order_chances(n)
            used += n * orders @ order_chances(n)
        results.append([(SPLITS * np.where(truth(band), 1 - kept, kept)).sum(1), SPLITS @ used])
    return np.mean(results, axis=0).T


def cheapest_constants(kind: Callable[..., Verdicts]) -> tuple[int, float]:
    allowed = (MADE_UP @ outcomes(partial(fixed, BASELINE)))[0]
    tried = {each: MADE_UP @ outcomes(partial(kind, *each)) for each in product(CAPS, DOUBTS)}
    return min((used, each) for each, (wrong, used) in tried.items() if wrong <= allowed + 1e-9)[1]


def best_possible(counts: np.ndarray, price: float, band: Ends) -> Verdicts:
    """The least errors plus `price` for each rollout, knowing the trace's pass rates in advance."""
    joint = np.bincount(counts, minlength=RECORDED + 1)[:, None] * SPLITS
    by_side = np.array([(joint * truth(band)).sum(0), (joint * ~truth(band)).sum(0)])
    verdicts, loss = [], np.full(SEEN + 2, np.inf)
    for n in reversed(range(SEEN + 1)):
        is_in, is_out = by_side @ order_chances(n).T
        stopping, going = np.minimum(is_in, is_out), loss[1:] + loss[:-1] + price * (is_in + is_out)
        verdicts.insert(0, (stopping <= going) * np.where(is_in > is_out, 1, -1))
        loss = np.minimum(stopping, going)
    return verdicts


def least_rollouts(counts: np.ndarray) -> float:
    """A lower bound for any rule as accurate as the baseline: the best of its Lagrangian bounds."""
    allowed, bounds = outcomes(partial(fixed, BASELINE))[counts, 0].mean(), []
    for price in np.geomspace(3e-4, 3e-2, 25):
        wrong, used = outcomes(partial(best_possible, counts, price))[counts].mean(0)
        bounds.append(used + (wrong - allowed) / price)
    return max(bounds)


def print_row(name: str, by_trace: list[np.ndarray]) -> None:
    """Each trace's rows have the chance of a wrong verdict, and the rollouts used."""
    means = [rows.mean(0) for rows in by_trace]
    cells = (
        f"{1 - wrong:6.1%} {used / BASELINE:4.0%}" for wrong, used in [*means, np.mean(means, 0)]
    )
    print(f"{name:44}", " | ".join(cells))


def compare_rules(traces: dict[str, np.ndarray]) -> None:
    def show(name: str, rule: Rule, bands: list[Ends] = BANDS) -> None:
        results = outcomes(rule, bands)
        print_row(name, [results[counts] for counts in traces.values()])

    print(
        f"{'right verdicts, and share of 16 used':44}",
        " | ".join(f"{n:>11}" for n in [*traces, "mean"]),
    )
    for rollouts in (BASELINE, 8):
        show(f"{rollouts} for each row", partial(fixed, rollouts))
    default = partial(shipped, BASELINE, 1 - Band().confidence)
    show("--keep --confidence 1", partial(shipped, BASELINE, 0))
    show("--keep", default)
    cap, doubt = cheapest_constants(shipped)
    matched = partial(shipped, cap, doubt)
    show(f"--keep --rollouts {cap} --confidence {1 - doubt:g}", matched)
    priors = {
        name: [fitted_prior(counts[1 - h :: 2]) for h in (0, 1)] for name, counts in traces.items()
    }
    learned = [
        np.concatenate(
            [
                outcomes(partial(by_evidence, cap, doubt, prior=prior, as_sprt=False))[
                    counts[half::2]
                ]
                for half, prior in enumerate(priors[name])
            ]
        )
        for name, counts in traces.items()
    ]
    print_row("the same, with a prior from the other rows", learned)
    sprt = partial(by_evidence, prior=JEFFREYS, as_sprt=True)
    constants = cheapest_constants(sprt)
    show("Wald's test, {} rollouts, {:g} of errors".format(*constants), partial(sprt, *constants))
    least = [least_rollouts(counts) / BASELINE for counts in traces.values()]
    print(
        f"{'the least that any rule could use':44}",
        " | ".join(f"{s:11.0%}" for s in [*least, np.mean(least)]),
    )
    for band in BANDS:
        print("\n{:g}:{:g}".format(*band))
        show("16 for each row", partial(fixed, BASELINE), [band])
        show("--keep", default, [band])
        show(f"--keep --rollouts {cap} --confidence {1 - doubt:g}", matched, [band])


def until_correct(wanted: int) -> Verdicts:
    return [1 * ((np.arange(n + 1) == wanted) | (n == BASELINE)) for n in range(BASELINE + 1)]


def show_bias() -> None:
    rates = np.array([0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 0.9])
    print(f"\n{'mean pass_rate (share written), by true rate':44}", *(f"{r:11g}" for r in rates))
    rules = {
        "16 for each row, filtered to 0.2:0.8": fixed(BASELINE, (0.2, 0.8)),
        "--keep 0.2:0.8": shipped(BASELINE, 1 - Band().confidence, (0.2, 0.8)),
        "--keep 0.01:0.99": shipped(BASELINE, 1 - Band().confidence, (0.01, 0.99)),
        "--until-correct 1": until_correct(1),
        "--until-correct 4": until_correct(4),
    }
    for name, verdicts in rules.items():
        written, total = np.zeros(len(rates)), np.zeros(len(rates))
        for n, orders in enumerate(stopping_orders(verdicts)):
            correct = np.arange(n + 1)[:, None]
            chances = (
                (orders * (verdicts[n] > 0))[:, None]
                * rates**correct
                * (1 - rates) ** (n - correct)
            )
            written += chances.sum(0)
            total += (chances * correct).sum(0) / max(1, n)
        print(
            f"{name:44}", *(f"{t / w:.2f} ({w:4.0%})" for t, w in zip(total, written, strict=True))
        )


if __name__ == "__main__":
    if not (DATA / "traces").is_dir():
        sys.exit(f"there are no public traces in {DATA}; set VIGOR_TEST_DATA")
    compare_rules(correct_counts())
    show_bias()
