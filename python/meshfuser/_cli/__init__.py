"""Holds the `meshfuser` command and the plugin for pytest."""
