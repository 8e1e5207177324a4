"""A neighbour loader for PyTorch Geometric that needs none of its compiled extensions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch_geometric.data import Data
from torch_geometric.loader import NodeLoader
from torch_geometric.sampler import BaseSampler, NodeSamplerInput, SamplerOutput

from .._arrays.frameworks import ArrayLike
from .._checks.arguments import Integer, flag
from .._checks.inputs import host_array
from .._samplers.subgraphs import SubgraphSampler, checked_fanouts, checked_nodes

__all__ = ["NeighborLoader"]

# Options of PyG's loader that are taken only at their defaults, and what any other value asks for.
_NOT_OFFERED = {
    "input_time": (None, "temporal sampling"),
    "time_attr": (None, "temporal sampling"),
    "temporal_strategy": ("uniform", "temporal sampling"),
    "subgraph_type": ("directional", "a bidirectional or induced subgraph"),
    "directed": (True, "an induced subgraph"),
    "disjoint": (False, "a disjoint subgraph for each seed"),
    "neighbor_sampler": (None, "another sampler"),
}


class _Sampler(BaseSampler):
    def __init__(self, subgraphs: SubgraphSampler, fanouts: list[int], replace: bool) -> None:
        self.subgraphs, self.fanouts, self.replace = subgraphs, fanouts, replace
        subgraphs.sample([], [1])  # This loads the kernels, which each epoch's forked workers then inherit.

    def sample_from_nodes(self, index: NodeSamplerInput, **_: Any) -> SamplerOutput:
        # torch gives each worker a seed of its own, so its generator serves there too.
        self.subgraphs.reseed(int(torch.randint(2**63 - 1, (), device="cpu")))
        # Seeds repeat under a sampler that draws with replacement, such as PyG's ImbalancedSampler.
        sub = self.subgraphs._around(index.node.numpy(), self.fanouts, self.replace)
        return SamplerOutput(
            sub.nodes,
            *sub.edge_index,
            sub.edge_ids,
            num_sampled_nodes=sub.nodes_per_hop,
            num_sampled_edges=sub.edges_per_hop,
            metadata=(index.input_id, None),
        )

    def sample_from_edges(self, *_: Any, **__: Any) -> SamplerOutput:
        raise NotImplementedError("This sampler starts from nodes; link-level sampling is not supported.")


def _refuse_what_is_not_offered(data: Data, arguments: dict[str, Any]) -> None:
    """Take the options that only PyG's own sampler has out of `arguments`."""
    if not isinstance(data, Data):
        raise TypeError(
            f"data is a {type(data).__name__}; heterogeneous data, temporal data and remote stores are not "
            "supported. Pass a homogeneous Data, such as HeteroData.to_homogeneous() gives."
        )
    if data.edge_index is None:
        raise ValueError(
            "data has no edge_index; a sparse adj_t is not supported. Keep the edges in edge_index."
        )
    arguments.pop("is_sorted", None)  # It is only a hint.
    for name, (default, meaning) in _NOT_OFFERED.items():
        given = arguments.pop(name, default)
        given = getattr(given, "value", given)  # PyG has an enum for subgraph_type.
        if type(given) is not type(default) or given != default:
            raise ValueError(f"{name} asks for {meaning}, which is not supported. Leave it out.")


def _input_nodes(given: ArrayLike | None, size: int) -> torch.Tensor | None:
    """PyG would read a mask that is no tensor as the nodes 0 and 1."""
    if given is None:
        return None
    if isinstance(given, str) or (isinstance(given, tuple) and given and isinstance(given[0], str)):
        raise TypeError("input_nodes names a node type; heterogeneous data is not supported. Pass the nodes.")
    nodes = host_array(given, "input_nodes")
    if nodes.dtype != bool:
        nodes = checked_nodes(nodes if nodes.size else [], "input_nodes", size)
    elif nodes.shape != (size,):
        raise ValueError(
            f"input_nodes is a mask of shape {nodes.shape}; it needs one entry for each of {size} nodes."
        )
    return torch.from_numpy(nodes.copy())


class NeighborLoader(NodeLoader):
    """PyG's `NeighborLoader` for a homogeneous graph, with the same kind of batches.

    Its draws follow `torch.manual_seed`, in workers too.

    Args:
        data: A `Data` with `edge_index`. The edges and their weights are read once, now.
        num_neighbors: For each hop, how many edges to draw into each node; -1 takes them all.
        input_nodes: The seeds, as nodes or a mask; by default every node.
        replace: Whether an edge can be drawn again.
        weight_attr: The name of the attribute that has a weight for each edge; by default all are alike.
        transform: A function that changes each batch.
        loader_arguments: Those of `NodeLoader` and `DataLoader`, such as `batch_size` and `num_workers`.

    Raises:
        TypeError: The data is heterogeneous or temporal.
        ValueError: An edge or weight is bad, or an option asks for temporal, disjoint, bidirectional or
            induced subgraphs.
        IndexError: One of `input_nodes` is out of range.
    """

    def __init__(
        self,
        data: Data,
        num_neighbors: Sequence[Integer],
        input_nodes: ArrayLike | None = None,
        *,
        replace: bool = False,
        weight_attr: str | None = None,
        transform: Callable[[Data], Any] | None = None,
        **loader_arguments: Any,
    ) -> None:
        _refuse_what_is_not_offered(data, loader_arguments)
        if weight_attr is not None and weight_attr not in data:
            raise ValueError(f"weight_attr is {weight_attr!r}, but data has only {sorted(data.keys())}.")
        # Lightning rebuilds a loader from the attributes that are named like its parameters.
        self.num_neighbors = checked_fanouts(num_neighbors, "num_neighbors")
        self.replace, self.weight_attr = flag(replace, "replace"), weight_attr
        weights = None if weight_attr is None else data[weight_attr]
        subgraphs = SubgraphSampler(data.edge_index, data.num_nodes, weights, framework="torch")
        sampler, seeds = (
            _Sampler(subgraphs, self.num_neighbors, self.replace),
            _input_nodes(input_nodes, len(subgraphs)),
        )
        super().__init__(data, sampler, seeds, transform=transform, **loader_arguments)
