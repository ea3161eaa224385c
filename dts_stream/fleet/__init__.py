"""Which series is of which kind of device, which model serves it, and how that model improves."""
