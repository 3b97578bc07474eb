"""What the two ends of a lease agree on. leases.py says how a lease works."""

NUM_WORDS = 1 << 16  # and so the most leases that an engine has at once


def release_message(lease: int) -> bytes:
    """Return the notification with which a reader releases `lease`."""
    return lease.to_bytes(8)


def lease_of_message(message: bytes) -> int:
    """Return the lease that a notification releases."""
    return int.from_bytes(message[:8])
