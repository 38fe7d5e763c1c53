"""Ops that read or write elements at places that a tensor gives."""
