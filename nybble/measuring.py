"""`sensitivity`, for the package's top level."""

from nybble.sensitivities.measure import sensitivity

__all__ = ["sensitivity"]
