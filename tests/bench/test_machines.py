from xml.etree import ElementTree

import pytest

from bench.machines.chart import MACHINES, draw
from bench.machines.costs import Costs
from bench.machines.figures import Figures, Measured
from bench.machines.rig import Link, spans_of
from bench.machines.rows import Script
from bench.machines.simulated import Setting, simulate

LINK = Link(0.002, 1e7)
COSTS = Costs(8, 2.0, 16, {1: 0.002, 4: 0.004}, {1: 0.004}, 0, 0)


def test_balanced_halves_count_the_head():
    assert spans_of("balanced", 2, 32, 4.8) == ["0:18", "18:32"]
    assert spans_of("balanced", 8, 32, 4.8)[-1] == "31:32"


def test_a_simulated_token_costs_its_turns_and_its_trips():
    assert COSTS.turn([(0, 6), (9, 2)], 3, 2) == pytest.approx(3 * 0.008 + 0.008)
    setting = Setting(COSTS, 0.001, LINK, Script([1], [2]))
    assert 1 / simulate("stream", 2, setting) == pytest.approx(0.020 + 2 * 0.001 + 0.002, rel=0.02)


def test_eight_sessions_go_round_in_two_whole_batches():
    costs = Costs(8, 0.0, 960, {1: 0.004, 8: 0.004}, {1: 0}, 0, 0)  # so a turn takes 16 ms, whatever its size
    assert simulate("sessions", 2, Setting(costs, 0, LINK, Script([1], [2]))) > 0.85 * 4 / 0.016


def test_figures_are_kept_only_under_the_same_conditions(tmp_path):
    figures = Figures.load(path := tmp_path / "figures.json", "model", LINK)
    figures.rows["edit"], figures.costs = Measured("model", {"one": [1, 2], "even": [3, 3]}), COSTS
    figures.save(path)
    assert Figures.load(path, "model", LINK) == figures
    assert Figures.load(path, "model", Link(1, 1)).rows == {}


def test_the_chart_marks_what_was_measured():
    dots = ElementTree.fromstring(draw({"edit": [*MACHINES]}, {"edit": 2}, "a < b")).findall("{*}circle")
    hollow, filled = dots[1].attrib, dots[len(MACHINES)].attrib
    assert (hollow["cx"], hollow["cy"]) == (filled["cx"], filled["cy"])
    assert hollow["fill"] == "white" != filled["fill"]
