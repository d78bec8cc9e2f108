"""Loading and quantising a model, and turning micro-batches into log-probabilities."""
