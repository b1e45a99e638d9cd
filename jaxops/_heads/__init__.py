"""Fused heads: the product `x @ kernel` and a loss on it, computed a piece at a time.

A *head* is a model's last dense layer. The logits of all tokens need never exist at once.
"""
