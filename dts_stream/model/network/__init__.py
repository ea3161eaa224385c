"""The denoiser: what it is conditioned on, the Transformer, and the residual head."""
