"""Fill gaps in sensor streams with Diffusion-TS."""
