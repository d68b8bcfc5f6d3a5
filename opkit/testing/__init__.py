"""Tests an operator on every backend. Its pytest plugin gives the `backend` fixture."""

from .matrix import check_operator
from .views import VIEWS

__all__ = ["VIEWS", "check_operator"]
