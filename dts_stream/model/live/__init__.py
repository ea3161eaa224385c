"""The nowcaster: a short pass for the newest step of a series, and the steps after it."""
