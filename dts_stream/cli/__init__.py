"""The `dts-stream` command."""
