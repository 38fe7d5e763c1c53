"""Peephole rules, constant folding and common subexpressions."""
