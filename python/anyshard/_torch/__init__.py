"""Every use of PyTorch's private API, and what differs between its releases.

tests/test_private.py checks each against its purpose, and tests/test_rooms.py that there is no other.
"""
