"""The times to the first token, as a picture."""

import statistics
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from bench.contenders import OURS
from bench.conversations import AFTER_CRASH, AFTER_RELOAD, AFTER_SWAP
from bench.tables import Table, number

_TITLES = {
    AFTER_SWAP: "After a swap of models",
    AFTER_CRASH: "After a crash",
    AFTER_RELOAD: "After a reload",
}
_OUR_COLOR, _PEERS_COLOR = "#0969da", "#9aa4af"


def draw(table: Table, caption: str, path: Path) -> None:
    """The background is opaque, so that it reads the same on light and dark pages."""
    panels = {
        title: {name: statistics.median(values) for name, values in table[row].items() if values}
        for row, title in _TITLES.items()
        if row in table
    }
    bars = [len(medians) for medians in panels.values()]
    figure = Figure((7, 0.9 + 0.35 * len(bars) + 0.24 * sum(bars)), layout="constrained")
    column = figure.subplots(len(panels), sharex=True, squeeze=False, height_ratios=bars)[:, 0]
    for axes, (title, medians) in zip(column, panels.items(), strict=True):
        colors = [_OUR_COLOR if name == OURS else _PEERS_COLOR for name in medians]
        drawn = axes.barh(list(medians), list(medians.values()), color=colors)
        axes.bar_label(drawn, [f"{number(value)} s" for value in medians.values()], padding=4)
        axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
        axes.invert_yaxis()
        axes.margins(x=0.12)
        axes.tick_params(left=False, bottom=False, labelbottom=False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle("Median time to the first token (shorter is better)")
    figure.supxlabel(caption, fontsize=9)
    # Text stays text, and equal figures give an equal file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "llamasup"}):
        figure.savefig(
            path, format="svg", metadata={"Date": None}, bbox_inches="tight", pad_inches=0.15
        )
