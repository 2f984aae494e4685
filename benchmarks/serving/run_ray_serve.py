"""Ray Serve's batching, through a deployment handle, which is quicker than its HTTP proxy."""

import os
from functools import partial

import numpy as np
import uvloop

from benchmarks.serving.callers import MODELS, observation_for, torch_policy, with_coroutines


def main() -> None:
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_SERVE_THROUGHPUT_OPTIMIZED="1")
    import ray
    from ray import serve

    @serve.deployment(max_ongoing_requests=2000, logging_config={"enable_access_log": False})
    class Policy:
        def __init__(self, model: str) -> None:
            import torch

            self._decide, self._tensor = torch_policy(model), torch.from_numpy

        @serve.batch(max_batch_size=128, batch_wait_timeout_s=0)
        async def __call__(self, observations: list[np.ndarray]) -> list[tuple[int, float]]:
            actions, log_probs = self._decide(self._tensor(np.stack(observations)))
            return list(zip(actions.tolist(), log_probs.tolist(), strict=True))

    async def measure() -> None:
        for model in MODELS:
            handle = serve.get_app_handle(model)
            await with_coroutines(partial(handle.remote, observation_for(model)), model, "tcp")

    ray.init(include_dashboard=False, _node_ip_address="127.0.0.1", log_to_driver=False)
    try:
        serve.start(proxy_location="Disabled")
        for model in MODELS:
            serve.run(Policy.bind(model), name=model, route_prefix=None)
        uvloop.run(measure())
    finally:
        ray.shutdown()


if __name__ == "__main__":
    main()
