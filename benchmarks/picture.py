"""Draw docs/fill.png from the Jena weather station's ten-minute data (CC BY 4.0).

    python benchmarks/picture.py weather.csv docs/fill.png

The model learns from the first 60% of the rows. The gaps are seeded, not chosen.
"""

import sys

import numpy as np
import pandas as pd

import dts_stream
from dts_stream.backtest.patterns import outages
from dts_stream.plotting import GREY

CHANNELS = ["temperature", "irradiance", "wind"]
CONTEXT, SHOWN = 200, 288


def main(source: str, picture: str) -> None:
    frame = pd.read_csv(source, index_col=0, parse_dates=True)
    cut = int(0.6 * len(frame))
    model = dts_stream.train(frame[:cut])
    truth = frame[cut : cut + CONTEXT + SHOWN + 32]
    gappy = truth.mask(outages(np.random.default_rng(0), truth.shape, 0.25, np.arange(12, 31)))
    shown = truth.index[CONTEXT : CONTEXT + SHOWN]
    figure = dts_stream.plot(model.fill(gappy).loc[shown], CHANNELS, truth)
    for axes, name in zip(figure.axes, CHANNELS, strict=True):
        line = gappy[name].interpolate()[shown]
        axes.plot(shown, line, "--", color=GREY, lw=1, zorder=1, label="straight line")
    figure.legends[0].remove()
    entries = figure.axes[0].get_legend_handles_labels()
    figure.legend(*entries, loc="outside upper right", ncols=5, frameon=False, fontsize=9)
    credit = "Data: Max Planck Institute for Biogeochemistry, Jena, CC BY 4.0"
    figure.supxlabel(credit, x=0.99, ha="right", fontsize=8, color="#566370")
    figure.savefig(picture, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
