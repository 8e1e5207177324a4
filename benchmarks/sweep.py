"""Time against items and against batch size, beside the peers and the floor, plotted for the docs."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks import draws, floors, replay, trees
from benchmarks.timing import Entrant, Fed, duration, print_header, race

IMAGES = Path(__file__).resolve().parent.parent / "docs" / "images"
MILLION = 10**6
BATCHES = [4**power for power in range(9)]

# Given the items, a set-up builds every entrant once, and returns them for any batch size.
SetUp = Callable[[int], Callable[[int], dict[str, Entrant]]]


def _tree(items: int) -> Callable[[int], dict[str, Entrant]]:
    steps = trees.steps(items)
    return lambda batch: {
        **{name: Fed(step, trees.feed(items, batch)) for name, step in steps.items()},
        "floor": floors.tree_floor(items, batch),
    }


def _alias(items: int) -> Callable[[int], dict[str, Entrant]]:
    samplers = draws.alias_draws(items)
    return lambda batch: {
        **{name: partial(draw, batch) for name, draw in samplers.items()},
        "floor": floors.alias_floor(items, batch),
    }


def _replay(items: int) -> Callable[[int], dict[str, Entrant]]:
    data = replay.transitions(items)
    steps = {
        "ours": replay.our_step(data),
        "cpprb": replay.cpprb_step(data),
        "tianshou": replay.tianshou_step(data),
    }
    return lambda batch: {
        **{name: Fed(step, replay.feed(batch)) for name, step in steps.items()},
        "floor": floors.replay_floor(items, batch),
    }


def _plot(name: str, title: str, set_up: SetUp, most_items: int) -> None:
    measure = partial(race, rounds=9, turn=0.01)
    by_items = {10**power: measure(set_up(10**power)(256)) for power in range(3, most_items + 1)}
    entrants = set_up(MILLION)
    by_batch = {batch: measure(entrants(batch)) for batch in BATCHES}

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    figure.suptitle(title)
    left, right = figure.subplots(1, 2)
    for axes, points, label in (
        (left, by_items, "items (batch 256)"),
        (right, by_batch, "batch (a million items)"),
    ):
        for entrant in by_batch[1]:
            style = {
                "ours": {"color": "black", "linewidth": 2.5},
                "floor": {"color": "grey", "linestyle": ":"},
            }
            microseconds = [times[entrant] * 1e6 for times in points.values()]
            axes.loglog(
                list(points),
                microseconds,
                label=entrant.replace("ours", "arraysample"),
                **style.get(entrant, {}),
            )
        axes.set(xlabel=label, ylabel="µs a call")
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    left.legend(fontsize="small")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": name}):
        figure.savefig(IMAGES / f"{name}.svg", metadata={"Date": None})

    points = {f"{items:,} items, batch 256": times for items, times in by_items.items()}
    points |= {f"a million items, batch {batch:,}": times for batch, times in by_batch.items()}
    ratios = {}
    for where, times in points.items():
        peer = min(set(times) - {"ours", "floor"}, key=times.__getitem__)
        ratios[where] = (
            times[peer] / times["ours"],
            f"{duration(times['ours'])}, {peer} {duration(times[peer])}",
        )
    for where, (ratio, times_text) in ratios.items():
        if ratio < 1 or (ratio, times_text) == min(ratios.values()):
            print(f"| {title} | {where} | {times_text} | {ratio:.2f}× |", flush=True)


def main() -> None:
    IMAGES.mkdir(exist_ok=True)
    print_header("Each sweep's worst point, and every loss", ("Work", "Where", "Times", "Ratio"))
    _plot("tree", "Tree search + update", _tree, 8)
    _plot("alias", "Alias draws", _alias, 8)
    _plot("replay", "Replay sample + update", _replay, 7)  # 1e8 transitions are 16.5 GB for each entrant.
