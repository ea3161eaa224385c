"""Beam transforms, and launchers for the runners."""
