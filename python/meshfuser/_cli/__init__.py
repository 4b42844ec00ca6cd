"""The `meshfuser` command, and the plugin for pytest."""
