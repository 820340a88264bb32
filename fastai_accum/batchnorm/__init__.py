"""Stored models name `_empty_layer` as a member of this package."""

from .layers import _empty_layer

_empty_layer.__module__ = __name__
