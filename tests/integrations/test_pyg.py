"""`NeighborLoader` inside PyTorch Geometric."""

import pickle

import numpy as np
import pytest

pytestmark = [pytest.mark.needs("torch_geometric"), pytest.mark.filterwarnings("ignore:.*fork")]


@pytest.fixture(autouse=True)
def _imports():
    global torch, pyg, NeighborLoader
    import torch
    import torch_geometric as pyg

    from arraysample.integrations.pyg import NeighborLoader

    torch.manual_seed(0)


def graph(nodes=60, edges=400):
    return pyg.data.Data(
        x=torch.randn(nodes, 4),
        y=torch.arange(nodes) % 3,
        edge_index=torch.randint(nodes - 1, (2, edges)),
        edge_attr=torch.randn(edges, 2),
        weight=(torch.arange(edges) % 2).float().requires_grad_(),
    )


@pytest.mark.parametrize("options", [{}, {"replace": True}, {"weight_attr": "weight"}])
def test_a_batch_has_all_that_pygs_has(options):
    data, seeds = graph(), torch.tensor([59, 7, 3, 30, 1])
    batches = list(NeighborLoader(data, [3, 2], seeds, batch_size=3, shuffle=True, **options))
    assert sorted(torch.cat([batch.input_id for batch in batches]).tolist()) == list(range(5))
    for batch in batches:
        assert batch.validate() and torch.equal(batch.n_id[: batch.batch_size], seeds[batch.input_id])
        assert torch.equal(batch.x, data.x[batch.n_id]) and torch.equal(
            batch.edge_attr, data.edge_attr[batch.e_id]
        )
        assert torch.equal(batch.n_id[batch.edge_index], data.edge_index[:, batch.e_id])
        assert (sum(batch.num_sampled_nodes), sum(batch.num_sampled_edges)) == (
            batch.num_nodes,
            batch.num_edges,
        )
        assert batch.weight.all() == ("weight_attr" in options)


@pytest.mark.parametrize("seeds", [[5, 59, 2, 40], [5, 2, 5, 5]])
def test_with_every_edge_a_model_gives_what_it_gives_on_the_whole_graph(seeds):
    data, model = graph(), pyg.nn.GraphSAGE(4, 8, 2)
    (batch,) = NeighborLoader(data, [-1, -1], seeds, batch_size=4)
    counts = {
        "num_sampled_nodes_per_hop": batch.num_sampled_nodes,
        "num_sampled_edges_per_hop": batch.num_sampled_edges,
    }
    for trimming in ({}, counts):
        torch.testing.assert_close(
            model(batch.x, batch.edge_index, **trimming)[:4], model(data.x, data.edge_index)[seeds]
        )


def test_forms_of_input():
    data = graph()
    mask = data.y == 1
    data.edge_index = pyg.EdgeIndex(data.edge_index)
    for given in (mask, mask.numpy(), mask.tolist(), range(1, 60, 3), np.arange(1, 60, 3, dtype="u1")):
        (batch,) = NeighborLoader(data, [1], given, batch_size=99)
        assert batch.n_id[: batch.batch_size].tolist() == list(range(1, 60, 3))
    defaults = {
        "subgraph_type": pyg.sampler.base.SubgraphType.directional,
        "disjoint": False,
        "is_sorted": True,
    }
    assert list(
        NeighborLoader(data, [1], batch_size=50, transform=lambda batch: batch.batch_size, **defaults)
    ) == [50, 10]
    assert not list(NeighborLoader(data, [1], []))


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])
def test_draws_follow_torchs_seed_and_never_repeat(options):
    data = graph().detach()

    def two_epochs(seed):
        loader = pickle.loads(pickle.dumps(NeighborLoader(data, [3, 3, 3], [4, 4], **options)))
        torch.manual_seed(seed)
        drawn = [tuple(batch.e_id.tolist()) for _ in range(2) for batch in loader]
        loader._iterator = None  # Left to the cycle collector, persistent workers take seconds to stop.
        return drawn

    first = two_epochs(1)
    assert first == two_epochs(1) and len({*first, *two_epochs(2)}) == 8


def test_sage_learns_from_neighbours_through_workers():
    """A node's label shows only in the features of the nodes that point to it."""
    labels, shown = torch.randint(3, (600,)), torch.arange(600) % 3
    targets = torch.arange(600).repeat(8)
    edge_index = torch.stack([3 * torch.randint(200, targets.shape) + labels[targets], targets])
    data = pyg.data.Data(x=torch.eye(3)[shown] + 0.3 * torch.randn(600, 3), y=labels, edge_index=edge_index)
    model = pyg.nn.Sequential(
        "x, edges",
        [
            (pyg.nn.SAGEConv(3, 16), "x, edges -> x"),
            torch.nn.ReLU(),
            (pyg.nn.SAGEConv(16, 3), "x, edges -> x"),
        ],
    )
    optimiser = torch.optim.Adam(model.parameters(), 0.03)
    loader = NeighborLoader(data, [4, 2], range(400), batch_size=40, shuffle=True, num_workers=2)
    for _ in range(2):
        for batch in loader:
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(model(batch.x, batch.edge_index)[:40], batch.y[:40]).backward()
            optimiser.step()
    assert (model(data.x, edge_index).argmax(1) == labels)[400:].float().mean() > 0.95


def test_what_is_not_offered_is_refused_by_name():
    data = graph()
    for changes, error, message in (
        ({"data": pyg.data.HeteroData()}, TypeError, "HeteroData; heterogeneous"),
        ({"data": pyg.data.TemporalData()}, TypeError, "TemporalData; .*temporal"),
        ({"data": pyg.data.Data(x=data.x)}, ValueError, "no edge_index"),
        ({"data": pyg.data.Data(x=data.x[:9], edge_index=data.edge_index)}, ValueError, r"edge_index\["),
        ({"num_neighbors": {("a", "to", "b"): [1]}}, TypeError, "num_neighbors.*heterogeneous"),
        ({"num_neighbors": [-2]}, ValueError, r"num_neighbors\[0\]"),
        ({"input_nodes": ("paper", None)}, TypeError, "input_nodes.*heterogeneous"),
        ({"input_nodes": [0, 60]}, IndexError, r"input_nodes\[1\] is 60"),
        ({"input_nodes": [True]}, ValueError, "mask"),
        ({"input_nodes": torch.ones(2)}, TypeError, "integers"),
        ({"weight_attr": "mass"}, ValueError, "'mass'"),
        ({"time_attr": "time"}, ValueError, "time_attr.*temporal"),
        ({"input_time": torch.ones(60)}, ValueError, "input_time.*temporal"),
        ({"disjoint": True}, ValueError, "disjoint"),
        ({"subgraph_type": "induced"}, ValueError, "subgraph_type"),
        ({"directed": False}, ValueError, "directed"),
    ):
        with pytest.raises(error, match=message):
            NeighborLoader(**{"data": data, "num_neighbors": [2], **changes})
