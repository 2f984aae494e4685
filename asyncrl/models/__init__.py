"""Networks, samplers and checkpoint files. `network`, `mlp` and `optimizer` import torch."""
