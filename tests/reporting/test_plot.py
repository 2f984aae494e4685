import numpy as np

from asyncrl.reporting.plot import Curve, aligned, grouped


def curve(points, **settings):
    rows = [{"x": x, "y": y} for x, y in points]
    return Curve.of("run", {"env": "E", "algo": "ppo", **settings}, rows, "x", "y")


def test_runs_are_grouped_by_all_but_their_seeds():
    curves = [
        curve([(0, 0)], seed=seed, algorithm={"gamma": gamma, "epochs": 4})
        for seed, gamma in ((1, 0.9), (2, 0.9), (1, 0.5))
    ]
    groups = grouped([*curves, curve([(0, 0)], algo="impala")])
    sizes = {label: len(group) for label, group in groups.items()}
    assert sizes == {"PPO, gamma=0.9": 2, "PPO, gamma=0.5": 1, "IMPALA": 1}


def test_no_run_is_extended_beyond_its_data():
    x, y = aligned([curve([(0, 0), (4, 8)]), curve([(1, 5), (2, 5)])])
    assert x.tolist() == [0, 1, 2, 4]
    np.testing.assert_array_equal(y, [[0, 2, 4, 8], [np.nan, 5, 5, np.nan]])
