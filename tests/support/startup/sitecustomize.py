"""Every Python that the tests start runs this first.

With the defaults, a short script that imports the SDK spends 40% of its time collecting garbage.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
