"""Works on whole models: it shards their parameters, and generates, trains, loads and saves."""
