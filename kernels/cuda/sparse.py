"""Draws from a sparse matrix: negatives, neighbours and walks."""

from .twins import twin

sample_negatives = twin("sample_negatives")
distinct_negatives = twin("distinct_negatives", lambda needed, out: out.size // needed, "sample_negatives")
read_negatives = twin("read_negatives")
sample_neighbours = twin("sample_neighbours")
distinct_neighbours = twin(
    "distinct_neighbours", lambda width, out: out.size // max(width, 1), "sample_neighbours"
)
walk_graph = twin("walk_graph", lambda starts: starts.size)
