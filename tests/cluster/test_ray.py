from tests.hosts import run_isolated


def test_the_same_script_trains_and_scales_here_and_on_ray_and_outlives_a_node(tmp_path):
    assert "solved twice\n" in run_isolated(tmp_path, "-m", "tests.cluster.on_ray")
