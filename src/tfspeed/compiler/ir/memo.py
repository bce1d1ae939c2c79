"""Remember what was worked out about a frozen node of the IR, for just as long as the node lives."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

_Analysis = TypeVar("_Analysis", bound=Callable[..., Any])


def memoized(analysis: _Analysis) -> _Analysis:
    """Keep the results of a pure function in its first argument, as `cached_property` does."""

    @functools.wraps(analysis)
    def remembering(node: object, *others: object) -> object:
        results, key = vars(node).setdefault("_memo", {}), (analysis, *others)
        if key not in results:
            results[key] = analysis(node, *others)
        return results[key]

    return cast(_Analysis, remembering)
