"""Find the user's objects of some class, wherever they are held. That takes about a tenth of a second."""

import gc
from typing import Any


def instances(kind: type) -> list[Any]:
    # Not isinstance, which would wake every lazy module and proxy by asking for its class.
    return [value for value in gc.get_objects() if kind in type(value).__mro__]
