"""Turns a trace with symbolic sizes into one with fixed sizes that computes exactly the same.

Each symbolic axis gets room for the largest size of its bucket, and the true sizes become inputs.
Padding may hold anything, NaN included: an operator that looks along an axis masks it first.
"""
