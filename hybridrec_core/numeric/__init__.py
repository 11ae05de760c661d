"""Numerical building blocks that know nothing about recommendation."""
