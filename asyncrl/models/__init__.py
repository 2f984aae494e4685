"""Networks, samplers and checkpoint files. Only `network` and `optimizer` import torch."""
