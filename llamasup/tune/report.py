"""Writing a tuning's result for people, and as JSON."""

import statistics
from collections.abc import Sequence
from typing import Any

from llamasup.options.model import flag_name
from llamasup.tune.result import Outcome, Result, Trial
from llamasup.tune.target import Changes, as_table
from llamasup.tune.verdict import Pairs
from llamasup.tune.workloads import Workload


def as_arguments(changes: Changes) -> list[str]:
    return [
        word
        for field, value in changes.items()
        for word in ([flag_name(field)] if value is True else [flag_name(field), str(value)])
    ]


def as_words(changes: Changes) -> str:
    return " ".join(as_arguments(changes))


def shown_ratio(pairs: Pairs) -> str:
    interval = pairs.interval
    spread = f"{interval[0]:.2f} to {interval[1]:.2f}" if interval else "one pair"
    return f"{pairs.ratio:.2f}x ({spread})"


def shown_trial(trial: Trial) -> str:
    return f"{as_words(trial.changes)}: {trial.outcome}; {trial.reason}."


def speed_rows(result: Result, clients: int) -> list[list[str]]:
    rows = [["Tokens a second", "Before", "After", *["Change", ""] * bool(result.changes)]]
    many = f"{clients} client{'s' * (clients != 1)}"
    for workload, pairs in result.speeds.items():
        label = f"{workload}, {many}" if workload is Workload.THROUGHPUT else workload
        after = [_speeds(pairs.after), shown_ratio(pairs), pairs.verdict] if pairs.after else None
        rows.append([label, _speeds(pairs.before), *(after or ["unchanged"])])
    return rows


def advice(result: Result) -> list[str]:
    trade_offs = [one for one in result.trials if one.outcome is Outcome.TRADE_OFF]
    found = "faster without a loss elsewhere" if trade_offs else "faster"
    lines = [f"Keep the options as they are: no change was shown to be {found}."]
    if result.changes:
        lines = [f"Use: {as_words(result.changes)}", f"Before: {result.before}"]
        lines.append(f"After:  {result.after}")
    untried = sum(one.outcome is Outcome.NO_TIME for one in result.trials)
    if untried and untried == len(result.trials):
        lines = ["Nothing was tried, as no trial would have ended in time. Give more --minutes."]
    elif untried:
        lines.append(f"There was no time for {untried} of the trials. Give more --minutes.")
    lines += result.notes
    lines += (
        f"Your choice, as it trades one speed for another: {as_words(one.changes)}. "
        f"It gave {one.reason}."
        for one in trade_offs
    )
    lines += (
        f"Your choice, as it changes the model's answers: {as_words(one.changes)}. "
        f"{one.effect}. Its speed was not measured."
        for one in result.choices
    )
    return lines


def as_json(result: Result) -> dict[str, Any]:
    return {
        "options": as_table(result.changes),
        "argv": as_arguments(result.changes),
        "speeds": {workload: _pairs_json(pairs) for workload, pairs in result.speeds.items()},
        "placement": {"before": vars(result.before), "after": vars(result.after)},
        "trials": [
            {"options": as_table(one.changes), "outcome": one.outcome, "reason": one.reason}
            for one in result.trials
        ],
        "choices": [
            {"options": as_table(one.changes), "effect": one.effect, "changes_quality": True}
            for one in result.choices
        ],
        "notes": result.notes,
    }


def _pairs_json(pairs: Pairs) -> dict[str, Any]:
    change = {"ratio": pairs.ratio, "interval": pairs.interval} if pairs.after else None
    return vars(pairs) | {"change": change and change | {"verdict": pairs.verdict}}


def _speeds(runs: Sequence[float]) -> str:
    middle = statistics.median(runs)
    digits = 0 if middle >= 100 else 1 if middle >= 10 else 2
    spread = f"{min(runs):.{digits}f} to {max(runs):.{digits}f}" if len(runs) > 1 else "one run"
    return f"{middle:.{digits}f} ({spread})"
