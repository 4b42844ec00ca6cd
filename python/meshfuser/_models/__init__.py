"""Whole models: sharding their parameters, generating, loading and saving."""
