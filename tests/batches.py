"""What a learner would receive, made by hand."""

from dataclasses import fields

import numpy as np
import torch

from asyncrl import Batch


def pack(layout, observations, masks=None):
    rows = layout.blank(len(observations))
    for row, observation in enumerate(observations):
        info = {} if masks is None else {"action_mask": masks[row]}
        layout.write(layout.split(rows[row, ...]), observation, info)
    return rows


def batch_of(**given):
    """A batch with these columns, and None for the rest."""
    given = {k: torch.tensor(v) if isinstance(v, np.ndarray) else v for k, v in given.items()}
    given.setdefault("joined", len(given.get("reward", ())))
    return Batch(**{field.name: given.get(field.name) for field in fields(Batch)})
