"""Pictures of a fit. Each panel takes a result and, optionally, the Matplotlib `ax` to draw on."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from lpem.blocks.nonlinear import Nonlinearity
from lpem.blocks.tf import TF
from lpem.data.signals import Array, check_count
from lpem.inference import bands
from lpem.inference.correlation import Correlogram, correlogram, products
from lpem.inference.uncertainty import Uncertainty, quantile
from lpem.models.chain.model import Chain
from lpem.models.curve.model import Curve

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from lpem.report.comparison import Comparison
    from lpem.report.result import Result

_OMEGA = np.geomspace(1e-3 * np.pi, np.pi, 400)
_BAND = {"alpha": 0.25, "linewidth": 0}
_MOST_CURVES = 8
_BINS = 12
_QUIET = "0.6"


def overview(result: Result, channel: int = 0) -> Figure:
    """Every panel that applies to `result`, in one figure. Bands are 95 % for each point."""
    model, estimate = result.model, result.estimate
    if isinstance(model, Curve):
        return _regression(result, _check_channel(result, channel))
    tests: list[Callable[..., Any]] = []
    if estimate is not None:
        _check_channel(result, channel)
        with_input = [input_correlation, variance] if estimate.data.nu else []
        tests = [partial(panel, channel=channel) for panel in (autocorrelation, *with_input)]
    blocks: list[Callable[..., Any]] = [magnitude, phase] if any(_filters(model)) else []
    blocks += [nonlinearity] if any(_curves(model)) else [poles] if blocks else []
    top: list[Callable[..., Any]] = [partial(fit, channel=channel)] if tests else []
    rows = [row for row in (top, tests, blocks) if row]
    if not rows:
        raise ValueError("this result has neither data nor blocks, so there is nothing to plot")
    # Fixed margins: a layout engine would measure every label, at each draw.
    height = 3.1 * len(rows)
    figure = _figure(12, height, layout="none")
    grid = figure.add_gridspec(
        len(rows), left=0.085, right=0.99, bottom=0.55 / height, top=1 - 0.35 / height, hspace=0.4
    )
    for i, row in enumerate(rows):
        cells = grid[i].subgridspec(1, len(row), wspace=0.33)
        for j, panel in enumerate(row):
            panel(result, figure.add_subplot(cells[j]))
    return figure


def fit(result: Result, ax: Axes | None = None, *, channel: int = 0, samples: int = 400) -> Axes:
    """The first `samples` outputs beside the mean and the one-step predictor."""
    channel, samples = _check_channel(result, channel), check_count(samples, "samples", 1)
    residuals, ax = result.normalised, _axes(ax)
    ax.plot(residuals.outputs[0][:samples, channel], ".-", color=_QUIET, lw=0.6, ms=3, label="y")
    ax.plot(residuals.predictions[0][:samples, channel], "C1", lw=0.8, label="one step ahead")
    ax.plot(residuals.means[0][:samples, channel], "C0", lw=1.4, label="mean")
    return _label(ax, "Fit", "sample", "output", columns=3)


def autocorrelation(
    result: Result, ax: Axes | None = None, *, channel: int = 0, lags: int = 25
) -> Axes:
    """The autocorrelation of the normalised innovations, with the band for a right model."""
    channel, lags = _check_channel(result, channel), check_count(lags, "lags", 1, 200)
    errors = [e[:, [channel]] for e in result.normalised.errors]
    found = correlogram(np.vstack(errors)[:, 0], errors, range(1, lags + 1), own=True)
    return _label(_stems(_axes(ax), found, "C0"), "Innovations with their past", "lag")


def input_correlation(
    result: Result, ax: Axes | None = None, *, channel: int = 0, lags: int = 25
) -> Axes:
    """The correlation of the innovations with u, around 0 and the delay. Below 0 is feedback."""
    channel, lags = _check_channel(result, channel), check_count(lags, "lags", 1, 200)
    residuals, ax = result.normalised, _axes(ax)
    errors, nu = np.vstack(residuals.errors)[:, channel], residuals.inputs[0].shape[1]
    for i in range(min(nu, _MOST_CURVES)):
        near = np.arange(-lags, lags + 1)
        shown = np.union1d(near, near + residuals.delay(channel, i)).tolist()
        found = correlogram(errors, [u[:, [i]] for u in residuals.inputs], shown)
        _stems(ax, found, f"C{i}", f"u[{i}]" if nu > 1 else None)
    return _label(ax, "Innovations with the input", "lag of the input")


def variance(result: Result, ax: Axes | None = None, *, channel: int = 0) -> Axes:
    """The variance of the normalised innovations by operating point; 1 for a right model."""
    channel = _check_channel(result, channel)
    residuals, ax = result.normalised, _axes(ax)
    seen = np.vstack(residuals.seen)[:, channel] > 0
    squares, drivers = np.vstack(residuals.errors)[seen, channel] ** 2, np.vstack(residuals.drivers)
    if drivers.size:
        driver = drivers[seen, min(channel, drivers.shape[1] - 1)]
        bins = np.array_split(np.argsort(driver), min(_BINS, len(driver)))
        centres, means = (np.array([x[b].mean() for b in bins]) for x in (driver, squares))
        excess, shares = np.empty(len(driver)), np.zeros((len(driver), len(bins)), order="F")
        for i, members in enumerate(bins):
            excess[members], shares[members, i] = squares[members] - means[i], 1 / len(members)
        stderr = products(excess, shares)[1]
        ax.errorbar(centres, means, quantile(0.95) * stderr, fmt="o", ms=4)
    ax.axhline(1, color=_QUIET, lw=1)
    ax.set_ylim(bottom=0)
    what = "input of f" if any(_curves(result.model, ("f",))) else "mean"
    return _label(ax, "Variance of the innovations", f"{what}, standardised", "found / modelled")


def magnitude(result: Result, ax: Axes | None = None) -> Axes:
    """The gain of each linear block and noise filter, with its band."""
    ax = _axes(ax)
    for name, G in _filters(result.model):
        gain = bands.frequency_response(G, _OMEGA, _uncertainty(result)).magnitude
        size = np.maximum(gain.value, 1e-6 * gain.value.max())
        decibels = bands.Band(20 * np.log10(size), 20 / np.log(10) * gain.stderr / size)
        _banded(ax, _OMEGA, decibels.value, *decibels.conf_int(), label=name)
    return _by_frequency(ax, "Gain", "dB")


def phase(result: Result, ax: Axes | None = None) -> Axes:
    """The phase of each linear block and noise filter, with its band."""
    ax = _axes(ax)
    for name, G in _filters(result.model):
        angle = bands.frequency_response(G, _OMEGA, _uncertainty(result)).phase
        _banded(ax, _OMEGA, *np.degrees([angle.value, *angle.conf_int()]), label=name)
    return _by_frequency(ax, "Phase", "degrees")


def poles(result: Result, ax: Axes | None = None) -> Axes:
    """Poles (×) and zeros (○) with their intervals along each axis."""
    ax, circle = _axes(ax), np.exp(1j * np.linspace(0, 2 * np.pi, 200))
    ax.plot(circle.real, circle.imag, color=_QUIET, lw=1)
    for i, (name, G) in enumerate(_filters(result.model)):
        for roots, marker, label in ((bands.poles, "x", name), (bands.zeros, "o", None)):
            z = roots(G, _uncertainty(result))
            dx, dy = (np.minimum(quantile(0.95) * part.stderr, 10) for part in (z.real, z.imag))
            style: dict[str, Any] = {"color": f"C{i}", "mfc": "none", "elinewidth": 0.8}
            ax.errorbar(z.real.value, z.imag.value, dy, dx, fmt=marker, label=label, **style)
    ax.set(xlim=(-1.5, 1.5), ylim=(-1.2, 1.2), aspect="equal")
    return _label(ax, "Poles (×) and zeros (○)", "real", "imaginary")


def nonlinearity(result: Result, ax: Axes | None = None) -> Axes:
    """Each static curve with its band, over the range that its input took without noise."""
    ax = _axes(ax)
    for name, f, role, index in _curves(result.model):
        x = np.linspace(*_input_range(result, role, index), 300)
        curve = bands.curve(f, x, _uncertainty(result))
        _banded(ax, x, curve.value, *curve.conf_int(), label=name)
    return _label(_zoomed(ax), "Nonlinearity", "its input", "its output")


def trace(result: Result) -> Figure:
    """One panel for each parameter: its `result.trace`, over a band of one standard error."""
    values, stderr = result.trace, result.stderr
    columns = min(max(len(values), 1), 3)
    rows = max(-(-len(values) // columns), 1)
    figure = _figure(1 + 4 * columns, 0.5 + 2.4 * rows)
    for i, (name, path) in enumerate(values.items(), 1):
        ax = figure.add_subplot(rows, columns, i, xlabel="iteration", ylabel=name)
        ax.plot(path, ".-" if len(path) < 50 else "-", lw=0.8)
        if np.isfinite(stderr[name]):
            ax.axhspan(
                result.params[name] - stderr[name], result.params[name] + stderr[name], **_BAND
            )
    return figure


def comparison(compared: Comparison, ax: Axes | None = None) -> Any:
    """Measured and modelled outputs and their difference: a panel for each record and channel.

    Returns the figure. With `ax`, only the first channel of the first record is drawn, on it.
    """
    outputs, modelled = (
        [one.reshape(len(one), -1) for one in (y if isinstance(y, list) else [y])]
        for y in (compared.y, compared.y_hat)
    )
    pairs = enumerate(zip(outputs, modelled, strict=True))
    panels = [(i, c, y[:, c], m[:, c]) for i, (y, m) in pairs for c in range(y.shape[1])]
    panels = panels[: _MOST_CURVES if ax is None else 1]
    axes = [ax] if ax else _figure(11, 2.8 * len(panels)).subplots(len(panels), squeeze=False)[:, 0]
    for one, (record, channel, y, model) in zip(axes, panels, strict=True):
        one.plot(y, color=_QUIET, lw=1.2, label="measured")
        one.plot(model, "C0", lw=0.6, label=compared.kind)
        one.plot(y - model, "C3", lw=0.6, label="error")
        if compared.skip:
            one.axvspan(0, compared.skip, color=_QUIET, alpha=0.2, lw=0, label="not scored")
        rmse, percent = (np.ravel(x)[channel] for x in (compared.rmse, compared.fit_percent))
        title = f"RMSE {rmse:.3g}, fit {percent:.1f} %"
        title = f"Experiment {record} (all together: {title})" if len(outputs) > 1 else title
        _label(one, title, "sample", f"y[{channel}]" if outputs[0].shape[1] > 1 else "y", columns=4)
    return axes[0].figure


def _regression(result: Result, channel: int) -> Figure:
    """The points and the curve of a fit by `nls`, above its normalised residuals."""
    residuals = result.normalised
    x, seen = residuals.drivers[0][:, 0], residuals.seen[0][:, channel] > 0
    order, figure = np.argsort(x), _figure(8, 6)
    top, bottom = figure.subplots(2, sharex=True, height_ratios=(2, 1))
    top.plot(x, residuals.outputs[0][:, channel], ".", color=_QUIET, label="y")
    top.plot(x[order], residuals.means[0][order, channel], "C0", label="fn")
    _label(top, "Fit", "", "y", columns=2)
    bottom.plot(x[seen], residuals.errors[0][seen, channel], ".", color="C3")
    _label(bottom, "Normalised residuals", "x")
    return figure


def _filters(model: Any) -> Iterator[tuple[str, TF]]:
    """The linear blocks that have dynamics or are estimated, by name."""
    if not isinstance(model, Chain):
        return
    found = []
    grids = [(role, grid) for role in ("G1", "G2") if (grid := getattr(model.links, role))]
    for role, grid in grids:
        name, lone = role if len(grids) > 1 else "G", len(grid) * len(grid[0]) == 1
        for i, row in enumerate(grid):
            found += [(name if lone else f"{name}[{i}][{j}]", G) for j, G in enumerate(row)]
    for role in ("w", "v"):
        filters = [H for noise in getattr(model.links, role) for H in noise.filters]
        names = _numbered(f"H of {role}", len(filters))
        found += [(name, H) for name, H in zip(names, filters, strict=True) if len(H.terms) > 1]
    yield from [(name, G) for name, G in found if G.num.any()][:_MOST_CURVES]


def _curves(
    model: Any, roles: Sequence[str] = ("f0", "f")
) -> Iterator[tuple[str, Nonlinearity, str, int]]:
    if isinstance(model, Chain):
        both = model.links.f0 and model.links.f
        for role in roles:
            curves = getattr(model.links, role)[:_MOST_CURVES]
            names = _numbered({"f0": "f_in", "f": "f_out"}[role] if both else "f", len(curves))
            yield from ((names[i], f, role, i) for i, f in enumerate(curves))


def _numbered(name: str, count: int) -> list[str]:
    return [name] if count == 1 else [f"{name}[{i}]" for i in range(count)]


def _input_range(result: Result, role: str, index: int) -> tuple[float, float]:
    """Without data, three standard deviations of a signal that the fit pinned to one."""
    estimate, model = result.estimate, result.model
    if estimate is None or not estimate.data.nu or not isinstance(model, Chain):
        return -3.0, 3.0
    signals = [e.u if role == "f0" else model.latent(e, estimate.initial) for e in estimate.data]
    return min(x[:, index].min() for x in signals), max(x[:, index].max() for x in signals)


def _uncertainty(result: Result) -> Uncertainty:
    if result.uncertainty is None:
        raise ValueError("this result has no standard errors, so it has no bands to plot")
    return result.uncertainty


def _check_channel(result: Result, channel: int) -> int:
    return check_count(channel, "channel", 0, result.normalised.errors[0].shape[1] - 1)


def _figure(width: float, height: float, layout: str = "constrained") -> Figure:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("plots need Matplotlib: pip install 'lpem[plot]'") from error
    return pyplot.figure(figsize=(width, height), layout=layout)


def _axes(ax: Axes | None) -> Axes:
    return _figure(6, 4).subplots() if ax is None else ax


def _banded(ax: Axes, x: Array, value: Array, low: Array, high: Array, *, label: str) -> None:
    told = np.isfinite(high)
    (line,) = ax.plot(x, value, label=label if told.all() else f"{label} (not identified)")
    ax.fill_between(x, low, high, told.tolist(), color=line.get_color(), **_BAND)  # type: ignore[arg-type]


def _zoomed(ax: Axes) -> Axes:
    """Keep a very wide band from flattening the curves."""
    if ax.lines:
        values = np.concatenate([np.asarray(line.get_ydata()) for line in ax.lines])
        margin, (low, high) = 0.25 * np.ptp(values) or 1.0, ax.get_ylim()
        ax.set_ylim(max(low, values.min() - margin), min(high, values.max() + margin))
    return ax


def _by_frequency(ax: Axes, title: str, unit: str) -> Axes:
    ax.set_xscale("log")
    ax.xaxis.set_major_formatter("{x:g}")  # powers of ten would go through the slow TeX parser
    ax.minorticks_off()
    return _label(_zoomed(ax), title, "radians a sample", unit)


def _stems(ax: Axes, found: Correlogram, colour: str, label: str | None = None) -> Axes:
    half = quantile(0.95) * found.stderr
    ax.fill_between(found.lags, -half, half, color=colour, **_BAND)  # type: ignore[arg-type]
    ax.vlines(found.lags, 0, found.values, color=colour, lw=1)
    ax.plot(found.lags, found.values, ".", color=colour, label=label)
    return ax


def _label(ax: Axes, title: str, x: str, y: str = "correlation", columns: int = 1) -> Axes:
    ax.set_title(title, y=1.0)  # a given height is not searched for
    ax.set(xlabel=x, ylabel=y)
    ax.grid(alpha=0.3)
    if ax.get_legend_handles_labels()[0]:
        if columns > 1:  # finding the best place among many points is slow, so make room instead
            low, high = ax.get_ylim()
            ax.set_ylim(low, high + 0.15 * (high - low))
        ax.legend(fontsize="small", ncols=columns, loc="upper right" if columns > 1 else "best")
    return ax
