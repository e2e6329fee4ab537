import numpy as np
import pytest
from coverage_cases import CASES

import lpem
from lpem import Moments, Param, plotting

matplotlib = pytest.importorskip("matplotlib")
matplotlib.use("agg")
pyplot = pytest.importorskip("matplotlib.pyplot")

CASE = CASES["WH, coloured v"]
U, Y = CASE.record(0)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


@pytest.fixture(scope="module")
def result():
    return CASE.fit(U, Y)


def test_the_overview_has_every_panel(result):
    figure = result.plot()
    figure.canvas.draw()
    titles = [ax.get_title() for ax in figure.axes]
    assert len(titles) == 7
    assert {"Fit", "Gain", "Phase", "Nonlinearity"} <= set(titles)


def test_a_panel_draws_the_model_on_the_given_axes(result):
    ax = pyplot.subplots()[1]
    assert plotting.nonlinearity(result, ax) is ax
    x, y = ax.lines[0].get_data()
    np.testing.assert_allclose(y, result.model.f(x))


def test_a_loaded_result_plots_its_blocks(result, tmp_path):
    result.save(tmp_path / "model.json")
    assert len(lpem.load(tmp_path / "model.json").plot().axes) == 3


def test_a_comparison_has_a_panel_for_each_record(result):
    axes = result.compare([U[:500], U], [Y[:500], Y]).plot().axes
    assert len(axes) == 2
    np.testing.assert_allclose(axes[1].lines[2].get_ydata(), Y - result.model.mean(U))


def test_a_time_series_plots_its_poles():
    assert "Poles" in lpem.fit(lpem.arx(2, 0), None, Y).plot().axes[-1].get_title()


def test_a_channel_must_exist(result):
    with pytest.raises(ValueError, match="channel"):
        result.plot(channel=1)


def test_names_stay_text():
    name = r"<b>$\x$</b>"
    result = lpem.fit(Moments(lambda u, p: p[name] * u, params=[Param(name, 1.0)]), U, Y)
    for html in (result._repr_html_(), result.identifiability()._repr_html_()):
        assert "<b>" not in html
        assert "&lt;b&gt;" in html
    result.plot().canvas.draw()
