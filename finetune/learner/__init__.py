"""The Learner is a sharded model that learns from documents. It knows no shards, order of rows or run folder."""
