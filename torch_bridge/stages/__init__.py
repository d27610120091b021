"""Finds or makes the program for a call, runs it, and hands its results and new state over."""
