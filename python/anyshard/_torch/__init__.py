"""Every use of PyTorch's private API, and what differs between its releases.

In tests/project, test_private.py checks each use, and test_rooms.py that there is no other.
"""
