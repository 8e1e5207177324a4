"""Fast, exact weighted sampling and batching for any array framework."""
