"""Writing a tuning's result for people, and as JSON."""

import statistics
from collections.abc import Sequence
from typing import Any

from llamasup.options.model import flag_name
from llamasup.tune.result import Choice, Outcome, Result, Trial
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
    has_trade_off = any(one.outcome is Outcome.TRADE_OFF for one in result.trials)
    found = "faster without a loss elsewhere" if has_trade_off else "faster"
    lines = [f"Keep the options as they are: no change was shown to be {found}."]
    if result.changes:
        lines = [f"Use: {as_words(result.changes)}", f"Before: {result.before}"]
        lines.append(f"After:  {result.after}")
    untried = sum(one.outcome is Outcome.NO_TIME for one in result.trials)
    if untried and untried == len(result.trials):
        lines = ["Nothing was tried, as no trial would have ended in time. Give more --minutes."]
    elif untried:
        lines.append(f"There was no time for {untried} of the trials. Give more --minutes.")
    return [*lines, *result.notes, *map(_shown_choice, result.choices)]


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
        "choices": list(map(_choice_json, result.choices)),
        "notes": result.notes,
    }


def _shown_choice(choice: Choice) -> str:
    if choice.changes_quality:
        lead = "Your choice, as it changes the model's answers"
    else:
        lead = "Your choice instead, as it may slow other work"
    return f"{lead}: {as_words(choice.changes)}. {choice.effect}"


def _choice_json(choice: Choice) -> dict[str, Any]:
    options = as_table(choice.changes)
    return {"options": options, "effect": choice.effect, "changes_quality": choice.changes_quality}


def _pairs_json(pairs: Pairs) -> dict[str, Any]:
    change = {"ratio": pairs.ratio, "interval": pairs.interval} if pairs.after else None
    return vars(pairs) | {"change": change and change | {"verdict": pairs.verdict}}


def _speeds(runs: Sequence[float]) -> str:
    middle = statistics.median(runs)
    digits = 0 if middle >= 100 else 1 if middle >= 10 else 2
    spread = f"{min(runs):.{digits}f} to {max(runs):.{digits}f}" if len(runs) > 1 else "one run"
    return f"{middle:.{digits}f} ({spread})"
