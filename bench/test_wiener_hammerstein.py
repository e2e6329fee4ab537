"""OE-QPEM on the process-noise benchmark: beside NumPy/SciPy and jax-sysid, and at ten times N.

Set LPEM_DATA to the folder of records. Pin the run to one core, without which jax-sysid is far
slower than it need be:

    OPENBLAS_NUM_THREADS=1 taskset -c 0 uv run --with jax-sysid \\
        pytest bench/test_wiener_hammerstein.py
"""

import os
import subprocess
import sys

import numpy as np
import pytest
from baselines.mean import SigmoidAtNodes
from baselines.process_noise import START, numpy_fit

import lpem
from lpem import TF, Noise, Sigmoid, WienerHammerstein

MODEL = WienerHammerstein(TF.free(4, 3), Sigmoid(x0=0), TF.free(4, 3), w=Noise(), offset=0)
#: The RMS of the right split of the poles; the mirrored one gives more.
TARGET = 0.08730
REAL = pytest.mark.benchmark(group="Wiener-Hammerstein, 81,920 real samples")


def oe_qpem(model, us, ys):
    return lpem.fit(model, us, ys, method="oe-qpem", initial="periodic")


def measure(benchmark, run, *arguments, rounds=3):
    return benchmark.pedantic(run, arguments, rounds=rounds)


@pytest.fixture(scope="module")
def record():
    if "LPEM_DATA" not in os.environ:
        pytest.skip("set LPEM_DATA to the folder of benchmark records")
    return lpem.datasets.wh_process_noise(os.environ["LPEM_DATA"]).estimation


@pytest.fixture(scope="module")
def start():
    """The baseline's start values, which both sides are given."""
    values = {"w.var": START["sigma"] ** 2, "f.L": START["c"][0], "f.k": START["c"][1]}
    for k in "12":
        values |= {f"G{k}.b{i}": b for i, b in enumerate(START[f"b{k}"])}
        values |= {f"G{k}.a{i}": a for i, a in enumerate(START[f"a{k}"], 1)}
    return MODEL.with_params(values)


@REAL
@pytest.mark.parametrize("curve", [SigmoidAtNodes, lambda: None], ids=["Gauss-Hermite", "table"])
def test_numpy_from_the_start(benchmark, record, curve):
    found = measure(benchmark, numpy_fit, record, curve(), rounds=1)
    rms = np.sqrt(np.mean(found.fun**2))
    benchmark.extra_info.update(rms=rms, iterations=found.njev)
    assert rms <= TARGET


@REAL
@pytest.mark.parametrize("given", [True, False], ids=["from the start", "from no start"])
def test_lpem(benchmark, record, start, given):
    result = measure(benchmark, oe_qpem, start if given else MODEL, *record)
    benchmark.extra_info.update(rms=np.sqrt(result.cost), iterations=result.iterations)
    assert result.converged
    assert np.sqrt(result.cost) <= TARGET


@REAL
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_jax_sysid_from_a_random_start(benchmark, record):
    """Its plain fit, which ignores w: two third-order state-space filters around a tanh."""
    models = pytest.importorskip("jax_sysid.models")
    import jax

    jax.config.update("jax_enable_x64", True)

    def state(x, u, p):
        A1, B1, _, _, A2, B2, _, _ = p
        return jax.numpy.concatenate([A1 @ x[:3] + B1 @ u, A2 @ x[3:] + B2 @ inner(x, u, p)])

    def inner(x, u, p):
        return jax.numpy.tanh(p[2] @ x[:3] + p[3] @ u)

    def output(x, u, p):
        return p[6] @ x[3:] + p[7] @ inner(x, u, p)

    scale = np.std(record.y)
    us, ys = [u[:, None] for u in record.u], [y[:, None] / scale for y in record.y]

    def run():
        normal = np.random.default_rng(0).normal
        shapes = [(3, 3), (3, 1), (1, 3), (1, 1)] * 2
        model = models.Model(6, 1, 1, state_fcn=state, output_fcn=output)
        model.init([0.5 * np.eye(3) if s == (3, 3) else normal(0, 0.1, s) for s in shapes])
        model.loss(rho_x0=1e-8, rho_th=1e-8)
        model.optimization(adam_epochs=0, lbfgs_epochs=1000, iprint=-1)
        model.fit(ys, us)
        return model

    model = measure(benchmark, run, rounds=1)
    errors = [model.predict(x0, u)[0] - y for x0, u, y in zip(model.x0, us, ys, strict=True)]
    rms = benchmark.extra_info["rms"] = scale * np.sqrt(np.mean(np.square(errors)))
    assert rms < scale


@pytest.mark.benchmark(group="Wiener-Hammerstein, growth with N")
@pytest.mark.parametrize("copies", [1, 10], ids=["81,920 samples", "819,200 samples"])
def test_time_on_the_repeated_record(benchmark, record, start, copies):
    """Each experiment is repeated end to end, so that the problem stays the same."""
    us, ys = ([np.tile(one, copies) for one in signal] for signal in record)
    result = measure(benchmark, oe_qpem, start, us, ys)
    benchmark.extra_info["iterations"] = result.iterations
    assert np.sqrt(result.cost) <= TARGET


@pytest.mark.benchmark(group="Wiener-Hammerstein, growth with N, simulated")
@pytest.mark.parametrize("samples", [81_920, 819_200])
def test_time_on_simulated_records(benchmark, record, start, samples):
    """Fresh noise and inputs through the model of the real record."""
    truth = oe_qpem(start, *record).model
    us = list(np.std(record.u) * np.random.default_rng(0).normal(size=(10, samples // 10)))
    result = measure(benchmark, oe_qpem, start, us, truth.simulate(us, rng=0, initial="periodic"))
    benchmark.extra_info["iterations"] = result.iterations
    assert result.converged


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_peak_memory_at_819200_samples(record, capsys):
    """Of a whole fresh process that fits from no start."""
    megabytes = float(subprocess.check_output([sys.executable, __file__]))
    with capsys.disabled():
        print(f"\npeak memory at N = 819,200: {megabytes:.0f} MB")
    assert megabytes < 300


if __name__ == "__main__":
    signals = lpem.datasets.wh_process_noise(os.environ["LPEM_DATA"]).estimation
    oe_qpem(MODEL, *([np.tile(one, 10) for one in signal] for signal in signals))
    with open("/proc/self/status") as status:
        print(next(int(line.split()[1]) for line in status if "VmHWM" in line) * 1024e-6)
