"""What a buffer's items are, and the rules that new values must meet. Nothing here knows a device."""
