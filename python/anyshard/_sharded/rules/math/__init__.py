"""Rules for reductions, scans, products and linear algebra."""
