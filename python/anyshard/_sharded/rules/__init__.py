"""The rules, one module for each kind of operation. ../table.py says which functions each serves."""
