"""The cluster tier behind the prefix pool."""
