import json
import math
from html.parser import HTMLParser

import numpy as np
import pytest

from quantir.accuracy.measure import Energy, check_against
from quantir.accuracy.page import Axis
from quantir.accuracy.pair import Simulation
from quantir.accuracy.report import AccuracyReport, CompiledCheck, LayerAccuracy

ODD_NAME = '</title><script>alert("x")</script>\x1b[2J'


def layer(name, decibels, clipped=None):
    return LayerAccuracy(
        name, "Conv", decibels - 1, decibels + 5, decibels, clipped, CompiledCheck(True, 0.0, 1e-4)
    )


REPORT = AccuracyReport((layer("a", 30.0), layer(ODD_NAME, 20.0, 0.25), layer("c", 40.0)), 19.5, batches=2)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_shares_are_of_power():
    assert list(REPORT.shares().values()) == pytest.approx([10 / 111, 100 / 111, 1 / 111])
    assert [each.name for each in REPORT.main_offenders()] == [ODD_NAME]


def test_names_stay_text():
    assert "\x1b" not in REPORT.table()
    page = Page(REPORT.html(title=ODD_NAME))
    assert "script" not in {tag for tag, _ in page.tags}
    assert '<script>alert("x")</script>' in page.text


def test_the_page_has_its_plots_and_rows_and_loads_nothing(tmp_path):
    REPORT.save_html(tmp_path / "page.html")
    tags = Page((tmp_path / "page.html").read_text()).tags
    assert [tag for tag, _ in tags].count("svg") == 3
    rows = {f"#{attributes['id']}" for tag, attributes in tags if tag == "tr" and "id" in attributes}
    assert len(rows) == 3
    assert {attributes[key] for _, attributes in tags for key in ("href", "src") if key in attributes} == rows


def test_infinite_errors_are_shown_and_stay_valid_json():
    report = AccuracyReport((layer("fine", math.inf), layer("broken", -math.inf)), -math.inf, batches=1)
    assert report.shares() == pytest.approx({"fine": 0, "broken": 1})
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["output_db"] == "-inf"
    numbers = [
        value
        for _, each in Page(report.html()).tags
        for key, value in each.items()
        if key in ("y", "cy", "height")
    ]
    assert all(0 <= float(value) < 300 for value in numbers)


@pytest.mark.parametrize("values", [[], [0.0], [1e-7], [3.0, 47.2], [-12.0, 99.9], [None, math.inf, 100.0]])
def test_an_axis_covers_its_values_with_a_few_ticks(values):
    ticks = Axis.covering(values, bottom=100).ticks
    assert 2 <= len(ticks) <= 8
    assert all(ticks[0] <= value <= ticks[-1] for value in values if value not in (None, math.inf))


def test_masked_values_do_not_count_and_broken_ones_do():
    expected = np.float32([10, -np.inf])
    assert Energy().add([expected], [np.float32([11, -np.inf])]).decibels == pytest.approx(20)
    assert Energy().add([expected], [np.float32([np.nan, -np.inf])]).decibels == -math.inf


@pytest.mark.parametrize(
    ("compiled", "step", "matches"),
    [
        ([1, 2.00001], 0, True),
        ([1, 2.01], 0, False),
        ([1, 2.5], 0.5, True),
        ([1, 3], 0.5, False),
        ([np.nan, 2], 0.5, False),
    ],
)
def test_a_compiled_layer_may_be_one_step_away_only_if_it_is_requantized(compiled, step, matches):
    assert check_against(Simulation(np.float32([1, 2]), step=step), np.float32(compiled)).matches == matches
