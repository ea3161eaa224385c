"""The stretch of a series that the default model sees at once, in steps.

    |<-- PAST -->|<- LEAD ->|<- WINDOW ->|<- MARGIN ->|<- AHEAD ->|
                 |<------------- LIVE --------------->|
                 |<------------------- CORE --------------------->|

The core is denoised. Its LIVE steps may have measurements. Its last AHEAD never do, and hold the
forecast. A nowcast sees only the HISTORY steps before those, and has the SHORT_CORE.
"""

PAST, LEAD, WINDOW, MARGIN, AHEAD = 144, 8, 32, 16, 16
LIVE = LEAD + WINDOW + MARGIN
CORE = LIVE + AHEAD
SPAN = PAST + CORE
HISTORY, RECENT = PAST + LEAD, 32  # of which the last are solved for, as LIVE are in a fill
SHORT_CORE = RECENT + AHEAD
FAR = 48  # the longest horizon that one pass forecasts, with the core's last steps as the future
FADE = range(2 * FAR, 4 * FAR)  # the steps ahead over which kriging takes over from the network
GRAIN = 32  # spans: a CPU is quickest on batches of a multiple of this
