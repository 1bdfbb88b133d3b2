"""Prints the lines as a Markdown table."""

from frame import Figure, Line

HEADINGS = ["Work", "sandlot", "p99", "Compared with", "Median", "p99", "Ratio", "Goal", "Met"]


def heading() -> str:
    return _join(HEADINGS) + "\n" + _join(["---"] * len(HEADINGS))


def render(line: Line) -> str:
    other = ["", "", "", ""]
    if line.other:
        other = [line.other.name, *_spread(line.other), f"{line.outcome:.2f}"]
    unit = "" if line.other else f" {line.ours.unit}"
    bounds = {"at most": line.at_most, "at least": line.at_least}
    goal = " ".join(f"{word} {n:g}{unit}" for word, n in bounds.items() if n is not None)
    met = goal and ("yes" if line.met else "**no**")
    return _join([line.work, *_spread(line.ours), *other, goal, met])


def _spread(figure: Figure) -> list[str]:
    """The median and, of a time, its p99: the top of a rate or a size is no worst case."""
    has_tail = figure.unit == "ms" and len(figure.samples) > 1
    return [_amount(figure.median, figure.unit), _amount(figure.p99, "ms") if has_tail else ""]


def _amount(value: float, unit: str) -> str:
    return f"{value:,.0f} {unit}" if abs(value) >= 100 else f"{value:.3g} {unit}"


def _join(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"
