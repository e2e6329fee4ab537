import shutil

import numpy as np
import pytest
from scipy.io import savemat

from lpem import datasets


def test_process_noise_benchmark_has_ten_experiments_of_u_not_r(data_dir):
    benchmark = datasets.wh_process_noise(data_dir)
    us, ys = benchmark.estimation
    assert np.shape(us) == np.shape(ys) == (10, 8192)
    assert (us[0][0], ys[9][0]) == (0.0025825, 0.1717)
    assert benchmark.test["sweep"].u[0] == pytest.approx(0.02082, abs=1e-6)


def test_csv_and_mat_editions_agree(data_dir, tmp_path):
    for path in [*data_dir.glob("wh_process_noise/*.csv"), *data_dir.glob("cascaded_tanks/*.csv")]:
        shutil.copy(path, tmp_path)
    for load in (datasets.wh_process_noise, datasets.cascaded_tanks):
        mat, csv = load(data_dir), load(tmp_path)
        for name in mat.test:
            np.testing.assert_allclose(csv.test[name], mat.test[name], rtol=1e-4)


def test_small_records_have_their_published_sizes(data_dir):
    shapes = {
        "dryer": [(1000,), (1000,)],
        "exchanger": [(4000,), (4000,)],
        "glassfurnace": [(1247, 3), (1247, 6)],
    }
    for name, shape in shapes.items():
        assert [signal.shape for signal in datasets.daisy(data_dir, name)] == shape
    assert np.shape(datasets.gas_furnace(data_dir / "gas_furnace")) == (2, 296)


def test_nist_certified_values_give_the_certified_residual(data_dir):
    problem = datasets.nist(data_dir, "Misra1a")
    b1, b2 = problem.certified.values()
    residual = problem.y - b1 * (1 - np.exp(-b2 * problem.x))
    assert residual @ residual == pytest.approx(problem.residual_sum_of_squares, rel=1e-8)
    for name in datasets.NIST_PROBLEMS:
        problem = datasets.nist(data_dir, name)
        assert all(b in problem.equation for b in problem.certified)
        assert f"b{len(problem.certified) + 1}" not in problem.equation


@pytest.mark.parametrize("edition", ["npz", "mat"])
def test_wh2009_is_split_by_the_benchmark_rule(tmp_path, edition):
    ramp = np.arange(188000.0)
    if edition == "npz":
        np.savez(tmp_path / "wh2009.npz", u=ramp, y=-ramp)
    else:
        savemat(tmp_path / "WienerHammerBenchMark.mat", {"uBenchMark": ramp, "yBenchMark": -ramp})
    benchmark = datasets.wh2009(tmp_path)
    assert benchmark.estimation.u[[0, -1]].tolist() == [5200, 105199]
    assert benchmark.test["test"].y[[0, -1]].tolist() == [-105200, -183999]


def test_a_missing_record_names_the_file_and_folder(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"gas-furnace\.csv in .*gas_furnace"):
        datasets.gas_furnace(tmp_path)
