"""Find the user's objects of some class, wherever they are held. That takes some hundredths of a second."""

import gc
from typing import Any


def instances(*kinds: type) -> list[Any]:
    classes = list(kinds)
    for known in classes:
        classes += type.__subclasses__(known)
    # Not isinstance, which would wake every lazy module and proxy by asking for its class.
    wanted = set(map(id, classes))
    return [value for value in gc.get_objects() if id(type(value)) in wanted]
