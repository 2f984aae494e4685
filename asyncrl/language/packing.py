"""Sequences as one tree of tokens, in which there is no padding and a shared start is held once."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from asyncrl.arrays import Array


class Tree(NamedTuple):
    tokens: Array  # [nodes]
    positions: Array  # [nodes]
    sees: Array  # [nodes, nodes], true from each node to itself and to those that it follows
    paths: list[Array]  # each sequence's nodes


def as_tree(sequences: Sequence[Array]) -> Tree:
    """Each shares its start with the one before it, so they should be in order."""
    paths, size = [np.zeros(0, np.int64)], 0
    for before, own in zip([sequences[0][:0], *sequences], sequences, strict=False):
        shared = _shared(before, own)
        paths.append(np.concatenate([paths[-1][:shared], size + np.arange(len(own) - shared)]))
        size += len(own) - shared
    tokens, positions = np.zeros((2, size), np.int64)
    sees = np.zeros((size, size), bool)
    for path, own in zip(paths[1:], sequences, strict=True):
        tokens[path], positions[path] = own, np.arange(len(own))
        sees[np.ix_(path, path)] = np.tri(len(own), dtype=bool)
    return Tree(tokens, positions, sees, paths[1:])


def in_parts(sequences: Sequence[Array], most: int, most_nodes: int) -> Iterator[list[int]]:
    """Their indices, with the alike together, in parts that add few nodes to their first."""
    part: list[int] = []
    nodes = 0
    for index in sorted(range(len(sequences)), key=lambda index: sequences[index].tolist()):
        own = sequences[index]
        nodes += len(own) - _shared(sequences[part[-1]], own) if part else 0
        if part and (len(part) >= most or nodes > most_nodes):
            yield part
            part, nodes = [], 0
        part.append(index)
    if part:
        yield part


def _shared(first: Array, second: Array) -> int:
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())
