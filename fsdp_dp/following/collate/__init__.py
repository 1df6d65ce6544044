"""Checks a loader's collate function, which runs before there is any tensor to follow.

A *trial* calls it on two batches that differ in one record. A *study* is a series of trials, and
gives the `Findings`. `collation.py` decides when one runs, and `trials.py` runs it.
"""
