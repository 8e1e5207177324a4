"""Memory, input conversion, locking and faults for each device."""
