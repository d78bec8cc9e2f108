"""Python runs this in each process that a test starts, as `conftest.py` puts its folder on the path.

A third of the time to import torch and to exit goes to searching its objects for garbage.
"""

import atexit
import gc

gc.set_threshold(50_000, 20)
atexit.register(gc.freeze)
