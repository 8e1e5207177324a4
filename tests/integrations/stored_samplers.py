"""Samplers for torch's DataLoader, stopped at several points, with what each stores and how each goes on.

`python stored_samplers.py FILE` writes a fixture with whichever arraysample it imports.
"""

import itertools
import pickle
import sys
from pathlib import Path

import arraysample

LENGTHS = [20 + 37 * index % 101 for index in range(60)]
RANKS = {"one rank": {}, "rank 1 of 2": {"rank": 1, "world_size": 2}}
KINDS = ["with replacement", "without replacement", "batches"] + ["mixture"] * hasattr(arraysample, "Mixture")


def build(kind, ranks, seed=3, **settings):
    from arraysample.integrations import torch as samplers

    if kind == "mixture":
        return samplers.MixtureSampler(arraysample.Mixture([40, 20], [1, 2], seed=3), 41, **RANKS[ranks])
    if kind == "batches":
        return samplers.TokenBatchSampler(LENGTHS, 300, seed=seed, **RANKS[ranks], **settings)
    return samplers.WeightedSampler(LENGTHS, 41, kind == "with replacement", seed=seed, **RANKS[ranks])


def stateful_loader(sampler, kind):
    from torchdata.stateful_dataloader import StatefulDataLoader

    options = {"batch_sampler": sampler} if kind == "batches" else {"sampler": sampler, "batch_size": 4}
    return StatefulDataLoader(range(len(LENGTHS)), collate_fn=list, **options)


def stopped(kind, ranks, taken):
    sampler, loader = build(kind, ranks), stateful_loader(build(kind, ranks), kind)
    list(sampler), list(loader)
    entries, batches = iter(sampler), iter(loader)
    list(itertools.islice(entries, taken)), list(itertools.islice(batches, taken))
    stored = {"pickle": pickle.dumps(sampler, protocol=4), "state": sampler.state_dict()}
    stored |= {"loader state": loader.state_dict(), "loader rest": list(batches)}
    copy = pickle.loads(stored["pickle"])
    return stored | {
        "rest": list(entries),
        "next": list(sampler),
        "pickle's epochs": [list(copy), list(copy)],
    }


if __name__ == "__main__":
    cases = {case: stopped(*case) for case in itertools.product(KINDS, RANKS, (0, 3))}
    Path(sys.argv[1]).write_bytes(pickle.dumps(cases, protocol=4))
