"""Does the work of the .pth file where the package is not installed.

`run --subprocesses` puts this folder on PYTHONPATH. A child of any Python release may import it.
"""

import importlib
import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
_home = os.path.dirname(os.path.dirname(_here))

sys.path[:] = [folder for folder in sys.path if folder != _here]
_this_module = sys.modules.pop(__name__)
try:
    importlib.import_module(__name__)  # the one that this hides
except ImportError as error:
    if getattr(error, "name", __name__) != __name__:
        raise
finally:
    sys.modules.setdefault(__name__, _this_module)
    if sys.version_info >= (3, 10):  # noqa: UP036
        _place = len(sys.path)
        sys.path.append(_home)  # PYTHONPATH may have been relative, or been replaced
        try:
            importlib.import_module("_compile_safe_log_startup").start()
        finally:
            del sys.path[_place]
