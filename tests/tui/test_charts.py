"""Charts tell the truth. Each property reads the drawn text as a person would, and compares it with the data alone."""

import math
import random
import re

import pytest
from rich.console import Console

from maxdeck.engine.runs.series import Series
from maxdeck.tui.render.axes import View
from maxdeck.tui.render.plot import Line, Plot

pytestmark = pytest.mark.short
MARGIN = 8  # The columns of the labels and the axis.
BRAILLE = {1: (0, 0), 2: (0, 1), 4: (0, 2), 64: (0, 3), 8: (1, 0), 16: (1, 1), 32: (1, 2), 128: (1, 3)}
SUFFIXES = {"k": 1e3, "M": 1e6, "B": 1e9, "T": 1e12}
# A run alone has its raw values behind its smoothed line. A run in a comparison has only the line.
alone_and_compared = pytest.mark.parametrize("has_extremes", [True, False], ids=["alone", "compared"])


def number(text):
    return float(text[:-1]) * SUFFIXES[text[-1]] if text[-1] in SUFFIXES else float(text)


class Picture:
    """A chart of random size, with its dots as (x, y) from the top left. A character has 2 x 4 of them."""

    def __init__(self, chance, values, has_extremes=True, log_y=False):
        width = chance.randint(40, 160)
        height = chance.randint(10, 36)
        series = Series()
        for step, value in enumerate(values):
            series.add(step, value)
        line = Line(tuple(series.spans), "cyan", has_extremes=has_extremes)
        plot = Plot([line], View(smoothing=chance.randint(1, 3)), len(values) - 1, log_y=log_y)
        lines = Console(width=width).render_lines(plot.draw(width, height), pad=False)
        self.rows = ["".join(part.text for part in line) for line in lines][:-2]
        self.dots_per_step = (2 * (width - MARGIN) - 1) / (len(values) - 1)
        self.warp = math.log if log_y else float
        self.ticks = {y: self.warp(number(row[: MARGIN - 1].strip())) for y, row in enumerate(self.rows) if "┤" in row}
        self.dots = [
            (2 * column + across, 4 * y + down)
            for y, row in enumerate(self.rows)
            for column, character in enumerate(row[MARGIN:])
            for bit, (across, down) in BRAILLE.items()
            if 0x2800 <= ord(character) <= 0x28FF and ord(character) & bit
        ]

    def y_of(self, value):
        """Where the labels put a value, if each is at the middle of its row."""
        (top, high), *_, (bottom, low) = self.ticks.items()
        return 4 * (top + (bottom - top) * (high - self.warp(value)) / (high - low)) + 1.5

    def __repr__(self):
        return "\n" + "\n".join(self.rows)


def noisy_fall(chance):
    """A loss that falls by `unit`, under noise of a tenth of that."""
    steps = chance.choice([60, 150, 700, 5000])
    unit = 10 ** chance.uniform(-2, 3)
    floor = unit * chance.uniform(-3, 3)
    return [floor + unit * (1 - step / steps + chance.uniform(-0.05, 0.05)) for step in range(steps)], unit


@alone_and_compared
def test_a_spike_is_at_its_height_and_place_and_nowhere_else(has_extremes):
    chance = random.Random(0)
    for _ in range(60):
        values, unit = noisy_fall(chance)
        usual_top = max(values)
        peak = usual_top + unit * chance.choice([0.6, 1.2, 4, 100, 1e5])
        step = chance.randrange(10, len(values) - 10)
        length = chance.randint(1, 2)
        values[step : step + length] = [peak] * length
        picture = Picture(chance, values, has_extremes)
        first = step * picture.dots_per_step
        last = (step + length - 1) * picture.dots_per_step
        if "↑" in picture.rows[0]:  # It is off the scale, so its height is written at its place.
            assert first - 2 <= 2 * (picture.rows[0].index("↑") - MARGIN) <= last + 1, picture
            written = re.search(r"-?[\d.]+(e-?\d+|[kMBT])?", picture.rows[0][MARGIN:])[0]
            assert number(written) == pytest.approx(peak, rel=0.005), picture
        else:
            top, x = min((y, x) for x, y in picture.dots)
            assert abs(top - picture.y_of(peak)) <= 1 and first - 1 <= x <= last + 1, picture
        raised = [x for x, y in picture.dots if y < picture.y_of(usual_top) - 1]
        slack = picture.dots_per_step + 1  # The lines to the steps on either side.
        assert all(first - slack <= x <= last + slack for x in raised), picture


@alone_and_compared
def test_smoothing_shows_no_change_before_it_happens(has_extremes):
    chance = random.Random(1)
    for _ in range(40):
        steps = chance.choice([60, 150, 700, 5000])
        change = chance.randrange(steps // 4, 3 * steps // 4)
        values = [chance.uniform(2, 2.1) + 3 * (step >= change) for step in range(steps)]
        picture = Picture(chance, values, has_extremes)
        first_raised = min(x for x, y in picture.dots if y < picture.y_of(2.1) - 1)
        stored_together = math.ceil(steps / 256)  # A series has at least 256 points.
        assert first_raised >= (change - stored_together) * picture.dots_per_step - 1, picture


@alone_and_compared
def test_one_outlier_leaves_the_rest_a_quarter_of_the_height(has_extremes):
    chance = random.Random(2)
    for _ in range(40):
        values, unit = noisy_fall(chance)
        low, high = min(values), max(values)
        step = chance.choice([0, len(values) - 1, chance.randrange(len(values))])
        values[step] = chance.choice([-1, 1]) * unit * 10 ** chance.uniform(1, 9)
        picture = Picture(chance, values, has_extremes)
        assert picture.y_of(low) - picture.y_of(high) >= 4 * len(picture.rows) / 4, picture


@pytest.mark.parametrize("log_y", [False, True])
def test_each_tick_is_on_the_row_of_its_value(log_y):
    chance = random.Random(3)
    for _ in range(100):
        low = 10 ** chance.uniform(-4, 5)
        high = low * (1 + 10 ** chance.uniform(-1, 4))
        picture = Picture(chance, [low] * 8 + [high] * 8, log_y=log_y)
        for row, tick in picture.ticks.items():
            assert picture.y_of(math.exp(tick) if log_y else tick) == pytest.approx(4 * row + 1.5, abs=0.5), picture
        heights = [y for _, y in picture.dots]
        assert (min(heights), max(heights)) == pytest.approx((picture.y_of(high), picture.y_of(low)), abs=1), picture
