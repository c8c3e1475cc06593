"""Graph-to-graph optimisation. `pipeline.PASSES` is the one ordered list."""
