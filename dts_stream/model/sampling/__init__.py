"""The noise schedule, the sampler and reconstruction guidance."""
