"""A conversation and its answer, in the engine's own chat form and in each dialect. No I/O."""
