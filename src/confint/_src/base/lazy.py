"""A lock-free cached property."""

from typing import TYPE_CHECKING

__all__ = ["cached_property"]


if TYPE_CHECKING:
    from functools import cached_property
else:

    class cached_property:
        """A property that is computed on first access, and then stored in the instance's `__dict__`.

        Python 3.11's `functools.cached_property` holds one lock for all instances, which serializes unrelated fits.
        """

        def __init__(self, compute):
            self.compute = compute
            self.name = compute.__name__
            self.__doc__ = compute.__doc__

        def __get__(self, instance, owner=None):
            return self if instance is None else instance.__dict__.setdefault(self.name, self.compute(instance))
