"""Arithmetic 2 in numpy, bit for bit: docs/arithmetic.md as a backend. It is slow."""
