"""Finds the schedulers and wrappers around an optimizer and its models.

They hold a reference to what they wrap, and torch keeps none the other way.
"""

import gc
from typing import Any


def live_instances(*kinds: type) -> list[Any]:
    """Of these classes and their subclasses. It looks at every object, so call it rarely."""
    family, unseen = set(), list(kinds)
    while unseen:
        family.add(kind := unseen.pop())
        unseen += type.__subclasses__(kind)
    # By id, since `isinstance` would wake lazy proxies, and a metaclass may refuse to be hashed.
    wanted = set(map(id, family))
    return [found for found in gc.get_objects() if id(type(found)) in wanted]
