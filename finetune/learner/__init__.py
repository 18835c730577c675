"""A sharded model that learns from documents. It knows nothing of shards, of an order of rows or of a run folder."""
