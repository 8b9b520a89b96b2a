"""Fits the prices of the loss estimate, and tries the check on each model with that model left out of the fit.

python -m benchmarks.accuracy.prices --data DATA --work FOLDER [--jobs N]

It shares its work folder with `python -m benchmarks.accuracy`.
"""

import argparse
from collections.abc import Sequence
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from benchmarks.accuracy.pool import one_core_each
from benchmarks.accuracy.recipes import DEMO, DETR, MODELS, RECIPES
from benchmarks.accuracy.trials import Trial, run_trials
from trtserve.calibration.loss.agreement import DEFAULT_MAX_LOSS
from trtserve.calibration.loss.estimate import Errors
from trtserve.engines.check.gate import Check, judge

_LARGEST_SHARE = 0.25
"""Of the float mAP. Larger losses flatten out, as mAP cannot fall below zero."""
_CHANCE = 0.5
"""In points. Each miss counts relative to the loss plus this, so that neither noise nor large losses decide the fit."""
_CAUTION = 2
"""An estimate that is too low misses by this many times as much."""
_ROUNDS = 20
_BAD_LOSS = 1.5


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True, help="for calibration results and detections")
    parser.add_argument("--jobs", type=int, default=1, help="models measured at once, each on one core")
    arguments = parser.parse_args()

    with one_core_each(arguments.jobs) as pool:
        of_model = partial(run_trials, data=arguments.data, work=arguments.work)
        detr, *others = pool.map(of_model, [DETR, *MODELS.values(), DEMO])
    trials = list(chain(*others))
    print("| Model | Engine | Loss | Estimates | Checks passed |\n|---|---|---|---|---|")
    bad_passes: list[bool] = []
    for trial in trials:
        prices = _fit([other for other in trials if other.model != trial.model])
        estimates = [errors.loss(prices) for errors, _ in trial.checks]
        passes = _verdicts(trial, estimates)
        bad_passes += passes if trial.loss > _BAD_LOSS else []
        spread = f"{min(estimates):.2f} to {max(estimates):.2f}"
        print(f"| {trial.model} | {trial.name} | {trial.loss:.2f} | {spread} | {sum(passes)} of {len(passes)} |")
    print(f"\nOf {len(bad_passes)} checks of engines that lose over {_BAD_LOSS}, {sum(bad_passes)} passed.")
    print(f"Fitted to all models: {_fit(trials)}")
    _print_markup(detr)


def _print_markup(trials: Sequence[Trial]) -> None:
    print(f"\n| {DETR.title} | Loss | Estimate without a markup |\n|---|---|---|")
    for trial in trials:
        print(f"| {trial.name} | {trial.loss:.2f} | {trial.errors.loss():.2f} |")
    losses, estimates = zip(*((each.loss, each.errors.loss()) for each in trials if each.name in RECIPES), strict=True)
    print(f"\nIts engines lose {sum(losses) / sum(estimates):.1f} times their estimates.")


def _verdicts(trial: Trial, estimates: Sequence[float]) -> list[bool]:
    passes = []
    for (_, agreement), loss in zip(trial.checks, estimates, strict=True):
        photos, estimated = agreement.photos, agreement.model_copy(update={"loss": loss})
        check = Check(images=photos, held_out=photos, synthetic=False, max_loss=DEFAULT_MAX_LOSS, agreement=estimated)
        passes.append(judge(check, [], [], "").passed)
    return passes


def _fit(trials: Sequence[Trial]) -> Errors:
    """Least squares, repeated until it is settled which trials read low, and which measure of shift counts in each."""
    usable = [trial for trial in trials if trial.loss <= _LARGEST_SHARE * trial.float_map]
    errors, losses = np.array([trial.errors for trial in usable]), np.array([trial.loss for trial in usable])
    prices = 1 / errors.mean(axis=0)
    for _ in range(_ROUNDS):
        counted = errors.copy()
        typical_is_dearer = errors[:, 2] * prices[2] > errors[:, 3] * prices[3]
        counted[typical_is_dearer, 3] = 0
        counted[~typical_is_dearer, 2] = 0
        weights = np.where(counted @ prices < losses, _CAUTION, 1) / (np.abs(losses) + _CHANCE)
        prices = np.linalg.lstsq(counted * weights[:, None], losses * weights)[0]
    return Errors(*prices.round(1).tolist())


if __name__ == "__main__":
    main()
