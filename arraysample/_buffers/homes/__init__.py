"""Where a store's arrays live: in a device's memory, or in a folder."""
