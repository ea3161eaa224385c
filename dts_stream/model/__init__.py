"""Diffusion-TS: network, prior, guidance, sampler and training. Knows no Beam or Kafka."""
