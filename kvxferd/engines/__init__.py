"""Adapters between inference engines and kvxferd. Each imports its engine only when used."""
