"""Diffusion-TS, as docs/method.md describes it. Each line builds on those above.

    tensors, products    small operations that all the rest share
    span, frame, kinds   the steps that a pass sees, and their units
    prior/               what is fitted in closed form
    sampling/            the noise schedule, the sampler and reconstruction guidance
    network/             the denoiser
    live/                the nowcaster, for the newest step
    chain, guided, paper the two presets, on tensors
    weights              either of them as bytes
    screening, view      suspect measurements, and what the network is shown
    variograms, kriging  a long gap in closed form; `bridging` and `counters` add the kinds
    imputer              the interface outward, on arrays; `folder` is its form on disk
    training/            fitting to a user's history
    pretraining/         making the weights in `base/`

The rest of the package uses `Imputer`, `training.train`, and the torch-free `folder`, `estimate`,
`kinds`, `view`, `bridging` and `counters`.
"""
