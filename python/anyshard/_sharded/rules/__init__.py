"""The rules. table.py says which serves which function.

A family of rules imports `core` and `engine`. It reaches another family by calling torch's functions.
"""
