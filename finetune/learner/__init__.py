"""A sharded model that learns from documents. It knows nothing of shards, an order of rows or a run folder."""
